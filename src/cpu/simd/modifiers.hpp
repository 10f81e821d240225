// These apply the rules along rows of scores. The compiler vectorises the scalar loops.
#pragma once

#include <algorithm>
#include <array>

#include "cpu/simd/convert.hpp"
#include "cpu/simd/math.hpp"
#include "cpu/simd/vector.hpp"
#include "rules/dropout.h"
#include "rules/score.h"

HWY_BEFORE_NAMESPACE();
namespace anyattn::cpu::HWY_NAMESPACE {

inline void softcap(float* HWY_RESTRICT scores, int count, float factor, float cap, float* HWY_RESTRICT tanh_values) {
  for (int key = 0; key < count; key += kLanes)
    write(tanh(hn::Mul(read(scores + key), splat(factor))), tanh_values + key);
  for (int key = 0; key < count; ++key) scores[key] = rules::softcapped(tanh_values[key], cap);
}

inline void softcap_backward(float* HWY_RESTRICT ds, int count, const float* HWY_RESTRICT tanh_values) {
  for (int key = 0; key < count; ++key) ds[key] *= rules::softcap_derivative(tanh_values[key]);
}

template <class Element>
void add_bias_elements(Tile scores, float factor, const Matrix bias) {
  const int whole = bias.column_stride == 1 ? bias.columns / kLanes * kLanes : 0;
  for (int row = 0; row < bias.rows; ++row) {
    const Element* const source = reinterpret_cast<const Element*>(bias.data) + row * bias.row_stride;
    const auto add = [&](Vector values, float* to) HWY_ATTR {
      const Vector sum = hn::Add(hn::Mul(read(to), splat(factor)), values);
      write(hn::IfThenElse(hn::Eq(values, splat(kHidden)), values, sum), to);
    };
    HWY_UNROLL(2)
    for (int key = 0; key < whole; key += kLanes) add(read_as_floats(source + key), scores.row(row) + key);
    for (int key = whole; key < bias.columns; key += kLanes)
      add(gather(source + key * bias.column_stride, bias.column_stride, bias.columns - key), scores.row(row) + key);
  }
}

inline void add_bias(Tile scores, float factor, const Matrix& bias) {
  with_element(bias.dtype, [&]<class Element>(Element) { add_bias_elements<Element>(scores, factor, bias); });
}

inline void add_constant(Tile scores, int rows, int count, float factor, float value) {
  for (int row = 0; row < rows; ++row) {
    float* const values = scores.row(row);
    HWY_UNROLL(4)
    for (int key = 0; key < count; key += kLanes)
      write(hn::Add(hn::Mul(read(values + key), splat(factor)), splat(value)), values + key);
  }
}

inline void add_alibi(float* scores, Range keys, float slope, int offset, int row) {
  for (int key = keys.lo; key < keys.hi; ++key) scores[key - keys.lo] += rules::alibi_bias(slope, offset, row, key);
}

// The rows share the hashes of the keys, which are half of the work.
inline void apply_dropout(Tile values, Range rows, Range keys, const HeadDropout& given) {
  constexpr int kAtOnce = 256;
  const HeadDropout dropout = given;
  std::array<unsigned, kAtOnce> key_hashes;
  for (int done = 0; done < keys.hi - keys.lo; done += kAtOnce) {
    const int count = std::min(keys.hi - keys.lo - done, kAtOnce);
    for (int key = 0; key < count; ++key)
      key_hashes[key] = rules::dropout_key_hash(dropout.stream, keys.lo + done + key);
    for (int row = rows.lo; row < rows.hi; ++row) {
      const unsigned row_hash = rules::dropout_row_hash(dropout.stream, row);
      float* const part = values.row(row - rows.lo) + done;
      for (int key = 0; key < count; ++key)
        part[key] *= rules::dropout_keeps(row_hash, key_hashes[key], dropout.threshold) ? dropout.factor : 0.0F;
    }
  }
}

}  // namespace anyattn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
