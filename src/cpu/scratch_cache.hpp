#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <functional>

#include "core/operand.hpp"

namespace anyattn::cpu {

// Allocates on a multiple of 256 bytes, or throws. The memory is released with os::free_aligned.
void* allocate_aligned(uint64_t bytes);

// Keeps a few scratch blocks between calls, so that repeated calls take no page faults. It has no lock that a fork
// could leave held.
class ScratchCache {
 public:
  static constexpr uint64_t kMostBytesKept = uint64_t{256} << 20U;

  ~ScratchCache();

  void lend(uint64_t bytes, const std::function<void(core::Buffer)>& work);

  [[nodiscard]] uint64_t bytes_kept() const { return bytes_kept_; }

 private:
  struct Block;

  Block* take(uint64_t bytes);
  void keep(Block* block);

  std::array<std::atomic<Block*>, 4> slots_{};
  std::atomic<uint64_t> bytes_kept_ = 0;
};

}  // namespace anyattn::cpu
