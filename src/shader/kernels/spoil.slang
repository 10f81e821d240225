// How a group answers for a tile of a bad sequence: with NaN. The first of the groups that share the tile's columns does
// it for all of them.
#pragma once

#include "shader/kernels/block.slang"

void spoil(Output<uint> buffer, View view, Tile tile, Index place, Range owned, int thread) {
  if (place.column != 0) return;
  const Block block = result_block(view, tile, place.head, owned);
  const int quads = block.columns / kQuad;
  [loop] for (int quad = thread; quad < clamped(block.lines, 0, LINES) * quads; quad += THREADS) {
    store_nan_quad(buffer, block.format, block.offset(quad / quads, quad % quads * kQuad));
  }
}

void spoil_dq(Output<uint> dq, Tile tile, Index place, int thread) {
  spoil(dq, params.views[BIND_RESULT], tile, place, tile.sequence.rows, thread);
}

// `result` is dk, or dv in a dispatch that writes only that.
void spoil_dk_dv(Output<uint> result, Output<uint> dv, Tile tile, Index place, int thread) {
  spoil(result, params.views[BIND_RESULT], tile, place, tile.sequence.keys, thread);
  if (params.results == (kDk | kDv)) spoil(dv, params.views[BIND_DV], tile, place, tile.sequence.keys, thread);
}

void spoil_out_lse(Output<uint> result, Output<uint> lse, Tile tile, Index place, int thread) {
  static_assert(LINES <= THREADS, "each row has a thread");
  spoil(result, params.views[BIND_RESULT], tile, place, tile.sequence.rows, thread);
  if (place.column == 0 && is_present(params.views[BIND_LSE]) && thread < lesser(length_of(tile.sequence.rows) - tile.first, LINES)) {
    lse[row_offset(params.views[BIND_LSE], tile.sequence, place.head, tile.first + thread)] = kNanBits;
  }
}
