// The portable kernels go through S = Q Kᵀ in tiles of BLOCK_M rows by BLOCK_N columns. With kTransposed they go
// through Sᵀ = K Qᵀ instead.
#pragma once

#include "shader/kernels/portable/gemm.slang"
#include "shader/kernels/walk.slang"

INPUT(BIND_Q, Unit, q);
INPUT(BIND_K, Unit, k);
INPUT(BIND_V, Unit, v);

// In a partial tile, each word here has a bit for each of 32 keys of one query.
static const int kTileQueries = kTransposed ? BLOCK_N : BLOCK_M;
groupshared uint shown_words[BLOCK_M * BLOCK_N / 32];

// A TileInfo says where one tile of scores lies.
struct TileInfo {
  Head head;
  int first_row;
  int first_column;
  bool is_partial;  // See Walk::is_partial.

  int first_query() { return kTransposed ? first_column : first_row; }
  int first_key() { return kTransposed ? first_row : first_column; }
  Block query_rows(View view) { return query_block(view, head.sequence, head.number, first_query()); }
  Block k_rows() { return k_block(head.sequence, head.kv_number, first_key()); }
  Block v_rows() { return v_block(head.sequence, head.kv_number, first_key()); }

  // These give the queries and the keys of the four scores in at[j][side] of a ScoreTile.
  int4 queries(int j, int side) {
    if (kTransposed) return first_column + held_column(j);
    return uint4(first_row + held_rows(side)) / uint(packed_heads());
  }
  int4 keys(int j, int side) { return kTransposed ? first_row + held_rows(side) : int4(first_column + held_column(j)); }

  bool tests_bits() {
    if (masked == 0) return false;
    return and(is_partial, has_masks());
  }

  // A barrier must come between this and shows().
  void publish_bits() {
    synchronize();
    [loop] for (int word = thread; word < BLOCK_M * BLOCK_N / 32; word += THREADS) {
      shown_words[word] = shown_bits(head.sequence, head.number, query_of(first_query() + word % kTileQueries),
                                     first_key() + word / kTileQueries * 32, 32);
    }
  }

  bool4 shows(int j, int side) {
    const uint4 own_queries = kTransposed ? int4(held_column(j)) : held_rows(side);
    const uint4 own_keys = kTransposed ? held_rows(side) : int4(held_column(j));
    const uint4 at = own_keys / 32 * kTileQueries + own_queries;
    const uint4 words = {shown_words[at.x], shown_words[at.y], shown_words[at.z], shown_words[at.w]};
    return (words >> own_keys % 32 & 1) != 0;
  }

  // Sets the hidden ones of some plain scores to -inf.
  void mask(inout ScoreTile s) {
    if (!tests_bits()) {
      mask_band(s);
      return;
    }
    [ForceUnroll] for (int j = 0; j < kHeld; ++j) {
      [ForceUnroll] for (int side = 0; side < 2; ++side) {
        s.at[j][side] = select(shows(j, side), s.at[j][side], float4(params.minus_infinity));
      }
    }
  }

  void mask_band(inout ScoreTile s) {
    const Band band = head.sequence.band;
    const Range rows = queries_of({first_row, first_row + BLOCK_M});
    const Range columns = {first_column, first_column + BLOCK_N};
    if (kTransposed ? shows_all(band, columns, rows) : shows_all(band, rows, columns)) return;
    [ForceUnroll] for (int j = 0; j < kHeld; ++j) {
      const int column = first_column + held_column(j);
      Range shown = kTransposed ? keys_of_row(band, column) : rows_of_key(band, column);
      shown.hi = select(kTransposed ? column < band.rows : has_key(band, column), shown.hi, 0);
      [ForceUnroll] for (int side = 0; side < 2; ++side) {
        const int4 held = first_row + held_rows(side);
        // In the other order, Chromium takes the WGSL's "< ... >" for a template list.
        const bool4 is_shown = and(held < shown.hi * packed_heads(), held >= shown.lo * packed_heads());
        s.at[j][side] = select(is_shown, s.at[j][side], float4(params.minus_infinity));
      }
    }
  }

  // Applies every score modifier and mask to four scaled products, and returns the softcap's derivatives.
  float4 modify(inout float4 s, int j, int side) {
    const int4 held_queries = queries(j, side);
    const int4 held_keys = keys(j, side);
    float4 biases = 0;
    if (is_partial) biases = head.biases(held_queries, held_keys);
    if (tests_bits()) biases = select(shows(j, side), biases, float4(params.minus_infinity));
    [ForceUnroll] for (int i = 0; i < 4; ++i) biases[i] = head.completed(biases[i], held_queries[i], held_keys[i]);
    float4 derivatives = 1;
    if (Head.only_adds()) {
      [ForceUnroll] for (int i = 0; i < 4; ++i) s[i] = Head.plus(s[i], biases[i]);
      return derivatives;
    }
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

// Returns S = Q Kᵀ for one tile, times the scale. It readies the tile's bits too.
ScoreTile scaled_qk(TileInfo at) {
  if (at.tests_bits()) at.publish_bits();
  ScoreTile s = tile_product(q, at.query_rows(params.views[BIND_Q]), k, at.k_rows(), params.views[BIND_Q].columns);
  s.scale(at.head.score_factor);
  return s;
}

// Returns the tile's queries, or with kTransposed its keys.
Range rows_of(Tile tile) { return queries_of({tile.first, tile.first + BLOCK_M}); }

// The group goes through the columns from x up to y. z is 0 if its tile has no rows, or belongs to a bad sequence.
int4 span_of(Tile tile) {
  const Range steps = tiles_touching(columns_of(tile.sequence.band, rows_of(tile)), BLOCK_N);
  const int owned = kTransposed ? length_of(tile.sequence.keys) : length_of(tile.sequence.rows) * packed_heads();
  return int4(steps.lo * BLOCK_N, steps.hi * BLOCK_N, int(and(tile.first < owned, !tile.sequence.is_bad)), 0);
}

Walk walk_of(Tile tile, Head head, int2 span) { return walk_of(head, rows_of(tile), {span.x, span.y}); }

TileInfo tile_info(Tile tile, Head head, Walk walk) { return {head, tile.first, walk.first, walk.is_partial}; }
