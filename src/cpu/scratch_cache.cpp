#include "cpu/scratch_cache.hpp"

#include <algorithm>
#include <memory>
#include <new>

#include "core/error.hpp"
#include "os/process.hpp"

namespace anyattn::cpu {

constexpr uint64_t kAlignment = 256;

void* allocate_aligned(uint64_t bytes) {
  void* const memory = bytes > PTRDIFF_MAX ? nullptr : os::allocate_aligned(kAlignment, bytes);
  if (memory == nullptr) throw core::Error(ANYATTN_OUT_OF_MEMORY, fmt::format("cpu cannot allocate {} bytes", bytes));
  return memory;
}

// This header lies just before the memory that it describes.
struct alignas(kAlignment) ScratchCache::Block {
  uint64_t bytes;
};

ScratchCache::~ScratchCache() {
  for (const auto& slot : slots_) os::free_aligned(slot);
}

ScratchCache::Block* ScratchCache::take(uint64_t bytes) {
  for (auto& slot : slots_) {
    Block* const block = slot.exchange(nullptr);
    if (block == nullptr) continue;
    bytes_kept_ -= block->bytes;
    if (block->bytes >= bytes) return block;
    os::free_aligned(block);
  }
  // The maximum keeps a size that would wrap around too large to allocate.
  return new (allocate_aligned(std::max<uint64_t>(bytes, sizeof(Block) + bytes))) Block{bytes};
}

void ScratchCache::keep(Block* block) {
  const uint64_t bytes = block->bytes;
  if (bytes_kept_.fetch_add(bytes) + bytes <= kMostBytesKept) {
    for (auto& slot : slots_) {
      if (Block* none = nullptr; slot.compare_exchange_strong(none, block)) return;
    }
  }
  bytes_kept_ -= bytes;
  os::free_aligned(block);
}

void ScratchCache::lend(uint64_t bytes, const std::function<void(core::Buffer)>& work) {
  const auto give_back = [this](Block* block) { keep(block); };
  const std::unique_ptr<Block, decltype(give_back)> block(take(bytes), give_back);
  work({block.get(), sizeof(Block)});
}

}  // namespace anyattn::cpu
