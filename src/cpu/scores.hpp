#pragma once

#include "cpu/arena.hpp"
#include "cpu/call.hpp"
#include "cpu/tiling.hpp"

namespace anyattn::cpu {

// A strip of queries against some keys of a block.
struct Patch {
  const HeadGroup& group;
  Strip strip;
  Range keys;
};

// Makes a strip's scores, with every option that shapes them, for both passes.
class Scores {
 public:
  Scores(const Setup& setup, int strip_rows, Arena& arena);

  // The height for the next strip of `queries`: `tall`, or less where the band's edge crosses `block`.
  [[nodiscard]] int strip_height(const HeadGroup& group, QueryRange queries, Range block, int tall) const;

  // The keys of `block` that the strip must multiply: none, if the band, the mask or the bias hides them all.
  [[nodiscard]] Patch visible_part(const Call& call, const Patch& block) const;

  // `keys` begins at the patch's first key.
  [[nodiscard]] ScoreTile compute(const Call& call, const Patch& patch, const Factor& queries,
                                  const Factor& keys) const;

  // The same in two steps, for a caller that makes the products itself.
  [[nodiscard]] Tile products() const { return values_; }
  [[nodiscard]] ScoreTile modify(const Call& call, const Patch& patch) const;

  // Zeroes the values that dropout drops, and scales the rest.
  void drop(const Call& call, const Patch& patch, Tile values) const;

  // From the gradients of the scores just computed to those of the scaled products.
  void undo_softcap(const Patch& patch, Tile gradients) const;

  // Times this, the scores are natural logarithms.
  [[nodiscard]] float unit() const { return is_plain_ ? problem_.scale : 1; }

 private:
  [[nodiscard]] Range trimmed(const Tensor& hider, const Patch& patch) const;
  void modify_row(const Call& call, const Patch& patch, int index) const;
  void hide_outside_band(const Patch& patch) const;

  const core::Problem& problem_;
  const Routines& routines_;
  bool is_plain_;  // the products serve as scores, and the softmax applies the scale
  Tile values_;
  Tile tanh_values_;
  Tile bias_row_;
};

}  // namespace anyattn::cpu
