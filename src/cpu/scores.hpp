#pragma once

#include "cpu/arena.hpp"
#include "cpu/call.hpp"
#include "cpu/tile_mask.hpp"

namespace anyattn::cpu {

// Makes one tile of S at a time for both passes, with every option that shapes it.
class Scores {
 public:
  Scores(const Call& call, int strip_rows, Arena& arena) : Scores(call, strip_rows, call.block_kv, arena) {}
  Scores(const Call& call, int strip_rows, int block_keys, Arena& arena);

  [[nodiscard]] const TileMask& tile_mask() const { return tile_mask_; }

  // Says how many of `queries` make one strip: all of them, or fewer where an edge of the band or of the tile mask
  // crosses `block`. Forward takes its strips from the front, and backward from the back.
  [[nodiscard]] int strip_height(const GqaGroup& group, QueryRange queries, Range block) const;

  // The first gives the first run of keys of `block` that the strip must multiply, and the second moves on to the next.
  // The keys are empty if there is none.
  [[nodiscard]] TileInfo visible_tile(const GqaGroup& group, Strip strip, Range block) const;
  void advance(TileInfo& tile) const { tile_mask_.take_run(tile); }

  // Takes from the front of `places`, in the key_indices of the strip's one row, until it has a block of keys that the
  // band leaves visible. The tile lasts until the next.
  [[nodiscard]] TileInfo listed_tile(const GqaGroup& group, Strip strip, Range& places) const;

  // Computes Q K^T into products(), and meanwhile prefetches the tile of a large bias, or else what is given.
  void multiply(const TileInfo& tile, const Panel& q, const Panel& kt, Prefetcher* prefetcher = nullptr) const;
  [[nodiscard]] Tile products() const { return s_; }

  // Turns the products into scores. This is the vector form of rules::modified_score, followed by the masks and band.
  [[nodiscard]] ScoreTile modify(const TileInfo& tile) const;

  // Multiplies dS by the derivative of the modifiers, as they were last applied.
  void modify_backward(const TileInfo& tile, Tile ds) const;

  // Zeroes the values that dropout drops, and scales the rest.
  void apply_dropout(const TileInfo& tile, Tile values) const;

  // Plain scores are left as the products, and the softmax applies the scale.
  [[nodiscard]] float softmax_scale() const { return is_plain_ ? call_.problem.scale : 1; }

 private:
  [[nodiscard]] int height_within_tile_row(const GqaGroup& group, QueryRange queries, Range block) const;
  [[nodiscard]] bool reads_bias(const TileInfo& tile) const;
  [[nodiscard]] float cap_rows(const TileInfo& tile) const;
  void scale_and_add_biases(const TileInfo& tile) const;
  void add_bias(const TileInfo& tile, float factor) const;
  void add_relative_bias(const TileInfo& tile, float factor) const;
  void add_listed_relative_bias(const TileInfo& tile, float factor) const;
  void add_alibi(const TileInfo& tile) const;
  void hide_outside_band(const TileInfo& tile) const;

  const Call& call_;
  const Routines& routines_;
  TileMask tile_mask_;
  bool is_plain_;
  bool prefetches_bias_;
  int block_keys_;
  Tile s_;
  Tile tanh_values_;
  Tile bias_row_;
  float* diagonals_;
  int* listed_;
};

}  // namespace anyattn::cpu
