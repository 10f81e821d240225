#pragma once

#include <atomic>

#include "cpu/arena.hpp"
#include "cpu/call.hpp"
#include "cpu/tiling.hpp"

namespace anyattn::cpu {

// The part of forward's workspace that threads share: the softmax of each piece of a task whose keys are split. The
// thread that finishes a task's last piece merges them in their order, so nothing waits and timing changes no bit.
class KeySplits {
 public:
  // A task is split into pieces that cost at least this part of a thread's share, which bounds their number.
  static constexpr int kPiecesPerThread = 4;
  static constexpr int kFewestKeys = 256;

  KeySplits(const Setup& setup, Arena& arena);

  // Before any thread begins.
  void reset() const;

  // 0 where splitting could not help.
  [[nodiscard]] int capacity() const { return capacity_; }
  [[nodiscard]] int most_rows() const { return rows_; }

  [[nodiscard]] RunningSoftmax piece(int index) const;

  // Counts one of `pieces` as finished, and says whether it was the last.
  [[nodiscard]] bool completes(Range pieces) const;

  void merge(Range pieces, int rows, float unit, const RunningSoftmax& whole) const;

 private:
  const Setup& setup_;
  int rows_;
  int capacity_;
  std::atomic<int>* finished_;  // at the index of each task's first piece
  size_t piece_bytes_ = 0;
  std::byte* pieces_ = nullptr;
};

}  // namespace anyattn::cpu
