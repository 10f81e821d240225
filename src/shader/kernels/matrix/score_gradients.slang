// Both backward kernels on subgroup matrices recompute P from the lse, and then find dS, one fragment at a time.
#pragma once

#define STAGES 2
#include "shader/kernels/bad_sequence.slang"
#include "shader/kernels/matrix/stages.slang"

INPUT(BIND_D_OUT, Unit, d_out);

// This many fragments of S are in flight together.
#ifndef AT_ONCE
#define AT_ONCE kFragments
#endif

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

// The plain 16-bit kernels take the lse in base 2. With a bias that could overflow, and for f32 it is too coarse.
bool has_lse_in_bits() { return general == 0 && kPlanes == 1; }
float lse_factor() { return has_lse_in_bits() ? kLog2E : 1; }

struct Gradients {
  FragmentC p;   // This is the P that dropout keeps, times early_dropout_scale().
  FragmentC ds;  // This is the gradient of the scores before the softcap.
};

// This is `count` fragments of S = Q Kᵀ or its transpose, from fragment `first` on.
struct Products<let count : int> {
  FragmentC s[count];      // The plain kernels have masked these.
  FragmentC added[count];  // The others have what FragmentInfo::added gives.

  __init(InputRows q_or_k, Stage stage, int first, FragmentInfo at) {
    added = at.advanced(first).fetch_biases<count>();
    s = q_or_k.times_transposed<count>(stage.k(first));
    if (general != 0) {
      added = at.advanced(first).added<count>(added);
    } else {
      at.advanced(first).mask<count>(s);
    }
  }
};

// Returns P = exp(S − lse) and dS = P ∘ (dP − δ).
Gradients gradients_of(FragmentInfo at, FragmentC s, FragmentC added, FragmentC dp, FragmentC lse, FragmentC delta,
                       FragmentC factor) {
  if (general == 0) {
    FragmentC p = minus(times(s, FragmentC(deferred_scale() * lse_factor())), lse);
    EACH_ELEMENT(e) p[e] = exp2(p[e] * (has_lse_in_bits() ? 1 : kLog2E));
    return {p, times(p, minus(dp, delta))};
  }
  const ModifiedScores modified = at.modified(s, added);
  FragmentC kept = FragmentC(1.0F);
  if (drops != 0) kept = at.dropout_mask();
  // The loop turns S − lse into P, and δ into dS, in place.
  FragmentC p = minus(modified.s, lse);
  FragmentC ds = delta;
  EACH_ELEMENT(e) {
    const float undropped = renormalises != 0 ? scaled_exp(at_most_zero(p[e])) * factor[e] : scaled_exp(p[e]);
    p[e] = undropped * kept[e] * early_dropout_scale();
    const float dropped_dp = drops != 0 ? dp[e] * kept[e] * params.attention.dropout_scale : dp[e];
    ds[e] = modified.softcap_derivative[e] * score_gradient(undropped, dropped_dp, ds[e]);
  }
  return {p, ds};
}
