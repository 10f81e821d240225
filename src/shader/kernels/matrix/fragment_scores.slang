// This file masks and modifies the scores in one fragment. Its includer defines FragmentC, which has MMA_N columns, and
// positions().
#pragma once

#include "shader/kernels/scores.slang"

// Only the driver knows how many elements a thread holds. Use this on short-lived fragments alone: NVIDIA's compiler
// keeps two copies of one that is both indexed and carried round a loop.
#define EACH_ELEMENT(e) [unroll] for (int e = 0; e < FragmentC.GetLength(); ++e)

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

  // Returns the fragment that lies `count` places to the right of this one.
  FragmentInfo advanced(int count) { return {head, first_row, first_column + count * MMA_N}; }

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

  // Applies the scale and every score modifier and mask.
  [ForceInline] ModifiedScores modified(FragmentC s) {
    const FragmentC at = positions();
    FragmentC bias;
    float4 biases = 0;
    EACH_ELEMENT(e) {
      if (e % 4 == 0) {
        const int4 next = min(e + int4(0, 1, 2, 3), int(FragmentC.GetLength()) - 1);
        biases = biases_at(float4(at[next.x], at[next.y], at[next.z], at[next.w]));
      }
      bias[e] = biases[e % 4];
    }
    ModifiedScores result;
    EACH_ELEMENT(e) {
      const Score score = head.score(s[e] * head.score_factor, bias[e], query(at[e]), key(at[e]));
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
