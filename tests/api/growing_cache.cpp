#include "tests/api/growing_cache.hpp"

#include <cmath>

#include "testkit/random.hpp"

namespace anyattn::tests {
namespace {

constexpr int kBatch = 2;
constexpr int kKvHeads = 2;
constexpr int kCapacity = 2400;
constexpr int kDim = 64;

Tensor nan_cache(const Device& device, int page_size) {
  const std::vector<float> nans(size_t{kBatch} * kKvHeads * kCapacity * kDim, NAN);
  return Tensor::from_host(device, nans, {kBatch * kCapacity / page_size, kKvHeads, page_size, kDim}, DType::bf16);
}

void upload(const Tensor& tensor, const std::vector<int32_t>& values) {
  if (tensor) tensor.buffer().upload(values.data(), tensor.buffer().size());
}

}  // namespace

GrowingCache::GrowingCache(const Device& device, int page_size)
    : problem_(device, {.name = "",
                        .sizes = {kBatch, 8, 1, kCapacity, kDim, kKvHeads},
                        .dtype = DType::bf16,
                        .options = {.causal = true, .threads = 16},
                        .lengths = {.kv_lengths = {0, 0}}}),
      page_size_(page_size == 0 ? kCapacity : page_size),
      pages_(page_size == 0 ? std::vector{0, 1} : testkit::Random(1).permutation(kBatch * kCapacity / page_size)),
      k_cache_(nan_cache(device, page_size_)),
      v_cache_(nan_cache(device, page_size_)),
      lengths_(device, {kBatch}, DType::i32),
      slots_(device, {kBatch, kCapacity}, DType::i32),
      page_table_(page_size == 0 ? Tensor() : Tensor(device, {kBatch, kCapacity / page_size}, DType::i32)),
      plan_(device, Pass::forward, problem_.inputs.options, operands()),
      workspace_(device, plan_) {}

std::vector<std::vector<int32_t>> GrowingCache::stages() {
  return {{1, 0}, {2, 16}, {3, 17}, {257, 18}, {258, 1025}, {kCapacity, 1026}};
}

Operands GrowingCache::operands() const {
  return {.q = problem_.q,
          .k = k_cache_,
          .v = v_cache_,
          .out = problem_.results.out,
          .lse = problem_.results.lse,
          .kv_lengths = lengths_,
          .page_table = page_table_};
}

void GrowingCache::grow_to(const std::vector<int32_t>& lengths) {
  std::vector<int32_t> slots(slots_.element_count(), -1);
  std::vector<int32_t> table(pages_.size(), -1);
  for (int sequence = 0; sequence < kBatch; ++sequence) {
    for (int key = 0; key < lengths[sequence]; ++key) {
      const int row = sequence * kCapacity + key;
      const int32_t page = table[row / page_size_] = pages_[row / page_size_];
      if (key >= problem_.inputs.lengths.kv_lengths[sequence]) slots[row] = page * page_size_ + key % page_size_;
    }
  }
  problem_.inputs.lengths.kv_lengths = lengths;
  problem_.clear(Pass::forward);
  upload(lengths_, lengths);
  upload(slots_, slots);
  upload(page_table_, table);
}

void GrowingCache::step(void* stream) const {
  append_kv(problem_.device, k_cache_, v_cache_, problem_.k, problem_.v, slots_, Layout::bhsd, stream);
  plan_.run(operands(), workspace_.launch(stream));
}

}  // namespace anyattn::tests
