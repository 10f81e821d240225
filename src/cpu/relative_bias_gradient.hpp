// d_relative_bias is dS summed along its diagonals. The main sweep sums it for each block of keys, then for each
// sequence in the order of its blocks, and last over the sequences in theirs. So timing changes no bit.
#pragma once

#include <cstdint>

#include "cpu/arena.hpp"
#include "cpu/call.hpp"

namespace anyattn::cpu {

// Each head of each sequence has sums in the shared workspace, for only the columns that its lengths can reach.
class SequenceDiagonalSums {
 public:
  SequenceDiagonalSums(const Call& call, Arena& arena);

  explicit operator bool() const { return wanted_; }

  // A head must be reset before anything is added to it, and is finished after all has been.
  void reset(int head) const;
  void add(const Sequence& sequence, int head, Range columns, const double* values) const;
  void finish(int head) const;

 private:
  [[nodiscard]] Range columns_of(const Sequence& sequence) const;
  [[nodiscard]] double* sums_of(const Sequence& sequence, int head) const;

  const Call& call_;
  bool wanted_;
  int columns_;
  int64_t per_head_ = 0;
  double* sums_ = nullptr;
  double* totals_ = nullptr;
};

// Each thread has these sums for the block of keys that it works on.
class BlockDiagonalSums {
 public:
  BlockDiagonalSums(const Call& call, Arena& arena);

  void begin(const GqaGroup& group, QueryRange queries, Range block);
  void add(const TileInfo& tile, Tile ds) const;
  void add_to(const SequenceDiagonalSums& sums, const GqaGroup& group) const;

 private:
  [[nodiscard]] double* sums_of(const GqaGroup& group, int head) const {
    return sums_ + ptrdiff_t{head - group.first_head} * length_of(columns_);
  }

  const Call& call_;
  Range columns_{};
  double* sums_ = nullptr;
  float* line_ = nullptr;
};

}  // namespace anyattn::cpu
