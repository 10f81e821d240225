// This file turns a product of q and k into a score, and a row's softmax state into its lse.
#pragma once

#include "rules/dropout.h"
#include "rules/score.h"
#include "shader/kernels/sequence.slang"

// The kernels for dk and dv work on the transpose of S, so the rows of their tiles are keys and the columns are
// queries. They write dv through the binding that is otherwise the mask.
#ifdef TRANSPOSED
OUTPUT(BIND_DV, uint, mask_or_dv);
static const bool kTransposed = true;
#else
INPUT(BIND_MASK, uint, mask_or_dv);
static const bool kTransposed = false;
#endif
INPUT(BIND_BIAS, uint, bias);

bool has_mask() { return params.views[BIND_MASK].format == kByte; }
bool has_dropout() { return general != 0 && params.attention.dropout_threshold != 0; }

// Returns the offsets of four (query, key) pairs in a mask or a bias. Pairs past the ends get those at the ends.
uint4 pair_offsets(View view, int batch_index, int4 heads, int4 rows, int4 keys) {
  return offset_of(view, batch_index, 0, 0) + uint4(heads) * view.stride.head +
         uint4(min(rows, params.attention.q_len - 1)) * view.stride.row +
         uint4(min(keys, params.attention.kv_len - 1)) * view.stride.column;
}

// Returns the biases of four pairs, with -inf where the mask hides one. It takes four so that their loads are in flight
// together.
float4 biases_of(int batch_index, int4 heads, int4 rows, int4 keys) {
  float4 biases = 0;
  uint4 words;
  if (is_present(params.views[BIND_BIAS])) {
    const uint format = params.views[BIND_BIAS].format;
    const uint4 offsets = pair_offsets(params.views[BIND_BIAS], batch_index, heads, rows, keys);
    [ForceUnroll] for (int i = 0; i < 4; ++i) words[i] = bias[offsets[i] >> (format == kF32 ? 0 : 1)];
    if (format != kF32) words >>= offsets % 2 * 16;
    [ForceUnroll] for (int i = 0; i < 4; ++i) biases[i] = value_of(words[i], format);
  }
  if (has_mask()) {
    const uint4 offsets = pair_offsets(params.views[BIND_MASK], batch_index, heads, rows, keys);
    [ForceUnroll] for (int i = 0; i < 4; ++i) words[i] = mask_or_dv[offsets[i] / 4];
    biases = select(((words >> (offsets % 4 * 8)) & 0xffU) == 0, float4(params.minus_infinity), biases);
  }
  return biases;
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
    kv_number = head / call.group_size;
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

  // `scaled` is the product times score_factor, and `added` is what biases_of gives for the pair.
  Score score(float scaled, float added, int row, int key) {
    const ScoreModifiers modifiers = {params.attention.softcap, alibi_slope, sequence.band.offset};
    const Score result = modified_score(modifiers, scaled, added, row, key);
    const bool is_hidden = or(added == params.minus_infinity, !sees(sequence.band, row, key));
    return {select(is_hidden, params.minus_infinity, result.value), select(is_hidden, 0, result.derivative)};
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
