#include "cli/bench/fixture.hpp"

#include <algorithm>
#include <cstddef>
#include <numeric>
#include <utility>

#include "cli/failure.hpp"
#include "testkit/key_lists.hpp"
#include "testkit/random.hpp"

namespace anyattn::cli {
namespace {

constexpr int64_t kPageLimit = 1 << 30;
constexpr size_t kBeyondCaches = size_t{256} << 20;
constexpr size_t kMostCaches = 64;
constexpr size_t kMostBytes = size_t{2} << 30;  // This limits caches that are mostly spare capacity.

// Repeats one stretch of values, since drawing them all would take far longer than attention does on a GPU. It holds a
// prime number of elements or blocks, so the repeats never line up with rows or heads.
class RandomFill {
 public:
  RandomFill(const Encoding& encoding, uint64_t seed) {
    const int64_t length = encoding.has_blocks() ? 8191 * testkit::kBlockElements : 262147;
    stretch_ =
        testkit::encoded_as_appended(encoding, testkit::normal_array({1, 1, 1, length}, DType::f32, seed).values());
    shift_ = encoding.bytes_of(kShift);
  }

  // Each tensor begins at another place in the stretch.
  Tensor operator()(Tensor tensor) {
    std::ranges::rotate(stretch_, stretch_.begin() + shift_);
    const Buffer& buffer = tensor.buffer();
    std::vector<std::byte> piece;
    while (piece.size() < std::min(buffer.size(), kUploadBytes))
      piece.insert(piece.end(), stretch_.begin(), stretch_.end());
    for (size_t offset = 0; offset < buffer.size(); offset += piece.size()) {
      buffer.upload(piece.data(), std::min(piece.size(), buffer.size() - offset), offset);
    }
    return tensor;
  }

 private:
  static constexpr int64_t kShift = 65521;
  static constexpr size_t kUploadBytes = size_t{4} << 20;  // Each upload waits for the device, so they are large.

