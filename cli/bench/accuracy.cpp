#include "cli/bench/accuracy.hpp"

#include <algorithm>
#include <cstddef>
#include <vector>

#include "testkit/compare.hpp"
#include "testkit/reference.hpp"

namespace anyattn::cli {
namespace {

constexpr int64_t kSampledRows = 32;
constexpr int64_t kPairsWorthComputingWhole = 1 << 19;  // Only a whole group gives dk and dv.

// This picks some consecutive heads of one sequence.
struct Heads {
  int64_t batch_index, first, count;
  Layout layout;

  // Downloads just the range that holds them. Three axes mean lse.
  [[nodiscard]] testkit::Array<float> of(const Tensor& tensor) const {
    const View logical = layout == Layout::bshd && tensor.rank() == 4 ? tensor.transposed(1, 2) : View(tensor.c());
    const View part = logical.sliced(0, batch_index, batch_index + 1).sliced(1, first, first + count);
    const Shape strides = part.strides();
    const int64_t rows = part.shape()[2];
    const int64_t columns = part.rank() == 4 ? part.shape()[3] : 1;
    std::vector<std::byte> range(((count - 1) * strides[1] + (rows - 1) * strides[2] + columns) *
                                 size_of(part.dtype()));
    tensor.buffer().download(range.data(), range.size(), part.c().byte_offset);

    testkit::Array<float> values({1, count, rows, columns});
    for (int64_t head = 0; head < count; ++head) {
      for (int64_t row = 0; row < rows; ++row) {
        const std::byte* stored = &range[(head * strides[1] + row * strides[2]) * size_of(part.dtype())];
        convert(stored, part.dtype(), &values[{0, head, row, 0}], DType::f32, columns);
      }
    }
    return values;
  }
};

// Returns one head of k or v, gathered from its pages if it has any.
testkit::Array<float> cached_rows(const Fixture& fixture, const Tensor& cache, Heads head) {
  if (!fixture.page_table) return head.of(cache);
  const std::vector<int32_t>& pages = fixture.pages[head.batch_index];
  const int64_t page_size = cache.shape()[head.layout == Layout::bhsd ? 2 : 1];
  testkit::Array<float> rows({1, 1, std::ssize(pages) * page_size, cache.shape()[3]});
  auto next = rows.values().begin();
  for (const int32_t page : pages) {
    head.batch_index = page;
    next = std::ranges::copy(head.of(cache).values(), next).out;
  }
  return rows;
}

// Returns the padding mask of one sequence.
testkit::Array<float> mask_of(const Workload& workload, int64_t batch_index) {
  testkit::Array<float> mask({1, 1, 1, workload.sizes.kv_len});
  std::ranges::fill(mask.values().first(workload.unpadded_keys_of(batch_index)), 1.0F);
  return mask;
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

}  // namespace

Accuracy sampled_accuracy(Pass pass, const Fixture& fixture, const Workload& workload, const Options& options) {
  const Sizes& sizes = workload.sizes;
  // The reference gets the group as a problem of its own. The last group shows a wrong offset best, but dropout depends
  // on the batch index and the head's number, which only the first group keeps. Padding shows best in the first
  // sequence.
  const int64_t batch_index = options.dropout == 0 && !workload.has_padding ? last_of_the_longest(workload) : 0;
  const int64_t kv_head = options.dropout == 0 ? sizes.kv_heads - 1 : 0;
  const int64_t group = sizes.heads / sizes.kv_heads;
  const Heads queries{.batch_index = batch_index, .first = kv_head * group, .count = group, .layout = options.layout};
  const Heads keys{.batch_index = batch_index, .first = kv_head, .count = 1, .layout = options.layout};
  const bool whole = group * sizes.q_len * sizes.kv_len <= kPairsWorthComputingWhole;

  testkit::Inputs inputs;
  inputs.dtype = fixture.k.dtype();
  inputs.options = options;
  inputs.q = queries.of(fixture.q);
  inputs.k = cached_rows(fixture, fixture.k, keys);
  inputs.v = cached_rows(fixture, fixture.v, keys);
  inputs.lengths.kv_lengths = {static_cast<int32_t>(workload.keys_of(batch_index))};
  if (workload.has_padding) inputs.mask = mask_of(workload, batch_index);
  if (workload.has_bias) {
    inputs.bias =
        Heads{.batch_index = 0, .first = queries.first, .count = group, .layout = Layout::bhsd}.of(fixture.bias);
  }
  if (pass == Pass::backward) inputs.d_out = queries.of(fixture.d_out);
  const testkit::Reference expected = reference(inputs, pass, {.rows = whole ? testkit::Sample::kAll : kSampledRows});

  Accuracy accuracy;
  if (pass == Pass::forward) {
    tally(accuracy, expected.out, queries.of(fixture.out));
    tally(accuracy, expected.lse, queries.of(fixture.lse));
    return accuracy;
  }
  tally(accuracy, expected.dq, queries.of(fixture.dq));
  if (whole) {
    tally(accuracy, expected.dk, keys.of(fixture.dk));
    tally(accuracy, expected.dv, keys.of(fixture.dv));
  }
  return accuracy;
}

}  // namespace anyattn::cli
