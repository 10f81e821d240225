// The score modifiers, in the order in which they apply: scale, softcap, then bias and ALiBi.
#pragma once

#include "rules/portable.h"
#include "rules/visibility.h"

namespace anyattn::rules {

// Softcap is softcap * tanh(score / softcap). Each back end brings its own tanh, and passes its value here.
ANYATTN_RULE float softcap_argument_factor(float scale, float softcap) { return scale / softcap; }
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

}  // namespace anyattn::rules
