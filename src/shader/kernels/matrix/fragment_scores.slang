// This file masks and modifies the scores in one fragment. It serves every layout.
#pragma once

#include "shader/kernels/walk.slang"

[vk::constant_id(kBiasFormat)] const uint bias_format = 0;
[vk::constant_id(kBiasInPairs)] const uint bias_in_pairs = 0;
[vk::constant_id(kModifies)] const uint modifies = 0;
[vk::constant_id(kDrops)] const uint drops = 0;

static const float kLog2E = 1.44269504F;

// The plain kernels leave S unscaled, and apply the scale only to its distance from the running max. That needs a
// positive scale.
float deferred_scale() { return general != 0 ? 1 : params.attention.score_factor; }
float scaled_exp(float distance) { return exp2(distance * (deferred_scale() * kLog2E)); }

// P gets this part of dropout's scale before it is rounded, so that it underflows no more than it would without
// dropout.
float early_dropout_scale() { return drops != 0 ? min(params.attention.dropout_scale, 128.0F) : 1; }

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
  Shown shown;
  int number;       // This counts the fragments of the tile.

  // Returns the fragment that lies `count` places to the right of this one.
  FragmentInfo advanced(int count) {
    return {head, first_row, first_column + count * MMA_N, is_partial, shown, number + count};
  }

  int query(int row, int column) { return kTransposed ? first_column + column : query_of(first_row + row); }
  int key(int row, int column) { return kTransposed ? first_row + row : first_column + column; }
  int query(Places at, int e) { return query(at.row(e), at.column(e)); }
  int key(Places at, int e) { return key(at.row(e), at.column(e)); }

  // Puts -inf in place of what the band and the masks hide, in this fragment and those that follow it.
  void mask<let count : int>(inout FragmentC s[count]) { shown.apply<count>(s, number); }

  static bool reads_pairs() { return kHoldsPairs && !kTransposed && bias_in_pairs != 0; }

  // Scores past the ends get the biases at the ends.
  uint bias_offset(int query, int key) {
    const View view = params.views[BIND_BIAS];
    const int row = lesser(query, params.attention.q_len - 1);
    const uint start = offset_of(view, head.sequence.batch_index, head.number, row);
    if (reads_pairs()) return start + lesser(key, params.attention.kv_len - 2);
    return start + lesser(key, params.attention.kv_len - 1) * view.stride.column;
  }

  // Gives the word that holds each score's bias. Nothing waits for them until they are decoded.
  FragmentC bias_words() {
    const Places at = places();
    FragmentC words = FragmentC(0.0F);
    EACH_ELEMENT(e) {
      if (reads_pairs() && e % 2 == 1) {
        words[e] = words[e - e % 2];
      } else {
        words[e] = asfloat(bias[bias_offset(query(at, e), key(at, e)) >> (bias_format == kF32 ? 0 : 1)]);
      }
    }
    return words;
  }

  FragmentC[count] fetch_biases<let count : int>() {
    FragmentC words[count];
    [ForceUnroll] for (int f = 0; f < count; ++f) words[f] = FragmentC(0.0F);
    if (bias_format == kAbsent) return words;
    if (is_partial) {
      [ForceUnroll] for (int f = 0; f < count; ++f) words[f] = advanced(f).bias_words();
    }
    return words;
  }

  // Returns what the biases add to the scores.
  FragmentC biases(FragmentC words) {
    const Places at = places();
    if (bias_format == kF16 || bias_format == kBf16) {
      EACH_ELEMENT(e) {
        const uint side = select(reads_pairs(), e % 2, bias_offset(query(at, e), key(at, e)) % 2);
        words[e] = value_of(asuint(words[e]) >> side * 16, bias_format);
      }
    }
    if (relative == 0) return words;
    // Most fragments lie beyond the radius, where all their scores take one column.
    const int corner = head.relative_column_of(query(0, MMA_N - 1), key(0, MMA_N - 1));
    if (corner == head.relative_column_of(query(MMA_M - 1, 0), key(MMA_M - 1, 0))) {
      const float far = head.relative_bias(corner);
      EACH_ELEMENT(e) words[e] = sum_of_biases(words[e], far);
    } else {
      EACH_ELEMENT(e) words[e] = head.with_relative_bias(words[e], query(at, e), key(at, e));
    }
    return words;
  }

  // Returns what is added to the scores of this fragment and those that follow it, with -inf where anything hides one.
  FragmentC[count] added<let count : int>(FragmentC words[count]) {
    [ForceUnroll] for (int f = 0; f < count; ++f) words[f] = advanced(f).biases(words[f]);
    mask<count>(words);
    return words;
  }

  // Applies the scale and every score modifier.
  ModifiedScores modified(FragmentC s, FragmentC sums) {
    const Places at = places();
    ModifiedScores result = {FragmentC(0.0F), FragmentC(1.0F)};
    if (modifies == 0) {
      EACH_ELEMENT(e) result.s[e] = Head.plus(s[e] * head.score_factor, sums[e]);
      return result;
    }
    EACH_ELEMENT(e) {
      const Score score = head.score(s[e] * head.score_factor, sums[e], query(at, e), key(at, e));
      result.s[e] = score.value;
      result.softcap_derivative[e] = score.derivative;
    }
    return result;
  }

  // Returns 1 where dropout keeps an element, and 0 elsewhere.
  FragmentC dropout_mask() {
    const Places at = places();
    FragmentC flags = FragmentC(0.0F);
    EACH_ELEMENT(e) flags[e] = select(head.keeps(query(at, e), key(at, e)), 1.0F, 0.0F);
    return flags;
  }
};
