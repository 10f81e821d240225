#include "cli/bench/accuracy.hpp"

#include <algorithm>
#include <cstddef>
#include <optional>
#include <utility>
#include <vector>

#include "testkit/compare.hpp"
#include "testkit/reference.hpp"

namespace anyattn::cli {
namespace {

constexpr int64_t kSampledRows = 32;
constexpr int64_t kHeadsOfLists = 4;
constexpr int64_t kPairsWorthComputingWhole = 1 << 19;  // Only a whole group gives dk and dv.

// This picks some consecutive heads of one sequence.
struct Heads {
  int64_t batch_index, first, count;
  Layout layout;
  int64_t first_row = 0, rows = 0;  // Only a sequence of a varlen batch has these.

  // Returns the heads' part of q, k or a like tensor, as heads, rows and columns, after any batch axis.
  [[nodiscard]] View part_of(const View& tensor) const {
    if (rows > 0) return tensor.transposed(0, 1).sliced(0, first, first + count).sliced(1, first_row, first_row + rows);
    const View logical = layout == Layout::bshd ? tensor.transposed(1, 2) : tensor;
    return logical.sliced(0, batch_index, batch_index + 1).sliced(1, first, first + count);
  }

  // Downloads just the range that holds them.
  [[nodiscard]] static testkit::Array<float> values_of(const Buffer& buffer, const View& part, const Encoding& encoding,
                                                       int64_t columns) {
    const Shape shape = part.shape();
    const Shape strides = part.strides();
    const size_t axis = shape.size() - 3;  // This is the axis of the heads.
    const auto bytes = static_cast<int64_t>(size_of(part.dtype()));
    const auto start_of = [&](int64_t head, int64_t row) {
      return (head * strides[axis] + row * strides[axis + 1]) * bytes;
    };
    std::vector<std::byte> range(start_of(shape[axis] - 1, shape[axis + 1] - 1) + encoding.bytes_of(columns));
    buffer.download(range.data(), range.size(), part.c().byte_offset);

    testkit::Array<float> values({1, shape[axis], shape[axis + 1], columns});
    for (int64_t head = 0; head < shape[axis]; ++head) {
      for (int64_t row = 0; row < shape[axis + 1]; ++row)
        decode(encoding, &range[start_of(head, row)], {&values[{0, head, row, 0}], static_cast<size_t>(columns)});
    }
    return values;
  }

  [[nodiscard]] testkit::Array<float> of(const Tensor& tensor) const {
    return values_of(tensor.buffer(), part_of(tensor), tensor.dtype(), tensor.shape().back());
  }

