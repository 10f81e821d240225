#pragma once

#include <atomic>
#include <cstdint>

#include "cpu/call.hpp"
#include "cpu/masks.hpp"

namespace anyattn::cpu {

// This is the tile mask of rules/tile_mask.h, whose flags all threads share as Call::tile_flags. A tile's flags are 0
// until some thread has needed them. Every thread finds the same ones, so none waits, and any may forget them all.
//
// kSomeMasked also marks a tile whose bias may be other than 0, so a tile without it reads no mask and no bias.
class TileMask {
 public:
  explicit TileMask(const Call& call) : call_(call), masks_(call) {}

  // The layout is absent if the problem needs no flags.
  static core::TensorLayout layout_for(const core::Problem& problem);

  // Zeroes the flags, even while other threads use them. Each fixed share begins so, since nothing runs before those.
  static void forget(const Call& call);

  [[nodiscard]] const Masks& masks() const { return masks_; }

  // Joins the flags of the group's heads and `rows` for the words that `keys` touch. Bit 0 is the word at `first_key`.
  [[nodiscard]] WordFlags flags(const GqaGroup& group, Range rows, Range keys, int first_key) const;

  // Gives the first of `blocks` in which the rows may see a key, or their end.
  [[nodiscard]] int first_visible_block(const GqaGroup& group, Range rows, Range blocks) const;

  // Drops the blocks at both ends in which the rows see no key.
  [[nodiscard]] Range visible_blocks(const GqaGroup& group, Range rows, Range blocks) const;

  // Moves the tile on to the next run of its block's keys that has no hidden word, trimmed to the first and the last
  // key that the strip sees. Its keys are empty after the last run.
  void take_run(TileInfo& tile) const;

  // Estimates, from some of the rows, which share of the band's tiles is visible.
  [[nodiscard]] double visible_share(const GqaGroup& group, Range rows) const;

 private:
  using Cell = std::atomic<uint8_t>;

  [[nodiscard]] bool hides(const GqaGroup& group, Range rows, int block) const;

  // Finds the flags of the tile that holds `key`, and of its neighbours in the band. `cells` are those of its row.
  unsigned lower(const Sequence& sequence, int head, int tile_row, int key, Cell* cells) const;

  const Call& call_;
  Masks masks_;
};

}  // namespace anyattn::cpu
