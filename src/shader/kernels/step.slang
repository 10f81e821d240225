// One step of a portable kernel: the group's lines against STEP of the others.
#pragma once

#include "shader/kernels/scores.slang"
#include "shader/kernels/tiles.slang"

INPUT(BIND_Q, uint4, q);
INPUT(BIND_K, uint4, k);
INPUT(BIND_V, uint4, v);

struct Step {
  Head head;
  int first_line;
  int first_other;

  int first_row() { return kOwnsKeys ? first_other : first_line; }
  int first_key() { return kOwnsKeys ? first_line : first_other; }
  Block row_block(View view) { return rows_of(view, head.sequence, head.number, first_row()); }
  Block key_block(View view) { return keys_of(view, head.sequence, head.kv_number, first_key()); }

  // Of the four pairs in at[j][side] of a patch.
  int4 rows(int j, int side) { return kOwnsKeys ? int4(first_other + held_other(j)) : first_line + held_lines(side); }
  int4 keys(int j, int side) { return kOwnsKeys ? first_line + held_lines(side) : int4(first_other + held_other(j)); }

  // Sets the scores that the band hides to -inf.
  void hide(inout Products scores) {
    const Band band = head.sequence.band;
    const Range lines = {first_line, first_line + LINES};
    const Range others = {first_other, first_other + STEP};
    if (kOwnsKeys ? shows_all(band, others, lines) : shows_all(band, lines, others)) return;
    [ForceUnroll] for (int j = 0; j < kHeld; ++j) {
      const int other = first_other + held_other(j);
      Range shown = kOwnsKeys ? keys_of_row(band, other) : rows_of_key(band, other);
      shown.hi = select(other < (kOwnsKeys ? band.rows : band.keys), shown.hi, 0);
      [ForceUnroll] for (int side = 0; side < 2; ++side) {
        const int4 held = first_line + held_lines(side);
        // In the other order, Chromium takes the WGSL's "< ... >" for a template list.
        scores.at[j][side] = select(and(held < shown.hi, held >= shown.lo), scores.at[j][side], float4(params.minus_infinity));
      }
    }
  }

  // Applies every modifier to four scaled products, and gives the softcap's slopes.
  float4 modify(inout float4 scores, int j, int side) {
    const int4 pair_rows = rows(j, side);
    const int4 pair_keys = keys(j, side);
    const float4 biases = head.biases(pair_rows, pair_keys);
    float4 slopes;
    [ForceUnroll] for (int i = 0; i < 4; ++i) {
      const Score score = head.score(scores[i], biases[i], pair_rows[i], pair_keys[i]);
      scores[i] = score.value;
      slopes[i] = score.derivative;
    }
    return slopes;
  }

  bool4 keeps(int j, int side) {
    bool4 kept;
    [ForceUnroll] for (int i = 0; i < 4; ++i) kept[i] = head.keeps(rows(j, side)[i], keys(j, side)[i]);
    return kept;
  }
};

// Rows by keys, whichever of them the group owns.
Products pair_products(Input<uint4> row_buffer, Block rows, Input<uint4> key_buffer, Block keys, int columns) {
  if (kOwnsKeys) return multiply(key_buffer, keys, row_buffer, rows, columns);
  return multiply(row_buffer, rows, key_buffer, keys, columns);
}

Products scaled_products(Step step) {
  Products products =
      pair_products(q, step.row_block(params.views[BIND_Q]), k, step.key_block(params.views[BIND_K]), params.views[BIND_Q].columns);
  products.scale(params.attention.score_factor);
  return products;
}

// The first of the others that a tile steps through, their end, and whether it has any lines of a good sequence.
int4 span_of(Tile tile) {
  const Range steps = tiles_touching(others_of(tile.sequence.band, {tile.first, tile.first + LINES}), STEP);
  const int owned = kOwnsKeys ? length_of(tile.sequence.keys) : length_of(tile.sequence.rows);
  return int4(steps.lo * STEP, steps.hi * STEP, int(and(tile.first < owned, !tile.sequence.is_bad)), 0);
}
