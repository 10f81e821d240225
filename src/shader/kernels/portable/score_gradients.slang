// Every portable backward kernel begins each tile in the same way: it recomputes P from the lse, and then finds dS.
#pragma once

#include "shader/kernels/portable/tile.slang"

INPUT(BIND_D_OUT, Unit, d_out);

struct RowStatistics {
  float4 lse;
  float4 delta;
};

RowStatistics statistics_at(TileInfo at, int j, int side) {
  RowStatistics statistics;
  [ForceUnroll] for (int i = 0; i < 4; ++i) {
    const float2 both = row_statistics_of(at.head.sequence, at.head.number, at.queries(j, side)[i]);
    statistics.lse[i] = both.x;
    statistics.delta[i] = both.y;
  }
  // Queries past the length have a P of 0, but their delta may be anything.
  statistics.delta = select(at.queries(j, side) < at.head.sequence.band.rows, statistics.delta, float4(0));
  return statistics;
}

// Returns P, given S − lse.
float4 probabilities_at(TileInfo at, int j, int side, float4 distances) {
  if (renormalises == 0) return exp(distances);
  float4 p;
  [ForceUnroll] for (int i = 0; i < 4; ++i) {
    p[i] = exp(at_most_zero(distances[i])) * row_factor_of(at.head.sequence, at.head.number, at.queries(j, side)[i]);
  }
  return p;
}

float4 score_gradients(float4 p, float4 dp, float4 delta) {
  float4 ds;
  [ForceUnroll] for (int i = 0; i < 4; ++i) ds[i] = score_gradient(p[i], dp[i], delta[i]);
  return ds;
}

// The members begin as S and dP. Either function turns them in place into P = exp(S − lse) and dS = P ∘ (dP − δ).
struct TileGradients {
  ScoreTile p;  // It ends as the P that dropout keeps, without dropout's scale.
  ScoreTile ds;

  [mutating] void finish_plain(TileInfo at) {
    at.mask(p);
    [ForceUnroll] for (int side = 0; side < 2; ++side) {
      [ForceUnroll] for (int j = 0; j < kHeld; ++j) {
        const RowStatistics statistics = statistics_at(at, j, side);
        p.at[j][side] = exp(p.at[j][side] - statistics.lse);
        ds.at[j][side] = score_gradients(p.at[j][side], ds.at[j][side], statistics.delta);
      }
    }
  }

  [mutating] void finish_general(TileInfo at, bool before_softcap) {
    [loop] for (int j = 0; j < kHeld; ++j) {
      PerRow p_column = p.at[0];
      PerRow ds_column = ds.at[0];
      [ForceUnroll] for (int side = 0; side < 2; ++side) {
        const RowStatistics statistics = statistics_at(at, j, side);
        const float4 derivatives = at.modify(p_column[side], j, side);
        const float4 undropped = probabilities_at(at, j, side, p_column[side] - statistics.lse);
        p_column[side] = undropped;
        if (has_dropout()) {
          const bool4 keeps = at.dropout_keeps(j, side);
          p_column[side] = select(keeps, undropped, float4(0));
          ds_column[side] = select(keeps, ds_column[side] * params.attention.dropout_scale, float4(0));
        }
        ds_column[side] = score_gradients(undropped, ds_column[side], statistics.delta);
        if (before_softcap) ds_column[side] *= derivatives;
      }
      p.rotate(p_column);
      ds.rotate(ds_column);
    }
  }
};

// dq and dk need the gradient of the scores before the softcap, and dbias that of the scores after it. A caller that
// needs only P gives 0 for `value_columns`.
TileGradients gradients_of(TileInfo at, int value_columns, bool before_softcap) {
  TileGradients gradients;
  // (1) S = Q Kᵀ
  gradients.p = scaled_qk(at);
  // (2) dP = dO Vᵀ
  gradients.ds = tile_product(d_out, at.query_rows(params.views[BIND_D_OUT]), v, at.v_rows(), value_columns);
  // P = exp(S − lse), and dS = P ∘ (dP − δ).
  if (general != 0) {
    gradients.finish_general(at, before_softcap);
  } else {
    gradients.finish_plain(at);
  }
  return gradients;
}

// The rows from `length` on get zeros.
void store_gradient(Output<uint> buffer, Block block, ResultTile gradient, int length, int first_column, float factor) {
  [loop] for (int row = thread_row(); row < BLOCK_M; row += kThreadRows) {
    store_row(buffer, block, gradient, row, first_column, row < length ? factor : 0);
  }
}
