// These are the online softmax and its derivative, on tiles of S.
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

inline void add_tile(Tile from, const Matrix& given) {
  const Matrix to = given;
  const int whole = to.columns / kLanes * kLanes;
  const int rest = to.columns - whole;
  for (int row = 0; row < to.rows; ++row) {
    const float* const source = from.row(row);
    float* const target = reinterpret_cast<float*>(to.data) + row * to.row_stride;
    HWY_UNROLL(2)
    for (int column = 0; column < whole; column += kLanes)
      write(hn::Add(read(target + column), read(source + column)), target + column);
  }
  // A load that overlaps the unused lanes of a partial store waits for it, so those stores come last.
  for (int row = 0; rest > 0 && row < to.rows; ++row) {
    float* const target = reinterpret_cast<float*>(to.data) + row * to.row_stride + whole;
    hn::StoreN(hn::Add(hn::LoadN(kFloats, target, rest), read(from.row(row) + whole)), kFloats, target, rest);
  }
}

// A vector's worth of rows share the work of summing their lanes.
inline void dot_rows(const Matrix& first, const Matrix& second, float* products) {
  const int whole = first.columns / kLanes * kLanes;
  const int rest = first.columns - whole;
  const auto lane_sums = [&](int row) HWY_ATTR {
    const float* const a = reinterpret_cast<const float*>(first.data) + row * first.row_stride;
    const float* const b = reinterpret_cast<const float*>(second.data) + row * second.row_stride;
    Vector sum =
        rest == 0 ? zeros() : hn::Mul(hn::LoadN(kFloats, a + whole, rest), hn::LoadN(kFloats, b + whole, rest));
    for (int column = 0; column < whole; column += kLanes) sum = hn::MulAdd(read(a + column), read(b + column), sum);
    return sum;
  };
  for (int done = 0; done < first.rows; done += kLanes) {
    Square partial;
    for (int row = 0; row < kLanes; ++row) partial[row] = done + row < first.rows ? lane_sums(done + row) : zeros();
    hn::StoreN(sum_each(partial), kFloats, products + done, first.rows - done);
  }
}

// A row of O that has seen no key yet holds anything, and becomes zero.
HWY_INLINE void rescale_o(float* o, int count, float old_max, float rescale) {
  const auto unused = hn::Eq(splat(old_max), splat(kHidden));
  HWY_UNROLL(4)
  for (int index = 0; index < count; index += kLanes) {
    write(hn::IfThenZeroElse(unused, hn::Mul(read(o + index), splat(rescale))), o + index);
  }
}

// Gives what to subtract from scores with this max, so that a row that sees no key has a P of 0 rather than NaN.
HWY_INLINE Vector zero_if_hidden(Vector max) { return hn::IfThenZeroElse(hn::Eq(max, splat(kHidden)), max); }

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

// The max is subtracted before any multiplication, so the greatest score gives exactly 1 however large it is.
HWY_INLINE Vector probabilities(const float* scores, float max, Vector to_log2) {
  return exp2_of_product(hn::Sub(read(scores), splat(max)), to_log2);
}

// Replaces one row of S by P, and returns the sums of the lanes.
struct PInPlace {
  HWY_INLINE Vector operator()(const ScoreTile& s, int row, float max, Vector to_log2) const {
    float* const values = s.values.row(row);
    Vector sums = zeros();
    HWY_UNROLL(2)
    for (int key = 0; key < s.keys; key += kLanes) {
      const Vector p = probabilities(values + key, max, to_log2);
      write(p, values + key);
      sums = hn::Add(sums, p);
    }
    return sums;
  }
};

