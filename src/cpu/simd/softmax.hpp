// The online softmax and its derivative, on strips of scores.
#pragma once

#include <algorithm>
#include <array>

#include "cpu/simd/math.hpp"
#include "cpu/simd/vector.hpp"
#include "rules/score.h"

HWY_BEFORE_NAMESPACE();
namespace anyattn::cpu::HWY_NAMESPACE {

inline void scale(float* values, int count, float factor) {
  HWY_UNROLL(4)
  for (int index = 0; index < count; index += kLanes)
    write(hn::Mul(read(values + index), splat(factor)), values + index);
}

inline void add_scaled(const float* HWY_RESTRICT from, float factor, float* HWY_RESTRICT to, int count) {
  for (int index = 0; index < count; ++index) to[index] += factor * from[index];
}

inline void dot_rows(const Matrix& first, const Matrix& second, float* products) {
  const int whole = first.columns / kLanes * kLanes;
  const int rest = first.columns - whole;
  for (int row = 0; row < first.rows; ++row) {
    const float* const a = reinterpret_cast<const float*>(first.data) + row * first.row_stride;
    const float* const b = reinterpret_cast<const float*>(second.data) + row * second.row_stride;
    Vector sum =
        rest == 0 ? zeros() : hn::Mul(hn::LoadN(kFloats, a + whole, rest), hn::LoadN(kFloats, b + whole, rest));
    for (int column = 0; column < whole; column += kLanes) sum = hn::MulAdd(read(a + column), read(b + column), sum);
    products[row] = hn::ReduceSum(kFloats, sum);
  }
}

// A row that has seen nothing yet holds anything, and becomes zero.
HWY_INLINE void decay_out(float* out, int count, float previous_maximum, float decay) {
  const auto unused = hn::Eq(splat(previous_maximum), splat(kHidden));
  HWY_UNROLL(4)
  for (int index = 0; index < count; index += kLanes) {
    write(hn::IfThenZeroElse(unused, hn::Mul(read(out + index), splat(decay))), out + index);
  }
}

// What to subtract from scores with this maximum, so that a row that sees nothing has weights of 0 rather than NaN.
HWY_INLINE Vector finite_reference(Vector maximum) {
  return hn::IfThenZeroElse(hn::Eq(maximum, splat(kHidden)), maximum);
}

HWY_INLINE Vector lane_maxima(const float* scores, int count) {
  Vector even = splat(kHidden);
  Vector odd = even;
  int key = 0;
  HWY_UNROLL(2)
  for (; key + kLanes < count; key += 2 * kLanes) {
    even = hn::Max(even, read(scores + key));
    odd = hn::Max(odd, read(scores + key + kLanes));
  }
  if (key < count) even = hn::Max(even, read(scores + key));
  return hn::Max(even, odd);
}

// The maximum is subtracted before any multiplication, so the greatest score gives exactly 1 however large it is.
HWY_INLINE Vector weights_of(const float* scores, float maximum, Vector to_log2) {
  return exp2_of_product(hn::Sub(read(scores), splat(maximum)), to_log2);
}

// Replaces one row's scores by their weights, and returns the sums of the lanes.
struct WeighInPlace {
  HWY_INLINE Vector operator()(const ScoreTile& scores, int row, float maximum, Vector to_log2) const {
    float* const values = scores.values.row(row);
    Vector sums = zeros();
    HWY_UNROLL(2)
    for (int key = 0; key < scores.keys; key += kLanes) {
      const Vector weights = weights_of(values + key, maximum, to_log2);
      write(weights, values + key);
      sums = hn::Add(sums, weights);
    }
    return sums;
  }
};

// Up to a vector's worth of rows, whose maxima and sums then take one vector each.
template <class Weigh>
HWY_INLINE void advance_rows(const ScoreTile& strip, const RunningSoftmax& running, int first, const Weigh weigh) {
  const ScoreTile scores{strip.values.from(first, 0), std::min(strip.rows - first, kLanes), strip.keys, strip.unit};
  const RunningSoftmax state = running.from(first);
  const Vector to_log2 = splat(scores.unit * kLog2E);
  Square partial;
  for (int row = 0; row < kLanes; ++row) {
    partial[row] = row < scores.rows ? lane_maxima(scores.values.row(row), scores.keys) : splat(kHidden);
  }
  const Vector previous = read(state.maximum);
  const Vector maximum = hn::Max(maximum_of_each(partial), previous);
  const Vector reference = finite_reference(maximum);
  const Vector decay = exp2_of_product(hn::Sub(previous, reference), to_log2);
  std::array<float, kLanes> references;
  std::array<float, kLanes> decays;
  write(reference, references.data());
  write(decay, decays.data());

  for (int row = 0; row < scores.rows; ++row) {
    partial[row] = weigh(scores, row, references[row], to_log2);
    decay_out(state.out.row(row), state.value_dim, state.maximum[row], decays[row]);
  }
  const Vector sums = sum_each(partial);
  const auto used = hn::FirstN(kFloats, scores.rows);
  write(hn::IfThenElse(used, hn::MulAdd(read(state.sum), decay, sums), read(state.sum)), state.sum);
  write(hn::IfThenElse(used, maximum, previous), state.maximum);
}

inline void advance_softmax(const ScoreTile& scores, const RunningSoftmax& state) {
  for (int first = 0; first < scores.rows; first += kLanes) advance_rows(scores, state, first, WeighInPlace{});
}

inline void finish_softmax(const RunningSoftmax& state, int rows, float unit, float* lse) {
  for (int row = 0; row < rows; ++row) {
    if (state.maximum[row] == kHidden) std::fill_n(state.out.row(row), state.value_dim, 0.0F);
  }
  for (int row = 0; row < rows; row += kLanes) {
    const Vector maximum = hn::Mul(read(state.maximum + row), splat(unit));
    const Vector sink = read(lse + row);
    const Vector top = hn::Max(maximum, sink);
    const Vector decay = exp2_of_product(hn::Sub(maximum, finite_reference(top)), splat(kLog2E));
    const Vector sink_weight = exp2_of_product(hn::Sub(sink, finite_reference(top)), splat(kLog2E));
    // The greatest weight is 1, so this changes only the sum of a row that sees nothing.
    const Vector sum = at_least(hn::MulAdd(read(state.sum + row), decay, sink_weight), splat(1));
    write(hn::Div(decay, sum), state.sum + row);
    write(hn::IfThenElse(hn::IsNaN(sum), sum, hn::Add(top, hn::Log(kFloats, sum))), lse + row);
  }
}

HWY_INLINE void differentiate_row(float* HWY_RESTRICT scores, float* HWY_RESTRICT gradients, int count, float unit,
                                  float lse, float delta) {
  const Vector reference = finite_reference(splat(lse));
  HWY_UNROLL(2)
  for (int key = 0; key < count; key += kLanes) {
    // Rounding can lift a huge score far above its lse.
    const Vector logarithm = at_most(hn::MulSub(read(scores + key), splat(unit), reference), zeros());
    write(exp2_of_product(logarithm, splat(kLog2E)), scores + key);
    float* const lanes = gradients + key;
    const float* const probabilities = scores + key;
    HWY_UNROLL(1)
    for (int lane = 0; lane < kLanes; ++lane)
      lanes[lane] = rules::score_gradient(probabilities[lane], lanes[lane], delta);
  }
}

inline void differentiate_softmax(const ScoreTile& scores, Tile gradients, const float* lse, const float* delta) {
  for (int row = 0; row < scores.rows; ++row) {
    differentiate_row(scores.values.row(row), gradients.row(row), scores.keys, scores.unit, lse[row], delta[row]);
  }
}

}  // namespace anyattn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
