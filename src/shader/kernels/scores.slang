// From a product of q and k to a score, and from a row's sum of weights to its lse.
#pragma once

#include "rules/dropout.h"
#include "rules/score.h"
#include "shader/kernels/sequence.slang"

// dk and dv have one binding too many, so dv takes the mask's. With a mask each gets a dispatch of its own.
#ifdef WRITES_DV
OUTPUT(BIND_DV, uint, mask);
static const bool kOwnsKeys = true;
#else
INPUT(BIND_MASK, uint, mask);
static const bool kOwnsKeys = false;
#endif
INPUT(BIND_BIAS, uint, bias);

bool has_mask() { return params.views[BIND_MASK].format == kByte; }
bool has_dropout() { return general != 0 && params.attention.dropout_threshold != 0; }

// Pairs past the ends get those at the ends.
uint4 pair_offsets(View view, int entry, int4 heads, int4 rows, int4 keys) {
  return offset_of(view, entry, 0, 0) + uint4(heads) * view.stride.head +
         uint4(min(rows, params.attention.q_len - 1)) * view.stride.row +
         uint4(min(keys, params.attention.kv_len - 1)) * view.stride.column;
}

// The biases of four pairs, with -inf where the mask hides one. Four, so that their loads are in flight together.
float4 biases_of(int entry, int4 heads, int4 rows, int4 keys) {
  float4 biases = 0;
  uint4 words;
  if (is_present(params.views[BIND_BIAS])) {
    const uint format = params.views[BIND_BIAS].format;
    const uint4 offsets = pair_offsets(params.views[BIND_BIAS], entry, heads, rows, keys);
    [ForceUnroll] for (int i = 0; i < 4; ++i) words[i] = bias[offsets[i] >> (format == kF32 ? 0 : 1)];
    if (format != kF32) words >>= offsets % 2 * 16;
    [ForceUnroll] for (int i = 0; i < 4; ++i) biases[i] = value_of(words[i], format);
  }
  if (has_mask()) {
    const uint4 offsets = pair_offsets(params.views[BIND_MASK], entry, heads, rows, keys);
    [ForceUnroll] for (int i = 0; i < 4; ++i) words[i] = mask[offsets[i] / 4];
    biases = select(((words >> (offsets % 4 * 8)) & 0xffU) == 0, float4(params.minus_infinity), biases);
  }
  return biases;
}

// One query head of one sequence.
struct Head {
  Sequence sequence;
  int number;
  int kv_number;
  float alibi_slope;
  DropoutStream stream;

  __init(Sequence owner, int head) {
    const Attention call = params.attention;
    sequence = owner;
    number = head;
    kv_number = head / call.group_size;
    alibi_slope = asfloat(table_int(call.table.slopes, owner.entry * call.table.slopes_per_entry + head, 0));
    stream = dropout_stream(table_int(call.table.seed, 0, call.seed_low), table_int(call.table.seed, 1, call.seed_high),
                            owner.entry, head);
  }

  float4 biases(int4 rows, int4 keys) { return biases_of(sequence.entry, number, rows, keys); }

  // `scaled` is the product times score_factor, and `added` is what biases_of gives for the pair.
  Score score(float scaled, float added, int row, int key) {
    const ScoreModifiers modifiers = {params.attention.softcap, alibi_slope, sequence.band.offset};
    const Score result = modified_score(modifiers, scaled, added, row, key);
    const bool is_hidden = or(added == params.minus_infinity, !sees(sequence.band, row, key));
    return {select(is_hidden, params.minus_infinity, result.value), select(is_hidden, 0, result.derivative)};
  }

  bool keeps(int row, int key) {
    return dropout_keeps(dropout_row_hash(stream, row), dropout_key_hash(stream, key), params.attention.dropout_threshold);
  }
};

// The others that at least one of a group's lines sees: its lines are rows, or with kOwnsKeys keys.
Range others_of(Band band, Range lines) { return kOwnsKeys ? rows_of_any_key(band, lines) : keys_of_any_row(band, lines); }

// Whether the band shows all these keys to all these rows.
bool shows_all(Band band, Range rows, Range keys) {
  const Range whole = rows_of_every_key(band, keys);
  return whole.lo <= rows.lo && rows.hi <= whole.hi;
}

struct RowEnd {
  float factor;  // for the weighted sum of v
  float lse;
};

// `sum` is that of exp(score - maximum) over the keys. The maximum is at least kLowest.
RowEnd row_end(float maximum, float sum, int head) {
  float sink = params.minus_infinity;
  if (params.attention.table.sinks != kAbsent) sink = table_float(params.attention.table.sinks, head);
  const float raised = max(maximum, sink);
  const float share = exp(maximum - raised);
  const float total = fma(sum, share, exp(sink - raised));
  if (total == 0) return {0, params.minus_infinity};
  return {share * params.attention.dropout_scale / total, raised + log(total)};
}
