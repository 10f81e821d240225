#pragma once

#include <cstddef>
#include <cstdint>

#include "core/rounding.hpp"
#include "cpu/matrix.hpp"

namespace anyattn::cpu {

// Deals out scratch memory in order. Without memory it only counts, so that one constructor both sizes and lays out
// a thread's scratch.
class Arena {
 public:
  // Products work on blocks of up to this many rows, columns and terms, and may touch all of the last one.
  static constexpr int kPadding = 32;

  Arena() = default;
  explicit Arena(std::byte* memory) : memory_(memory) {}

  template <class Element>
  Element* array(size_t count) {
    std::byte* const start = memory_ == nullptr ? nullptr : memory_ + used_;
    used_ += round_up(count * sizeof(Element), kCacheLineBytes);
    return reinterpret_cast<Element*>(start);
  }

  Tile tile(int rows, int columns) {
    const int stride = Tile::stride_for(round_up(columns, kPadding));
    return {array<float>(static_cast<size_t>(round_up(rows, kPadding)) * stride), stride};
  }

  // Where a Multiplier can pack a matrix of this size.
  std::byte* room(int rows, int columns) { return reinterpret_cast<std::byte*>(tile(rows, columns).data); }

  [[nodiscard]] size_t used() const { return used_; }

 private:
  std::byte* memory_ = nullptr;
  size_t used_ = 0;
};

}  // namespace anyattn::cpu