  std::vector<std::byte> stretch_;
  ptrdiff_t shift_;
};

int64_t columns_of(const Encoding& encoding, int64_t dim) {
  return encoding.has_blocks() ? encoding.bytes_of(dim) : dim;
}

Tensor matrix(const Device& device, Layout layout, const testkit::Index& extents, const Encoding& encoding) {
  Shape shape{extents[0], extents[1], extents[2], columns_of(encoding, extents[3])};
  if (layout == Layout::bshd) std::swap(shape[1], shape[2]);
  return {device, shape, encoding.dtype};
}

Tensor like(const Device& device, const Tensor& model) { return {device, model.shape(), model.dtype()}; }

testkit::Lengths lengths_of(const Workload& workload) {
  testkit::Lengths lengths{.kv_lengths = workload.kv_lengths};
  if (workload.q_lengths.empty()) return lengths;
  lengths.cu_seqlens_q.resize(workload.q_lengths.size() + 1);
  std::partial_sum(workload.q_lengths.begin(), workload.q_lengths.end(), lengths.cu_seqlens_q.begin() + 1);
  return lengths;
}

testkit::Array<int32_t> random_lists(const Sizes& sizes, int32_t count, const testkit::Lengths& lengths,
                                     const Options& options) {
  const bool is_varlen = !lengths.cu_seqlens_q.empty();
  testkit::Inputs inputs;
  inputs.options = options;
  inputs.lengths = lengths;
  inputs.q = testkit::Array<float>(
      {is_varlen ? 1 : sizes.batch, sizes.heads, is_varlen ? lengths.cu_seqlens_q.back() : sizes.q_len, 0});
  inputs.k = testkit::Array<float>({sizes.batch, sizes.kv_heads, sizes.kv_len, 0});
  testkit::Random random(options.seed);
  return draw_key_lists({.count = count, .skipped = 0, .never_listed = 0, .within_band = true}, inputs, random).given();
}

// Returns each sequence's pages, which are shuffled. Only those in use exist.
std::vector<std::vector<int32_t>> dealt_pages(const Workload& workload, int32_t page_size, uint64_t seed) {
  const auto pages_of = [&](int64_t batch_index) {
    return (workload.keys_of(batch_index) + page_size - 1) / page_size;
  };
  int64_t count = 0;
  for (int64_t batch_index = 0; batch_index < workload.sizes.batch; ++batch_index) count += pages_of(batch_index);
  if (count >= kPageLimit) refuse("the cache would have {} pages, but the limit is 2^30 - 1", count);
  const std::vector<int32_t> order = testkit::Random(seed).permutation(static_cast<int32_t>(count));
  std::vector<std::vector<int32_t>> pages;
  for (auto next = order.begin(); std::ssize(pages) < workload.sizes.batch; next += std::ssize(pages.back())) {
    pages.emplace_back(next, next + pages_of(std::ssize(pages)));
  }
  return pages;
}

Tensor table_of(const Device& device, const std::vector<std::vector<int32_t>>& pages) {
  const size_t columns = std::ranges::max(pages, {}, &std::vector<int32_t>::size).size();
  std::vector<int32_t> table(pages.size() * columns, -1);
  for (size_t batch_index = 0; batch_index < pages.size(); ++batch_index)
    std::ranges::copy(pages[batch_index], &table[batch_index * columns]);
  return Tensor::from_host(device, table, {std::ssize(pages), static_cast<int64_t>(columns)});
}

Tensor padding_mask(const Device& device, const Workload& workload) {
  const Sizes& sizes = workload.sizes;
  std::vector<std::byte> visible(sizes.batch * sizes.kv_len);
  for (int64_t batch_index = 0; batch_index < sizes.batch; ++batch_index) {
    std::fill_n(&visible[batch_index * sizes.kv_len], workload.unpadded_keys_of(batch_index), std::byte{1});
  }
  return Tensor::from_bytes(device, visible, {sizes.batch, 1, 1, sizes.kv_len}, DType::boolean);
}

std::vector<Tensor> present(std::vector<Tensor> tensors) {
  std::erase_if(tensors, [](const Tensor& tensor) { return !tensor; });
  return tensors;
}

}  // namespace

Fixture::Fixture(const Device& device, const Workload& workload, DType dtype, const Options& options,
                 bool with_backward)
    : lengths(lengths_of(workload)),
      value_columns_(columns_of(workload.formats.v.value_or(dtype), workload.sizes.value_dim)) {
  const Sizes& sizes = workload.sizes;
  const std::vector<int32_t>& offsets = lengths.cu_seqlens_q;
  const auto per_query = [&](int64_t columns, DType type) {
    if (!offsets.empty()) return Tensor(device, {offsets.back(), sizes.heads, columns}, type);
    return matrix(device, options.layout, {sizes.batch, sizes.heads, sizes.q_len, columns}, type);
  };
  make_caches(device, workload, dtype, options);
  if (!offsets.empty()) cu_seqlens_q = Tensor::from_host(device, offsets, {std::ssize(offsets)});
  if (!workload.kv_lengths.empty()) kv_lengths = Tensor::from_host(device, workload.kv_lengths, {sizes.batch});
  if (workload.top_k) {
    listed_keys = random_lists(sizes, *workload.top_k, lengths, options);
    const testkit::Index& extents = listed_keys.extents();
    key_indices = Tensor::from_host(device, std::as_const(listed_keys).values(),
                                    Shape(extents.begin() + (offsets.empty() ? 0 : 1), extents.end()));
  }

  const DType q_dtype = workload.formats.q.value_or(dtype).dtype;
  q = RandomFill(q_dtype, options.seed + 2)(per_query(sizes.head_dim, q_dtype));
  out = per_query(sizes.value_dim, dtype);
  lse = Tensor(device, lse_shape(q, options.layout), DType::f32);
  RandomFill filled(dtype, options.seed + 3);
  const MaskTensors masks = mask_tensors(device, workload, dtype, options);
  key_ranges = masks.key_ranges;
  block_mask = masks.block_mask;
  block_patterns = masks.block_patterns;
  mask = masks.mask;
  bias = masks.bias;
  if (const std::optional<int32_t> radius = workload.relative_radius) {
    const Tensor table(device, {sizes.heads, int64_t{2} * *radius + 1}, DType::f32);
    relative_bias = RandomFill(DType::f32, options.seed + 4)(table);
  }
  if (workload.has_padding) mask = padding_mask(device, workload);
  if (workload.has_bias) bias = filled(Tensor(device, {1, sizes.heads, sizes.q_len, sizes.kv_len}, dtype));
  if (!with_backward) return;
  d_out = filled(like(device, out));
  dq = like(device, q);
  dk = like(device, k);
  dv = Tensor(device, values_of({k, v}).shape(), dtype);
  if (workload.has_bias) dbias = like(device, bias);
  if (relative_bias) d_relative_bias = like(device, relative_bias);
}

void Fixture::make_caches(const Device& device, const Workload& workload, DType dtype, const Options& options) {
  const Sizes& sizes = workload.sizes;
  int64_t cache_batch = sizes.batch;  // This is the extent of the first axis of k and v.
  if (workload.page_size) {
    pages = dealt_pages(workload, *workload.page_size, options.seed);
    page_table = table_of(device, pages);
    cache_batch = 0;
    for (const std::vector<int32_t>& listed : pages) cache_batch += std::ssize(listed);
  }
  const int64_t rows = workload.page_size ? *workload.page_size : sizes.kv_len;
  const Encoding k_encoding = workload.formats.k.value_or(dtype);
  const Encoding v_encoding = workload.formats.v.value_or(dtype);
  RandomFill keys(k_encoding, options.seed);
  RandomFill values(v_encoding, options.seed + 1);
  const auto new_cache = [&] {
    const auto tensor = [&](int64_t dim, const Encoding& encoding) {
      return matrix(device, options.layout, {cache_batch, sizes.kv_heads, rows, dim}, encoding);
    };
    return Cache{keys(tensor(sizes.head_dim, k_encoding)),
                 workload.is_latent ? Tensor() : values(tensor(sizes.value_dim, v_encoding))};
  };
  const Cache own = new_cache();
  k = own.k;
  v = own.v;
  if (!workload.is_decode()) return;
  const size_t cache_bytes = k.buffer().size() + (v ? v.buffer().size() : 0);
  size_t bytes_in_use = 0;
  for (int64_t batch_index = 0; batch_index < sizes.batch; ++batch_index) {
    bytes_in_use += cache_bytes / (cache_batch * rows) * workload.keys_of(batch_index);
  }
  const size_t most = std::min(kMostCaches, kMostBytes / cache_bytes);
  for (size_t caches = 1; caches < most && caches * bytes_in_use < kBeyondCaches; ++caches) {
    other_caches_.push_back(new_cache());
  }
}

View Fixture::values_of(const Cache& cache) const { return (cache.v ? cache.v : cache.k).sliced(3, 0, value_columns_); }

Operands Fixture::operands() const {
  return {.q = q,
          .k = k,
          .v = values_of({k, v}),
          .out = out,
          .lse = lse,
          .d_out = d_out,
          .dq = dq,
          .dk = dk,
          .dv = dv,
          .dbias = dbias,
          .kv_lengths = kv_lengths,
          .cu_seqlens_q = cu_seqlens_q,
          .mask = mask,
          .bias = bias,
          .page_table = page_table,
          .key_indices = key_indices,
          .key_ranges = key_ranges,
          .block_mask = block_mask,
          .block_patterns = block_patterns,
          .relative_bias = relative_bias,
          .d_relative_bias = d_relative_bias};
}

std::vector<Operands> Fixture::rotation() const {
  // The fixture's own come last, so that its outputs end up as their result.
  std::vector<Operands> sets(other_caches_.size() + 1, operands());
  for (size_t index = 0; index < other_caches_.size(); ++index) {
    sets[index].k = other_caches_[index].k;
    sets[index].v = values_of(other_caches_[index]);
  }
  return sets;
}

std::vector<Tensor> Fixture::inputs(Pass pass) const {
  std::vector tensors{q, k, v, mask, bias, key_indices, key_ranges, block_mask, block_patterns, relative_bias};
  if (pass == Pass::backward) tensors.insert(tensors.end(), {out, lse, d_out});
  return present(std::move(tensors));
}

std::vector<Tensor> Fixture::outputs(Pass pass) const {
  return pass == Pass::forward ? std::vector{out, lse} : present({dq, dk, dv, dbias, d_relative_bias});
}

}  // namespace anyattn::cli
