// The portable kernels go through S = Q Kᵀ in tiles of BLOCK_M rows by BLOCK_N columns. With kTransposed they go
// through Sᵀ = K Qᵀ instead.
#pragma once

#include "shader/kernels/portable/gemm.slang"
#include "shader/kernels/scores.slang"

INPUT(BIND_Q, Unit, q);
INPUT(BIND_K, Unit, k);
INPUT(BIND_V, Unit, v);

// A TileInfo says where one tile of scores lies.
struct TileInfo {
  Head head;
  int first_row;
  int first_column;

  int first_query() { return kTransposed ? first_column : first_row; }
  int first_key() { return kTransposed ? first_row : first_column; }
  Block queries_of(View view) { return query_block(view, head.sequence, head.number, first_query()); }
  Block k_rows() { return k_block(head.sequence, head.kv_number, first_key()); }
  Block v_rows() { return v_block(head.sequence, head.kv_number, first_key()); }

  // These give the queries and the keys of the four scores in at[j][side] of a ScoreTile.
  int4 queries(int j, int side) {
    return kTransposed ? int4(first_column + held_column(j)) : first_row + held_rows(side);
  }
  int4 keys(int j, int side) { return kTransposed ? first_row + held_rows(side) : int4(first_column + held_column(j)); }

  // Sets the scores that lie outside the band to -inf.
  void mask_band(inout ScoreTile s) {
    const Band band = head.sequence.band;
    const Range rows = {first_row, first_row + BLOCK_M};
    const Range columns = {first_column, first_column + BLOCK_N};
    if (kTransposed ? shows_all(band, columns, rows) : shows_all(band, rows, columns)) return;
    [ForceUnroll] for (int j = 0; j < kHeld; ++j) {
      const int column = first_column + held_column(j);
      Range shown = kTransposed ? keys_of_row(band, column) : rows_of_key(band, column);
      shown.hi = select(kTransposed ? column < band.rows : has_key(band, column), shown.hi, 0);
      [ForceUnroll] for (int side = 0; side < 2; ++side) {
        const int4 held = first_row + held_rows(side);
        // In the other order, Chromium takes the WGSL's "< ... >" for a template list.
        s.at[j][side] = select(and(held < shown.hi, held >= shown.lo), s.at[j][side], float4(params.minus_infinity));
      }
    }
  }

  // Applies every score modifier and mask to four scaled products, and returns the softcap's derivatives.
  float4 modify(inout float4 s, int j, int side) {
    const int4 held_queries = queries(j, side);
    const int4 held_keys = keys(j, side);
    const float4 biases = head.biases(held_queries, held_keys);
    float4 derivatives;
    [ForceUnroll] for (int i = 0; i < 4; ++i) {
      const Score score = head.score(s[i], biases[i], held_queries[i], held_keys[i]);
      s[i] = score.value;
      derivatives[i] = score.derivative;
    }
    return derivatives;
  }

  bool4 dropout_keeps(int j, int side) {
    bool4 kept;
    [ForceUnroll] for (int i = 0; i < 4; ++i) kept[i] = head.keeps(queries(j, side)[i], keys(j, side)[i]);
    return kept;
  }
};

// Multiplies rows of q or d_out by rows of k or v, and lays the products out as the kernel's tiles are.
ScoreTile tile_product(Input<Unit> query_buffer, Block queries, Input<Unit> key_buffer, Block keys, int columns) {
  if (kTransposed) return gemm_nt(key_buffer, keys, query_buffer, queries, columns);
  return gemm_nt(query_buffer, queries, key_buffer, keys, columns);
}

// Returns S = Q Kᵀ for one tile, times the scale.
ScoreTile scaled_qk(TileInfo at) {
  ScoreTile s = tile_product(q, at.queries_of(params.views[BIND_Q]), k, at.k_rows(), params.views[BIND_Q].columns);
  s.scale(at.head.score_factor);
  return s;
}

// The group goes through the columns from x up to y. z is 0 if its tile has no rows, or belongs to a bad sequence.
int4 span_of(Tile tile) {
  const Range steps = tiles_touching(columns_of(tile.sequence.band, {tile.first, tile.first + BLOCK_M}), BLOCK_N);
  const int owned = kTransposed ? length_of(tile.sequence.keys) : length_of(tile.sequence.rows);
  return int4(steps.lo * BLOCK_N, steps.hi * BLOCK_N, int(and(tile.first < owned, !tile.sequence.is_bad)), 0);
}
