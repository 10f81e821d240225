// This file masks and modifies the scores in one fragment. Its includer defines FragmentC, which has MMA_N columns,
// positions() and TileBits.
#pragma once

#include "shader/kernels/walk.slang"

static const float kLog2E = 1.44269504F;

// The plain kernels leave S unscaled, and apply the scale only to its distance from the running max. That needs a
// positive scale.
float deferred_scale() { return general != 0 ? 1 : params.attention.score_factor; }
float scaled_exp(float distance) { return exp2(distance * (deferred_scale() * kLog2E)); }

// P gets this part of dropout's scale before it is rounded, so that it underflows no more than it would without
// dropout.
float early_dropout_scale() { return general != 0 ? min(params.attention.dropout_scale, 128.0F) : 1; }

// A row past the length may have summed anything, and ends as one that sees nothing.
SoftmaxResult finish_matrix_row(float m, float l, bool is_used, int head) {
  const SoftmaxResult end = finish_row({is_used ? max(m, kLowest) : kLowest, is_used ? l : 0}, head);
  return {end.factor / early_dropout_scale(), end.lse};
}

// Tiles of keys begin at the first key in use, so that none loads the keys before it, which may hold anything.
int origin_of_tiles(Band band) { return kTransposed ? 0 : first_key_in_use(band); }

// Returns the tiles of S that a group's rows need, counted from that origin.
Range tiles_of(Band band, Range rows) {
  const Range columns = columns_of(band, rows);
  return tiles_touching({columns.lo - origin_of_tiles(band), columns.hi - origin_of_tiles(band)}, BLOCK_N);
}

struct ModifiedScores {
  FragmentC s;
  FragmentC softcap_derivative;
};

// A FragmentInfo says where one fragment of S lies.
struct FragmentInfo {
  Head head;
  int first_row;
  int first_column;
  bool is_partial;  // See Walk::is_partial.
  bool needs_mask;  // The band or a mask may hide some of the tile's scores.
  TileBits bits;    // They are set if the tile needs a mask and the kernel has kMasked.
  int number;       // This counts the fragments of the tile.

  // Returns the fragment that lies `count` places to the right of this one.
  FragmentInfo advanced(int count) {
    return {head, first_row, first_column + count * MMA_N, is_partial, needs_mask, bits, number + count};
  }

  int row(float position) { return first_row + int(uint(position) / MMA_N); }
  int column(float position) { return first_column + int(uint(position) % MMA_N); }
  int query(float position) { return kTransposed ? column(position) : row(position); }
  int key(float position) { return kTransposed ? row(position) : column(position); }

  // Returns S with -inf outside the band.
  [ForceInline] FragmentC band_masked(FragmentC s) {
    FragmentC result = positions();
    EACH_ELEMENT(e) {
      const bool is_seen = sees(head.sequence.band, query(result[e]), key(result[e]));
      result[e] = select(is_seen, s[e], params.minus_infinity);
    }
    return result;
  }

  // Puts -inf in place of what the band and the masks hide, in this fragment and those that follow it.
  [ForceInline] void mask<let count : int>(inout FragmentC s[count]) {
    if (masked == 0) {
      [ForceUnroll] for (int f = 0; f < count; ++f) s[f] = advanced(f).band_masked(s[f]);
    } else {
      bits.mask<count>(s, number);
    }
  }

  // Returns what the biases add to the scores, with -inf where anything hides one.
  [ForceInline] FragmentC added() {
    const FragmentC at = positions();
    FragmentC sums[1] = {FragmentC(0.0F)};
    if (is_partial && is_present(params.views[BIND_BIAS])) {
      FragmentC bias;
      float4 biases = 0;
      EACH_ELEMENT(e) {
        if (e % 4 == 0) {
          const int4 next = min(e + int4(0, 1, 2, 3), int(FragmentC.GetLength()) - 1);
          biases = biases_at(float4(at[next.x], at[next.y], at[next.z], at[next.w]));
        }
        bias[e] = biases[e % 4];
      }
      sums[0] = bias;
    }
    if (relative != 0) sums[0] = with_relative_bias(sums[0], at);
    if (needs_mask) mask<1>(sums);
    return sums[0];
  }

  // Most fragments lie beyond the radius, where all their scores take one column.
  [ForceInline] FragmentC with_relative_bias(FragmentC sums, FragmentC at) {
    const float top_right = MMA_N - 1;
    const float bottom_left = (kFragmentRows - 1) * MMA_N;
    const int corner = head.relative_column_of(query(top_right), key(top_right));
    if (corner == head.relative_column_of(query(bottom_left), key(bottom_left))) {
      const float far = head.relative_bias(corner);
      EACH_ELEMENT(e) sums[e] = sum_of_biases(sums[e], far);
    } else {
      EACH_ELEMENT(e) sums[e] = head.with_relative_bias(sums[e], query(at[e]), key(at[e]));
    }
    return sums;
  }

  // Applies the scale and every score modifier and mask.
  [ForceInline] ModifiedScores modified(FragmentC s) {
    const FragmentC sums = added();
    ModifiedScores result;
    if (Head.only_adds()) {
      EACH_ELEMENT(e) {
        result.s[e] = Head.plus(s[e] * head.score_factor, sums[e]);
        result.softcap_derivative[e] = 1;
      }
      return result;
    }
    const FragmentC at = positions();
    EACH_ELEMENT(e) {
      const Score score = head.score(s[e] * head.score_factor, sums[e], query(at[e]), key(at[e]));
      result.s[e] = score.value;
      result.softcap_derivative[e] = score.derivative;
    }
    return result;
  }

  float4 biases_at(float4 at) {
    return head.biases(int4(query(at.x), query(at.y), query(at.z), query(at.w)),
                       int4(key(at.x), key(at.y), key(at.z), key(at.w)));
  }

  // Returns 1 where dropout keeps an element, and 0 elsewhere.
  [ForceInline] FragmentC dropout_mask() {
    FragmentC flags = positions();
    EACH_ELEMENT(e) flags[e] = select(head.keeps(query(flags[e]), key(flags[e])), 1.0F, 0.0F);
    return flags;
  }
};

// Gives the columns in which the band hides nothing from a group's rows. Queries past the length may take part
// unmasked, as zeros, and are cleared at the end. They may not where they would bring in masks or biases of their own.
Range unmasked_columns(Tile tile) {
  const Band band = tile.sequence.band;
  const Range rows = {tile.first, tile.first + BLOCK_M};
  if (kTransposed) return rows_of_every_key(band, rows);
  if ((general != 0 || masked != 0) && band.rows < lesser(rows.hi, length_of(tile.sequence.rows))) return {0, 0};
  return keys_of_every_row(band, rows);
}
