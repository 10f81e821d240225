// The scores of the pairs in one matrix. Its includer defines Sum, which has UNIT columns, and positions().
#pragma once

#include "shader/kernels/scores.slang"

// Only the driver knows how many elements a thread holds. Use this on short-lived matrices alone: NVIDIA's compiler keeps
// two copies of one that is both indexed and carried round a loop.
#define EACH_ELEMENT(e) [unroll] for (int e = 0; e < Sum.GetLength(); ++e)

static const float kLog2E = 1.44269504F;

// Plain kernels leave products unscaled, and scale only their distance from the maximum. That needs a positive scale.
float nats_per_unit() { return general != 0 ? 1 : params.attention.score_factor; }
float weight_of(float distance) { return exp2(distance * (nats_per_unit() * kLog2E)); }

// The part of dropout's scale that weights get before they are rounded, so that they underflow no more than others.
float early_dropout_scale() { return general != 0 ? min(params.attention.dropout_scale, 128.0F) : 1; }

// A row past the length may have summed anything, and ends as one that sees nothing.
RowEnd end_of_row(float maximum, float sum, bool is_used, int head) {
  const RowEnd end = row_end(is_used ? max(maximum, kLowest) : kLowest, is_used ? sum : 0, head);
  return {end.factor / early_dropout_scale(), end.lse};
}

// Steps through keys begin at the first that is in use, so that none loads the keys before it, which may hold anything.
int origin_of_steps(Band band) { return kOwnsKeys ? 0 : first_key_in_use(band); }

// The steps that a group's lines need, counted from that origin.
Range steps_of(Band band, Range lines) {
  const Range others = others_of(band, lines);
  return tiles_touching({others.lo - origin_of_steps(band), others.hi - origin_of_steps(band)}, STEP);
}

struct Modified {
  Sum scores;
  Sum slopes;  // of the softcap
};

struct Pairs {
  Head head;
  int first_line;
  int first_other;

  Pairs of_unit(int number) { return {head, first_line, first_other + number * UNIT}; }

  int line(float position) { return first_line + int(uint(position) / UNIT); }
  int other(float position) { return first_other + int(uint(position) % UNIT); }
  int row(float position) { return kOwnsKeys ? other(position) : line(position); }
  int key(float position) { return kOwnsKeys ? line(position) : other(position); }

  // The products, with -inf for those that the band hides.
  [ForceInline] Sum within_band(Sum products) {
    Sum result = positions();
    EACH_ELEMENT(e) {
      const bool is_seen = sees(head.sequence.band, row(result[e]), key(result[e]));
      result[e] = select(is_seen, products[e], params.minus_infinity);
    }
    return result;
  }

  [ForceInline] Modified modified(Sum products) {
    const Sum at = positions();
    Sum added;
    float4 biases = 0;
    EACH_ELEMENT(e) {
      if (e % 4 == 0) {
        const int4 next = min(e + int4(0, 1, 2, 3), int(Sum.GetLength()) - 1);
        biases = biases_at(float4(at[next.x], at[next.y], at[next.z], at[next.w]));
      }
      added[e] = biases[e % 4];
    }
    Modified result;
    EACH_ELEMENT(e) {
      const Score score = head.score(products[e] * params.attention.score_factor, added[e], row(at[e]), key(at[e]));
      result.scores[e] = score.value;
      result.slopes[e] = score.derivative;
    }
    return result;
  }

  float4 biases_at(float4 at) {
    return head.biases(int4(row(at.x), row(at.y), row(at.z), row(at.w)), int4(key(at.x), key(at.y), key(at.z), key(at.w)));
  }

  // 1 where dropout keeps a pair, and 0 elsewhere.
  [ForceInline] Sum kept() {
    Sum flags = positions();
    EACH_ELEMENT(e) flags[e] = select(head.keeps(row(flags[e]), key(flags[e])), 1.0F, 0.0F);
    return flags;
  }
};
