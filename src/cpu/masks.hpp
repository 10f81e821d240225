#pragma once

#include <cstdint>

#include "cpu/call.hpp"

namespace anyattn::cpu {

// Both passes learn only from here what the dense mask, the bias, the key ranges and the block mask hide.
class Masks {
 public:
  explicit Masks(const Call& call);

  // Tells whether the call has any of the four.
  [[nodiscard]] bool exist() const { return has_sparse_ || mask_ || bias_; }

  // Gives the flags of one head's rows, which lie in one row of tiles. The keys begin a word, and fill at most
  // kMostWords.
  [[nodiscard]] WordFlags lower(const Sequence& sequence, int head, Range rows, Range keys) const;

  // Marks the keys, which lie in one word, that some query of the strip may see. The first has bit 0. The search of
  // an operand ends once that leaves one of `enough` visible.
  [[nodiscard]] uint64_t seen_by(const GqaGroup& group, Strip strip, Range keys, uint64_t enough) const;

  // Hides scores by all but the bias, which does that as it is added.
  void apply(const TileInfo& tile, Tile scores) const;

 private:
  [[nodiscard]] WordFlags lower_ranges(const Sequence& sequence, int head, Range rows, Range keys) const;
  [[nodiscard]] WordFlags lower_blocks(const Sequence& sequence, int head, int row, Range keys) const;

  // Marks, for each of one head's rows, the keys that the ranges and the block mask leave. Its bits go `step` apart.
  void find_sparse_bits(const Sequence& sequence, int head, Range rows, Range keys, uint64_t* bits, int step) const;
  void find_sparse_bits(const GqaGroup& group, Strip strip, Range keys, uint64_t* bits) const;

  void apply_to_listed(const TileInfo& tile, Tile scores) const;

  const Call& call_;
  const Tensor& mask_;
  const Tensor& bias_;
  const Tensor& ranges_;
  const Tensor& blocks_;
  bool has_sparse_;
};

}  // namespace anyattn::cpu
