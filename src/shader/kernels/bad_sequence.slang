// A group answers for a tile of a bad sequence by filling its results with NaN. Where several groups divide the head
// dim among themselves, the first fills all of it.
#pragma once

#include "shader/kernels/block.slang"

void fill_with_nan(Output<ResultUnit> buffer, View view, Tile tile, Index place, Range owned, int thread) {
  if (place.column != 0) return;
  const Block block = result_block(view, tile, place.head, owned);
  const int per_row = block.columns / kVec4;
  [loop] for (int vec4 = thread; vec4 < clamped(block.rows, 0, BLOCK_M) * per_row; vec4 += THREADS) {
    store_nan_vec4(buffer, block.format, block.offset(vec4 / per_row, vec4 % per_row * kVec4));
  }
}

void fill_dq_with_nan(Output<ResultUnit> dq, Tile tile, Index place, int thread) {
  fill_with_nan(dq, params.views[BIND_RESULT], tile, place, tile.sequence.rows, thread);
}

// `result` is dk, or dv in a dispatch that writes only that.
void fill_dk_dv_with_nan(Output<ResultUnit> result, Output<ResultUnit> dv, Tile tile, Index place, int thread) {
  fill_with_nan(result, params.views[BIND_RESULT], tile, place, tile.sequence.keys, thread);
  if (params.outputs == (kDk | kDv)) fill_with_nan(dv, params.views[BIND_DV], tile, place, tile.sequence.keys, thread);
}
