// The score modifiers, in the order in which they apply: scale, softcap, then bias and ALiBi.
#pragma once

#include "rules/portable.h"
#include "rules/visibility.h"

namespace anyattn::rules {

// Softcap is softcap * tanh(score / softcap). Each back end brings its own tanh, and passes its value here.
ANYATTN_RULE float softcapped(float tanh_value, float softcap) { return softcap * tanh_value; }
ANYATTN_RULE float softcap_derivative(float tanh_value) { return 1.0F - tanh_value * tanh_value; }

// The offset may be any 32-bit value. As much of it as fits is added in integers, since floats would lose a short
// distance between positions past 2^24.
ANYATTN_RULE float alibi_bias(float slope, int offset, int row, int key) {
  const int fitting = clamped(offset, -kPositionLimit, kPositionLimit);
  const float distance = float(fitting + (row - key)) + float(offset - fitting);
  return -slope * (distance < 0.0F ? -distance : distance);
}

// The gradient of a modified score, which is also that of its bias. `d_weight` is d_out . v times the dropout factor,
// and `delta` is d_out . out - d_lse.
ANYATTN_RULE float score_gradient(float probability, float d_weight, float delta) {
  return probability * (d_weight - delta);
}

// Backward rebuilds a row's probabilities as exp(score - lse). Beside a huge bias the f32 lse is too coarse to hold the
// logarithm of the row's sum, so backward sums them again for such a row, with its sink, and renormalises them.
static const float kCoarseLse = 1024;

ANYATTN_RULE bool is_coarse_lse(float lse) {
  const float size = lse < 0.0F ? -lse : lse;
  return size >= kCoarseLse && size <= 3.4028234e38F;
}

// Whether such a row is divided by its sum. A sum that falls short of 1 by more than rounding the lse can explain is
// that of one shard of the keys, whose probabilities are right as they are.
ANYATTN_RULE bool is_sum_of_whole_row(float log_sum, float lse) {
  return log_sum >= -6.4e-8F * (lse < 0.0F ? -lse : lse) && log_sum > -80.0F;
}

}  // namespace anyattn::rules
