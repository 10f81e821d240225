// Both backward kernels on subgroup matrices recompute P from the lse, and then find dS, one fragment at a time.
#pragma once

#include "shader/kernels/bad_sequence.slang"
#include "shader/kernels/matrix/stages.slang"

INPUT(BIND_D_OUT, Unit, d_out);

static const int kLse = 0;
static const int kDelta = 1;

// `which` is kLse or kDelta.
float row_statistic(Sequence sequence, int head, int query, int which) {
  if (query >= sequence.band.rows) return 0;
  return asfloat(table[row_statistics_offset(sequence, head, query) + which]);
}

// Only the kernels that renormalise have these factors.
float row_factor(Sequence sequence, int head, int query) {
  if (query >= sequence.band.rows) return 0;
  return asfloat(table[row_factor_offset(sequence, head, query)]);
}

// The plain kernels take the lse in base 2. With a bias, that could overflow.
float lse_factor() { return general != 0 ? 1 : kLog2E; }

struct Gradients {
  FragmentC p;   // This is the P that dropout keeps, times early_dropout_scale().
  FragmentC ds;  // This is the gradient of the scores before the softcap.
};

// Returns P = exp(S − lse) and dS = P ∘ (dP − δ). In the plain kernels, S must already be masked.
[ForceInline] Gradients gradients_of(FragmentInfo at, FragmentC s, FragmentC dp, FragmentC lse, FragmentC delta,
                                     FragmentC factor) {
  if (general == 0) {
    FragmentC p = minus(times(s, FragmentC(deferred_scale() * kLog2E)), lse);
    EACH_ELEMENT(e) p[e] = exp2(p[e]);
    return {p, times(p, minus(dp, delta))};
  }
  const ModifiedScores modified = at.modified(s);
  const FragmentC kept = has_dropout() ? at.dropout_mask() : FragmentC(1.0F);
  // The loop turns S − lse into P, and δ into dS, in place.
  FragmentC p = minus(modified.s, lse);
  FragmentC ds = delta;
  EACH_ELEMENT(e) {
    const float undropped = renormalises != 0 ? scaled_exp(at_most_zero(p[e])) * factor[e] : scaled_exp(p[e]);
    p[e] = undropped * kept[e] * early_dropout_scale();
    const float dropped_dp = dp[e] * kept[e] * params.attention.dropout_scale;
    ds[e] = modified.softcap_derivative[e] * score_gradient(undropped, dropped_dp, ds[e]);
  }
  return {p, ds};
}

// Returns `count` fragments of S = Q Kᵀ or its transpose, from fragment `first` on. The plain kernels mask them here.
[ForceInline] FragmentC[count] masked_qk<let count : int>(InputRows q_or_k, Stage stage, int first, FragmentInfo at) {
  FragmentC s[count];
  [ForceUnroll] for (int f = 0; f < count; ++f) s[f] = q_or_k.times_transposed(stage.k(first + f));
  if (general == 0 && at.needs_mask) at.advanced(first).mask<count>(s);
  return s;
}