// Takes up to a vector's worth of rows, whose maxima and sums then fill one vector each.
template <class MakeP>
HWY_INLINE void online_softmax_rows(const ScoreTile& tile, const OnlineSoftmax& all_rows, int first,
                                    const MakeP make_p) {
  const ScoreTile s{tile.values.from(first, 0), std::min(tile.rows - first, kLanes), tile.keys, tile.softmax_scale};
  const OnlineSoftmax softmax = all_rows.from(first);
  const Vector to_log2 = splat(s.softmax_scale * kLog2E);
  Square partial;
  for (int row = 0; row < kLanes; ++row) {
    partial[row] = row < s.rows ? lane_maxima(s.values.row(row), s.keys) : splat(kHidden);
  }
  const Vector old_max = read(softmax.max);
  const Vector max = hn::Max(max_of_each(partial), old_max);
  const Vector finite_max = zero_if_hidden(max);
  const Vector rescale = exp2_of_product(hn::Sub(old_max, finite_max), to_log2);
  std::array<float, kLanes> finite_maxima;
  std::array<float, kLanes> rescales;
  write(finite_max, finite_maxima.data());
  write(rescale, rescales.data());

  for (int row = 0; row < s.rows; ++row) {
    partial[row] = make_p(s, row, finite_maxima[row], to_log2);
    rescale_o(softmax.o.row(row), softmax.value_dim, softmax.max[row], rescales[row]);
  }
  const Vector sums = sum_each(partial);
  const auto used = hn::FirstN(kFloats, s.rows);
  write(hn::IfThenElse(used, hn::MulAdd(read(softmax.sum), rescale, sums), read(softmax.sum)), softmax.sum);
  write(hn::IfThenElse(used, max, old_max), softmax.max);
}

inline void online_softmax(const ScoreTile& s, const OnlineSoftmax& softmax) {
  for (int first = 0; first < s.rows; first += kLanes) online_softmax_rows(s, softmax, first, PInPlace{});
}

inline void finish_softmax(const OnlineSoftmax& softmax, int rows, float softmax_scale, float* lse) {
  for (int row = 0; row < rows; ++row) {
    if (softmax.max[row] == kHidden) std::fill_n(softmax.o.row(row), softmax.value_dim, 0.0F);
  }
  for (int row = 0; row < rows; row += kLanes) {
    const Vector max = hn::Mul(read(softmax.max + row), splat(softmax_scale));
    const Vector sink = read(lse + row);
    const Vector new_max = hn::Max(max, sink);
    const Vector rescale = exp2_of_product(hn::Sub(max, zero_if_hidden(new_max)), splat(kLog2E));
    const Vector sink_p = exp2_of_product(hn::Sub(sink, zero_if_hidden(new_max)), splat(kLog2E));
    // The greatest term is 1, so this changes only the sum of a row that sees no key.
    const Vector sum = at_least(hn::MulAdd(read(softmax.sum + row), rescale, sink_p), splat(1));
    write(hn::Div(rescale, sum), softmax.sum + row);
    write(hn::IfThenElse(hn::IsNaN(sum), sum, hn::Add(new_max, hn::Log(kFloats, sum))), lse + row);
  }
}

HWY_INLINE void softmax_backward_row(float* HWY_RESTRICT scores, float* HWY_RESTRICT dp, int count, float softmax_scale,
                                     float lse, float delta) {
  const Vector finite_lse = zero_if_hidden(splat(lse));
  HWY_UNROLL(2)
  for (int key = 0; key < count; key += kLanes) {
    // Rounding can lift a huge score far above its lse.
    const Vector logarithm = at_most(hn::MulSub(read(scores + key), splat(softmax_scale), finite_lse), zeros());
    write(exp2_of_product(logarithm, splat(kLog2E)), scores + key);
    float* const lanes = dp + key;
    const float* const p = scores + key;
    HWY_UNROLL(1)
    for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = rules::score_gradient(p[lane], lanes[lane], delta);
  }
}

inline void softmax_backward(const ScoreTile& s, Tile dp, const float* lse, const float* delta) {
  for (int row = 0; row < s.rows; ++row) {
    softmax_backward_row(s.values.row(row), dp.row(row), s.keys, s.softmax_scale, lse[row], delta[row]);
  }
}

}  // namespace anyattn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
