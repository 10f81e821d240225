// The score modifiers apply in this order: scale, softcap, then the biases and ALiBi. modified_score is the whole
// chain. A back end that works on whole tiles or vectors applies the same steps one at a time, and is tested against
// it.
#pragma once

#include "rules/math.h"
#include "rules/portable.h"
#include "rules/visibility.h"

namespace anyattn::rules {

// A device's own tanh may be far less accurate than f32, near 0 above all.
ANYATTN_RULE float accurate_tanh(float x) {
  const float square = x * x;
  const float series = x + x * square * (-1.0F / 3 + square * (2.0F / 15 - square * (17.0F / 315)));
  const float magnitude = 1 - 2 / (exp(2 * abs(x)) + 1);
  return select(square < 0.04F, series, select(x < 0, -magnitude, magnitude));
}

// Softcap is softcap * tanh(score / softcap). These take tanh's value, so that a back end may bring a faster one.
ANYATTN_RULE float softcapped(float tanh_value, float softcap) { return softcap * tanh_value; }
ANYATTN_RULE float softcap_derivative(float tanh_value) { return 1.0F - tanh_value * tanh_value; }

// The offset may be any 32-bit value. As much of it as fits is added in integers, since floats would lose a short
// distance between positions past 2^24.
ANYATTN_RULE float signed_distance(int offset, int row, int key) {
  const int fitting = clamped(offset, -kPositionLimit, kPositionLimit);
  return float(fitting + (row - key)) + float(offset - fitting);
}

ANYATTN_RULE float alibi_bias(float slope, int offset, int row, int key) {
  const float distance = signed_distance(offset, row, key);
  return -slope * (distance < 0.0F ? -distance : distance);
}

// Gives key - (row + offset), clamped to `radius` either way. Any offset is safe, and so is a radius below 2^30.
ANYATTN_RULE int relative_distance(int radius, int offset, int row, int key) {
  const int fitting = clamped(offset, -kPositionLimit, kPositionLimit);
  return clamped(clamped((key - row) - fitting, -radius, radius) - (offset - fitting), -radius, radius);
}

// Gives the column of relative_bias that a score takes.
ANYATTN_RULE int relative_column(int radius, int offset, int row, int key) {
  return relative_distance(radius, offset, row, key) + radius;
}

// The members hold for one head of one sequence, and are 0 for a modifier that the call lacks.
struct ScoreModifiers {
  float softcap;
  float alibi_slope;
  int q_offset;
};

// dq and dk take the score's gradient times `derivative` and the scale. The biases take it as it is.
struct Score {
  float value;
  float derivative;
};

// `scaled` is q . k times the scale, and under a softcap also divided by that. `bias` includes the relative one.
ANYATTN_RULE Score modified_score(ScoreModifiers modifiers, float scaled, float bias, int row, int key) {
  Score score = {scaled, 1};
  if (modifiers.softcap != 0) {
    const float tanh_value = accurate_tanh(scaled);
    score.value = softcapped(tanh_value, modifiers.softcap);
    score.derivative = softcap_derivative(tanh_value);
  }
  score.value += bias + alibi_bias(modifiers.alibi_slope, modifiers.q_offset, row, key);
  return score;
}

// Gives dS = P (dP - delta), where dP is d_out . v times the dropout factor, and delta is d_out . out - d_lse.
ANYATTN_RULE float score_gradient(float p, float dp, float delta) { return p * (dp - delta); }

// Backward rebuilds a row's probabilities as exp(score - lse). Beside a huge bias the f32 lse is too coarse to hold the
// logarithm of the row's sum, so backward sums them again for such a row, with its sink, and renormalises them.
static const float kCoarseLse = 1024;

ANYATTN_RULE bool is_coarse_lse(float lse) {
  const float size = lse < 0.0F ? -lse : lse;
  return size >= kCoarseLse && size <= 3.4028234e38F;
}

// Such a row is divided by its sum only if this holds. A sum that falls short of 1 by more than rounding the lse can
// explain is that of one shard of the keys, whose probabilities are right as they are.
ANYATTN_RULE bool is_sum_of_whole_row(float log_sum, float lse) {
  return log_sum >= -6.4e-8F * (lse < 0.0F ? -lse : lse) && log_sum > -80.0F;
}

}  // namespace anyattn::rules