  // lse has its heads before its rows in every layout, and no columns.
  [[nodiscard]] testkit::Array<float> of_lse(const Tensor& lse) const {
    Shape shape = lse.shape();
    shape.push_back(1);
    const View matrix(lse.data(), DType::f32, shape);
    Heads in_lse = *this;
    in_lse.layout = Layout::bhsd;
    return values_of(lse.buffer(), in_lse.part_of(rows > 0 ? matrix.transposed(0, 1) : matrix), DType::f32, 1);
  }
};

// Returns the first `columns` of one head of k or v, gathered from its pages if it has any.
testkit::Array<float> cached_rows(const Fixture& fixture, const Tensor& cache, const std::optional<Encoding>& format,
                                  int64_t columns, Heads head) {
  const auto read = [&] {
    return Heads::values_of(cache.buffer(), head.part_of(cache), format.value_or(cache.dtype()), columns);
  };
  if (!fixture.page_table) return read();
  const std::vector<int32_t>& pages = fixture.pages[head.batch_index];
  const int64_t page_size = cache.shape()[head.layout == Layout::bhsd ? 2 : 1];
  testkit::Array<float> rows({1, 1, std::ssize(pages) * page_size, columns});
  auto next = rows.values().begin();
  for (const int32_t page : pages) {
    head.batch_index = page;
    next = std::ranges::copy(read().values(), next).out;
  }
  return rows;
}

testkit::KeyLists lists_of(const Fixture& fixture, const Heads& queries, int64_t kv_head, int64_t rows) {
  testkit::Array<int32_t> lists({1, 1, rows, fixture.listed_keys.extents()[3]});
  lists.generate([&](const testkit::Index& at) {
    return fixture.listed_keys[{queries.batch_index, kv_head, queries.first_row + at[2], at[3]}];
  });
  return testkit::KeyLists(std::move(lists));
}

// Returns the padding mask of one sequence.
testkit::Array<float> mask_of(const Workload& workload, int64_t batch_index) {
  testkit::Array<float> mask({1, 1, 1, workload.sizes.kv_len});
  std::ranges::fill(mask.values().first(workload.unpadded_keys_of(batch_index)), 1.0F);
  return mask;
}

testkit::Array<float> relative_bias_of(const Tensor& table, const Heads& heads) {
  const int64_t columns = table.shape().back();
  testkit::Array<float> values({1, heads.count, 1, columns});
  table.buffer().download(values.values().data(), values.values().size_bytes(), heads.first * columns * sizeof(float));
  return values;
}

int64_t last_of_the_longest(const Workload& workload) {
  int64_t found = 0;
  for (int64_t batch_index = 1; batch_index < workload.sizes.batch; ++batch_index) {
    if (workload.keys_of(batch_index) >= workload.keys_of(found)) found = batch_index;
  }
  return found;
}

void tally(Accuracy& accuracy, const testkit::Expected& expected, const testkit::Array<float>& actual) {
  const testkit::Verdict verdict = testkit::compare(expected, actual.values());
  accuracy.largest_error = std::max(accuracy.largest_error, verdict.largest_error);
  accuracy.worst_ratio = std::max(accuracy.worst_ratio, verdict.worst_ratio);
  accuracy.checked += verdict.checked;
  accuracy.wrong += verdict.wrong;
}

// The reference gets one group as a problem of its own. The last group shows a wrong offset best, but dropout depends
// on the head's number, which only the first group keeps.
void check_sequence(Accuracy& accuracy, Pass pass, const Fixture& fixture, const Workload& workload,
                    const Options& options, int64_t batch_index) {
  const Sizes& sizes = workload.sizes;
  const int64_t kv_head = options.dropout == 0 ? sizes.kv_heads - 1 : 0;
  const int64_t group = sizes.heads / sizes.kv_heads;
  const int64_t rows = workload.queries_of(batch_index);
  const bool whole = group * rows * sizes.kv_len <= kPairsWorthComputingWhole;
  // Scattered keys leave the reference no tile to skip.
  const int64_t count = workload.top_k && !whole && options.dropout == 0 ? std::min(group, kHeadsOfLists) : group;
  Heads queries{
      .batch_index = batch_index, .first = (kv_head + 1) * group - count, .count = count, .layout = options.layout};
  if (fixture.cu_seqlens_q) {
    queries.first_row = fixture.lengths.cu_seqlens_q[batch_index];
    queries.rows = rows;
  }
  const Heads keys{.batch_index = batch_index, .first = kv_head, .count = 1, .layout = options.layout};

  testkit::Inputs inputs;
  const bool has_f32_q_over_quantised_k = fixture.q.dtype() == DType::f32 && workload.formats.k;
  inputs.dtype = has_f32_q_over_quantised_k ? DType::f16 : fixture.out.dtype();
  inputs.fp8_products = workload.formats.q.has_value();
  inputs.options = options;
  inputs.q = queries.of(fixture.q);
  inputs.k = cached_rows(fixture, fixture.k, workload.formats.k, sizes.head_dim, keys);
  inputs.v = cached_rows(fixture, fixture.v ? fixture.v : fixture.k, workload.formats.v, sizes.value_dim, keys);
  if (workload.top_k) inputs.key_indices = lists_of(fixture, queries, kv_head, rows);
  inputs.lengths.kv_lengths = {static_cast<int32_t>(workload.keys_of(batch_index))};
  if (workload.has_padding) inputs.mask = mask_of(workload, batch_index);
  if (workload.masking.any()) inputs.key_ranges = ranges_of(workload, batch_index, options);
  if (fixture.relative_bias) inputs.relative_bias = relative_bias_of(fixture.relative_bias, queries);
  if (workload.has_bias) {
    inputs.bias =
        Heads{.batch_index = 0, .first = queries.first, .count = count, .layout = Layout::bhsd}.of(fixture.bias);
  }
  if (pass == Pass::backward) inputs.d_out = queries.of(fixture.d_out);
  const testkit::Reference expected = reference(inputs, pass, {.rows = whole ? testkit::Sample::kAll : kSampledRows});

  if (pass == Pass::forward) {
    tally(accuracy, expected.out, queries.of(fixture.out));
    tally(accuracy, expected.lse, queries.of_lse(fixture.lse));
    return;
  }
  tally(accuracy, expected.dq, queries.of(fixture.dq));
  if (whole) {
    tally(accuracy, expected.dk, keys.of(fixture.dk));
    tally(accuracy, expected.dv, keys.of(fixture.dv));
    if (fixture.d_relative_bias && sizes.batch == 1)
      tally(accuracy, expected.d_relative_bias, relative_bias_of(fixture.d_relative_bias, queries));
  }
}

}  // namespace

Accuracy sampled_accuracy(Pass pass, const Fixture& fixture, const Workload& workload, const Options& options) {
  // Only the first sequence keeps its pattern of dropout in a problem of its own, and padding shows best there.
  const int64_t batch_index = options.dropout == 0 && !workload.has_padding ? last_of_the_longest(workload) : 0;
  Accuracy accuracy;
  check_sequence(accuracy, pass, fixture, workload, options, batch_index);
  if (fixture.cu_seqlens_q && batch_index != 0) check_sequence(accuracy, pass, fixture, workload, options, 0);
  return accuracy;
}

}  // namespace anyattn::cli
