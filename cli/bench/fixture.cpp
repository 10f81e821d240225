#include "cli/bench/fixture.hpp"

#include <algorithm>
#include <cstddef>

#include "cli/failure.hpp"
#include "testkit/random.hpp"

namespace anyattn::cli {
namespace {

constexpr int64_t kPageLimit = 1 << 30;
constexpr size_t kBeyondCaches = size_t{256} << 20;
constexpr size_t kMostCaches = 64;
constexpr size_t kMostBytes = size_t{2} << 30;  // This limits caches that are mostly spare capacity.

// Repeats one block, since drawing every value would take far longer than attention does on a GPU. The block's length
// is prime, so the repeats never line up with rows or heads.
class RandomFill {
 public:
  RandomFill(DType dtype, uint64_t seed) : block_(kLength * size_of(dtype)) {
    convert(testkit::normal_array({1, 1, 1, kLength}, dtype, seed).values().data(), DType::f32, block_.data(), dtype,
            kLength);
  }

  // Each tensor begins at another place in the block.
  Tensor operator()(Tensor tensor) {
    std::ranges::rotate(block_, block_.begin() + static_cast<ptrdiff_t>(kShift * size_of(tensor.dtype())));
    const Buffer& buffer = tensor.buffer();
    for (size_t offset = 0; offset < buffer.size(); offset += block_.size()) {
      buffer.upload(block_.data(), std::min(block_.size(), buffer.size() - offset), offset);
    }
    return tensor;
  }

 private:
  static constexpr int64_t kLength = 262147;
  static constexpr int64_t kShift = 65521;

  std::vector<std::byte> block_;
};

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
                 bool with_backward) {
  const Sizes& sizes = workload.sizes;
  const auto matrix = [&](int64_t batch, int64_t heads, int64_t length, int64_t width) {
    const bool heads_first = options.layout == Layout::bhsd;
    return Tensor(device, {batch, heads_first ? heads : length, heads_first ? length : heads, width}, dtype);
  };
  const auto like = [&](const Tensor& model) { return Tensor(device, model.shape(), dtype); };
  RandomFill filled(dtype, options.seed);

  int64_t cache_batch = sizes.batch;  // This is the extent of the first axis of k and v.
  if (workload.page_size) {
    pages = dealt_pages(workload, *workload.page_size, options.seed);
    page_table = table_of(device, pages);
    cache_batch = 0;
    for (const std::vector<int32_t>& listed : pages) cache_batch += std::ssize(listed);
  }
  const int64_t rows = workload.page_size ? *workload.page_size : sizes.kv_len;
  if (!workload.kv_lengths.empty()) kv_lengths = Tensor::from_host(device, workload.kv_lengths, {sizes.batch});

  q = filled(matrix(sizes.batch, sizes.heads, sizes.q_len, sizes.head_dim));
  k = filled(matrix(cache_batch, sizes.kv_heads, rows, sizes.head_dim));
  v = filled(matrix(cache_batch, sizes.kv_heads, rows, sizes.value_dim));
  out = matrix(sizes.batch, sizes.heads, sizes.q_len, sizes.value_dim);
  lse = Tensor(device, lse_shape(q, options.layout), DType::f32);
  if (workload.has_padding) mask = padding_mask(device, workload);
  if (workload.has_bias) bias = filled(Tensor(device, {1, sizes.heads, sizes.q_len, sizes.kv_len}, dtype));
  if (with_backward) {
    d_out = filled(like(out));
    dq = like(q);
    dk = like(k);
    dv = like(v);
    if (bias) dbias = like(bias);
  }
  if (!workload.is_decode()) return;
  const size_t cache_bytes = k.buffer().size() + v.buffer().size();
  size_t bytes_in_use = 0;
  for (int64_t batch_index = 0; batch_index < sizes.batch; ++batch_index) {
    bytes_in_use += cache_bytes / (cache_batch * rows) * workload.keys_of(batch_index);
  }
  const size_t most = std::min(kMostCaches, kMostBytes / cache_bytes);
  for (size_t caches = 1; caches < most && caches * bytes_in_use < kBeyondCaches; ++caches) {
    other_caches_.push_back({filled(like(k)), filled(like(v))});
  }
}

Operands Fixture::operands() const {
  return {.q = q,
          .k = k,
          .v = v,
          .out = out,
          .lse = lse,
          .d_out = d_out,
          .dq = dq,
          .dk = dk,
          .dv = dv,
          .dbias = dbias,
          .kv_lengths = kv_lengths,
          .mask = mask,
          .bias = bias,
          .page_table = page_table};
}

std::vector<Operands> Fixture::rotation() const {
  // The fixture's own come last, so that its outputs end up as their result.
  std::vector<Operands> sets(other_caches_.size() + 1, operands());
  for (size_t index = 0; index < other_caches_.size(); ++index) {
    sets[index].k = other_caches_[index].k;
    sets[index].v = other_caches_[index].v;
  }
  return sets;
}

std::vector<Tensor> Fixture::inputs(Pass pass) const {
  return present(pass == Pass::forward ? std::vector{q, k, v, mask, bias}
                                       : std::vector{q, k, v, mask, bias, out, lse, d_out});
}

std::vector<Tensor> Fixture::outputs(Pass pass) const {
  return pass == Pass::forward ? std::vector{out, lse} : present({dq, dk, dv, dbias});
}

}  // namespace anyattn::cli
