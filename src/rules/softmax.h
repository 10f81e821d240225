// These rules keep one row's online softmax. Split-KV, anyattn_merge and the sink all combine its states alike.
#pragma once

#include "rules/math.h"
#include "rules/portable.h"

namespace anyattn::rules {

static const float kLowest = -3.4028234e38F;

// The sum of exp(score) over a row's keys is sum * exp(max), and the row's accumulated P V is scaled likewise. The two
// stay apart, since beside a huge bias an lse would lose the sum. `max` need only be near the largest score. A row that
// has seen no key has a sum of 0 and a max of -inf or kLowest. A finished result is the state {lse, 1}.
struct SoftmaxState {
  float max;
  float sum;
};

// Gives exp(old_max - new_max), which brings a sum or an accumulator up to a new max. It is 0 if both are -inf.
ANYATTN_RULE float rescale_factor(float old_max, float new_max) { return exp(old_max - max(new_max, kLowest)); }

// The merged row's accumulator is a_factor times a's plus b_factor times b's.
struct SoftmaxMerge {
  SoftmaxState state;
  float a_factor;
  float b_factor;
};

ANYATTN_RULE SoftmaxMerge merge_softmax(SoftmaxState a, SoftmaxState b) {
  const float new_max = max(a.max, b.max);
  const float a_factor = rescale_factor(a.max, new_max);
  const float b_factor = rescale_factor(b.max, new_max);
  return {{new_max, a.sum * a_factor + b.sum * b_factor}, a_factor, b_factor};
}

// The row's out is `factor` times its accumulator.
struct SoftmaxResult {
  float factor;
  float lse;
};

// The sink is one more score, whose value row is zero; it is -inf if there is none. An empty row gets a factor of 0 and
// an lse of -inf, which is taken from the sink because WGSL has no such constant.
ANYATTN_RULE SoftmaxResult finish_softmax(SoftmaxState keys, float sink) {
  const SoftmaxState sink_state = {sink, 1};
  const SoftmaxMerge merged = merge_softmax(keys, sink_state);
  const bool is_empty = merged.state.sum == 0;
  return {select(is_empty, 0.0F, merged.a_factor / merged.state.sum),
          select(is_empty, sink, merged.state.max + log(merged.state.sum))};
}

}  // namespace anyattn::rules
