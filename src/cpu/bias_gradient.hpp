#pragma once

#include "cpu/arena.hpp"
#include "cpu/call.hpp"
#include "cpu/share.hpp"
#include "cpu/strip_gradients.hpp"

namespace anyattn::cpu {

// dbias, in a sweep of its own. A task owns a tile of dbias and sums over the axes that the bias broadcasts along, so
// the order of the sum is fixed and it needs no memory beyond the tile.
class BiasGradient {
 public:
  BiasGradient(const Setup& setup, StripGradients& strips, Arena& arena);

  void run(const Call& call, Share& share);

 private:
  // Indices into dbias.
  struct Place {
    int entry;
    int head;
    Range rows;
    Range keys;
  };

  void compute(const Call& call, const Place& place);
  void add_head(const Call& call, const HeadGroup& head, const Place& place);
  void add_patch(const Call& call, const Patch& patch, const Place& place);

  const Setup& setup_;
  const core::Axes& extent_;
  StripGradients& strips_;
  int tile_rows_;
  Tile sums_;
};

}  // namespace anyattn::cpu
