// This is FlashAttention's forward pass in f32 arithmetic. forward_tile.slang describes its grid. Tiles lie at fixed
// keys and no row affects another, so without splits a row's bits do not depend on the batch around it.
#define ASKS_FOR_SPLITS
#include "shader/kernels/forward_tile.slang"
#include "shader/kernels/portable/tile.slang"

struct OnlineSoftmax {
  PerRow m;  // The running max is never -inf, so that a masked score's P is always 0.
  PerRow l;  // The running sum covers only the thread's own columns.

  // Turns S into P in place, and returns the factors that bring O up to the new running max.
  [mutating] PerRow update(inout ScoreTile s) {
    PerRow thread_max = m;
    [ForceUnroll] for (int j = 0; j < kHeld; ++j) {
      thread_max = {max(thread_max[0], s.at[j][0]), max(thread_max[1], s.at[j][1])};
    }
    exchange(thread_max);
    PerRow rescale;
    [ForceUnroll] for (int side = 0; side < 2; ++side) {
      float4 new_m = exchanged(0, side);
      [ForceUnroll] for (int column = 1; column < kThreadColumns; ++column) new_m = max(new_m, exchanged(column, side));
      float4 p_sum = 0;
      [ForceUnroll] for (int j = 0; j < kHeld; ++j) {
        s.at[j][side] = exp(s.at[j][side] - new_m);
        p_sum += s.at[j][side];
      }
      rescale[side] = exp(m[side] - new_m);
      l[side] = fma(l[side], rescale[side], p_sum);
      m[side] = new_m;
    }
    return rescale;
  }
};

void modify_scores(TileInfo at, inout ScoreTile s) {
  [loop] for (int j = 0; j < kHeld; ++j) {
    PerRow column = s.at[0];
    [ForceUnroll] for (int side = 0; side < 2; ++side) at.modify(column[side], j, side);
    s.rotate(column);
  }
}

void apply_dropout(TileInfo at, inout ScoreTile p) {
  [loop] for (int j = 0; j < kHeld; ++j) {
    p.rotate({select(at.dropout_keeps(j, 0), p.at[0][0], float4(0)),
              select(at.dropout_keeps(j, 1), p.at[0][1], float4(0))});
  }
}

// Stores O / l, and lse = m + log l.
void epilogue(ForwardTile work, OnlineSoftmax softmax, ResultTile o) {
  PerRow l = row_sums(softmax.l);
  PerRow m = softmax.m;
  const Block block = work.out_block();
  [loop] for (int row = thread_row(); row < BLOCK_M; row += kThreadRows) {
    const float factor = work.end_row(row, {m[0].x, l[0].x}, thread_column() == 0);
    store_row(result, block, o, row, work.place.column * result_columns, factor);
    l = rotated(l);
    m = rotated(m);
  }
}

[numthreads(THREADS, 1, 1)]
void main(uint group: SV_GroupID, uint index: SV_GroupIndex) {
  thread = index & (THREADS - 1);
  const ForwardTile work = ForwardTile(group);
  if (!work.has_rows) return;
  const Tile tile = work.tile;
  if (tile.sequence.is_bad) {
    work.answer_with_nan(thread);
    return;
  }
  const Head head = Head(tile.sequence, work.place.head);

  OnlineSoftmax softmax = {{float4(kLowest), float4(kLowest)}, {float4(0), float4(0)}};
  ResultTile o = {};
  [loop] for (Walk walk = walk_of(tile, head, span_of(tile).xy); !walk.is_done(); walk.advance()) {
    const TileInfo at = tile_info(tile, head, walk);
    // (1) S = Q Kᵀ
    ScoreTile s = scaled_qk(at);
    if (general != 0) {
      modify_scores(at, s);
    } else {
      at.mask(s);
    }
    // P = exp(S − m) takes the place of S, and O is rescaled to the new m.
    o.scale_rows(softmax.update(s));
    if (has_dropout()) apply_dropout(at, s);
    // (2) O += P V
    gemm_nn(o, s, v, at.v_rows(), work.place.column * result_columns);
  }
  epilogue(work, softmax, o);
}
