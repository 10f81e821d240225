#pragma once

#include <cstddef>
#include <cstdint>

#include "core/problem.hpp"
#include "core/rounding.hpp"
#include "cpu/routines.hpp"

namespace anyattn::cpu {

// Deals out scratch memory in order. Without memory it only counts, so that one constructor both sizes and lays out
// a thread's scratch.
class Arena {
 public:
  // A microkernel works on up to this many rows, columns and steps of depth, and may touch them all at an edge too.
  static constexpr int kPadding = 32;

  Arena() = default;
  explicit Arena(std::byte* memory) : memory_(memory) {}

  template <class Element>
  Element* array(uint64_t count) {
    std::byte* const start = memory_ == nullptr ? nullptr : memory_ + used_;
    used_ += round_up(count * sizeof(Element), kCacheLineBytes);
    return reinterpret_cast<Element*>(start);
  }

  Tile tile(int rows, int columns) {
    const int stride = Tile::stride_for(round_up(columns, kPadding));
    return {array<float>(static_cast<size_t>(round_up(rows, kPadding)) * stride), stride};
  }

  // Gives a tile whose rows are all the same memory.
  Tile row(int columns) { return {array<float>(columns), 0}; }

  // Gives memory in which GemmRoutines can pack a matrix of this size into a panel.
  std::byte* pack_buffer(int rows, int columns) { return reinterpret_cast<std::byte*>(tile(rows, columns).data); }

  // With key_indices a strip may begin at any row of O, so a microkernel may touch kPadding rows from the last.
  OnlineSoftmax softmax(int rows, const core::Problem& problem) {
    const int padded = rows + kCacheLineFloats;
    const int o_rows = problem.has(core::Feature::key_indices) ? rows + kPadding - 1 : rows;
    return {array<float>(padded), array<float>(padded), tile(o_rows, problem.value_dim), problem.value_dim};
  }

  [[nodiscard]] uint64_t used() const { return used_; }

 private:
  std::byte* memory_ = nullptr;
  uint64_t used_ = 0;  // A size that 32 bits cannot hold must reach the allocator, which refuses it.
};

}  // namespace anyattn::cpu
