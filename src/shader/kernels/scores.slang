// This file turns a product of q and k into a score, and a row's softmax state into its lse.
#pragma once

#include "rules/dropout.h"
#include "rules/score.h"
#include "shader/kernels/masks.slang"

bool has_dropout() { return general != 0 && params.attention.dropout_threshold != 0; }

// Returns the offsets of four (query, key) pairs in a mask or a bias. Pairs past the ends get those at the ends.
uint4 pair_offsets(View view, int batch_index, int4 heads, int4 rows, int4 keys) {
  return offset_of(view, batch_index, 0, 0) + uint4(heads) * view.stride.head +
         uint4(min(rows, params.attention.q_len - 1)) * view.stride.row +
         uint4(min(keys, params.attention.kv_len - 1)) * view.stride.column;
}

// Returns the biases of four pairs. It takes four so that their loads are in flight together.
float4 biases_of(int batch_index, int4 heads, int4 rows, int4 keys) {
  float4 biases = 0;
  if (is_present(params.views[BIND_BIAS])) {
    const uint format = params.views[BIND_BIAS].format;
    const uint4 offsets = pair_offsets(params.views[BIND_BIAS], batch_index, heads, rows, keys);
    uint4 words;
    [ForceUnroll] for (int i = 0; i < 4; ++i) words[i] = bias[offsets[i] >> (format == kF32 ? 0 : 1)];
    if (format != kF32) words >>= offsets % 2 * 16;
    [ForceUnroll] for (int i = 0; i < 4; ++i) biases[i] = value_of(words[i], format);
  }
  return biases;
}

// Two finite biases leave a key visible, however low they are.
float sum_of_biases(float a, float b) {
  const float sum = a + b;
  return select(and(sum < kLowest, min(a, b) >= kLowest), kLowest, sum);
}

// A Head holds what modifies the scores of one query head of one sequence.
struct Head {
  Sequence sequence;
  int number;
  int kv_number;
  float score_factor;  // This is Attention::score_factor times the scales of q and k.
  float alibi_slope;
  DropoutStream stream;

  __init(Sequence owner, int head) {
    const Attention call = params.attention;
    sequence = owner;
    number = head;
    kv_number = uint(head) / uint(call.group_size);
    score_factor = call.score_factor;
    if (kQuantised && general != 0) {
      score_factor *= scale_of(call.table.q_scales, owner.batch_index, head) *
                      scale_of(call.table.k_scales, owner.batch_index, head);
    }
    alibi_slope = asfloat(table_int(call.table.slopes, owner.batch_index * call.table.slopes_batch_stride + head, 0));
    stream = dropout_stream(table_int(call.table.seed, 0, call.seed_low), table_int(call.table.seed, 1, call.seed_high),
                            owner.batch_index, head);
  }

  float4 biases(int4 rows, int4 keys) { return biases_of(sequence.batch_index, number, rows, keys); }

  int relative_column_of(int row, int key) {
    return relative_column(params.relative_radius, sequence.band.offset, row, key);
  }

  float relative_bias(int column) {
    const int columns = 2 * params.relative_radius + 1;
    return asfloat(table_word(params.attention.table.relative_bias, number * columns + column));
  }

  float with_relative_bias(float added, int row, int key) {
    if (relative == 0) return added;
    return sum_of_biases(added, relative_bias(relative_column_of(row, key)));
  }

  // Without a softcap or ALiBi, a score is only the scaled product plus its biases.
  static bool only_adds() { return and(params.attention.softcap == 0, params.attention.table.slopes == kAbsent); }
  static float plus(float scaled, float added) { return select(added == params.minus_infinity, added, scaled + added); }

  // `scaled` is the product times score_factor. `added` is the pair's biases, or -inf if anything hides it.
  Score score(float scaled, float added, int row, int key) {
    const ScoreModifiers modifiers = {params.attention.softcap, alibi_slope, sequence.band.offset};
    const Score result = modified_score(modifiers, scaled, added, row, key);
    const bool is_hidden = added == params.minus_infinity;
    return {select(is_hidden, params.minus_infinity, result.value), select(is_hidden, 0, result.derivative)};
  }

  // Completes what the bias and the masks add, with the relative bias and the band.
  float completed(float added, int row, int key) {
    return select(sees(sequence.band, row, key), with_relative_bias(added, row, key), params.minus_infinity);
  }

  bool keeps(int row, int key) {
    return dropout_keeps(dropout_row_hash(stream, row), dropout_key_hash(stream, key),
                         params.attention.dropout_threshold);
  }
};

// Returns the columns of S that at least one of a tile's rows sees.
Range columns_of(Band band, Range rows) {
  return kTransposed ? rows_of_any_key(band, rows) : keys_of_any_row(band, rows);
}

// Tells whether the band shows all these keys to all these queries.
bool shows_all(Band band, Range rows, Range keys) {
  const Range whole = rows_of_every_key(band, keys);
  return whole.lo <= rows.lo && rows.hi <= whole.hi;
}

// Gives the number by which the values of an e4m3 v are multiplied, for a query head.
float v_scale_of(Sequence sequence, int head) {
  return params.attention.v_scale * scale_of(params.attention.table.v_scales, sequence.batch_index, head);
}

// Ends a row's softmax with its head's sink. The factor for O includes dropout's scale.
SoftmaxResult finish_row(SoftmaxState state, int head) {
  const SoftmaxResult result = finish_softmax(state, sink_of(head));
  return {result.factor * params.attention.dropout_scale, result.lse};
}
