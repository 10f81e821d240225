// The gradients of both biases add up tiles of dS in registers, and then read the sums through shared memory.
#pragma once

#include "shader/kernels/portable/score_gradients.slang"

// Adds the tiles that lie at `keys`, which begin at a multiple of BLOCK_N.
void add_gradients(inout ScoreTile sums, Tile tile, Head head, Range keys) {
  const int4 span = span_of(tile);
  const int2 steps = {greater(span.x, keys.lo), lesser(span.y, keys.hi)};
  [loop] for (Walk walk = walk_of(tile, head, steps); !walk.is_done(); walk.advance()) {
    const ScoreTile ds = gradients_of(tile_info(tile, head, walk), params.views[BIND_V].columns, false).ds;
    [ForceUnroll] for (int j = 0; j < kHeld; ++j) {
      sums.at[j] = {sums.at[j][0] + ds.at[j][0], sums.at[j][1] + ds.at[j][1]};
    }
  }
}

// Returns one of the sums that stage_a has staged.
float staged_sum(int row, int column) {
  return a_at(column, row / (4 * kThreadRows), row % kThreadRows)[row / kThreadRows % 4];
}
