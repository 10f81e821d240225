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

inline void add_alibi(float* scores, Range keys, float slope, int offset, int row) {
  for (int key = keys.lo; key < keys.hi; ++key) scores[key - keys.lo] += rules::alibi_bias(slope, offset, row, key);
}

inline void apply_mask(float* HWY_RESTRICT scores, int count, const uint8_t* HWY_RESTRICT mask, int64_t stride) {
  int key = 0;
  if (stride == 1) {
    const hn::RebindToSigned<Floats> integers;
    for (; key + kLanes <= count; key += kLanes) {
      const auto flags = hn::PromoteTo(integers, hn::LoadU(hn::Rebind<uint8_t, Floats>(), mask + key));
      const auto hidden = hn::RebindMask(kFloats, hn::Eq(flags, hn::Zero(integers)));
      write(hn::IfThenElse(hidden, splat(kHidden), read(scores + key)), scores + key);
    }
  }
  for (; key < count; ++key) scores[key] = mask[key * stride] == 0 ? kHidden : scores[key];
}

inline void hide_outside(Tile scores, int rows, int count, Range visible) {
  const auto keep = [&](int key, auto kept) HWY_ATTR {
    for (int row = 0; row < rows; ++row)
      write(hn::IfThenElse(kept, read(scores.row(row) + key), splat(kHidden)), scores.row(row) + key);
  };
  for (int key = 0; key < std::min(visible.lo, count); key += kLanes)
    keep(key, hn::Not(hn::FirstN(kFloats, std::min(visible.lo - key, kLanes))));
  for (int key = std::max(visible.hi, 0) / kLanes * kLanes; key < count; key += kLanes)
    keep(key, hn::FirstN(kFloats, std::max(visible.hi - key, 0)));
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

// `hiding` is the one bit pattern that hides a key.
template <class Bits>
Range span_without(const Matrix& row, Bits hiding) {
  const Bits* const values = reinterpret_cast<const Bits*>(row.data);
  const hn::ScalableTag<Bits> tag;
  constexpr int kStep = hn::MaxLanes(tag);
  const auto hidden = hn::Set(tag, hiding);
  Range span{0, row.columns};
  if (row.column_stride == 1) {
    while (span.hi - span.lo >= kStep && hn::AllTrue(tag, hn::Eq(hn::LoadU(tag, values + span.lo), hidden))) {
      span.lo += kStep;
    }
    while (span.hi - span.lo >= kStep && hn::AllTrue(tag, hn::Eq(hn::LoadU(tag, values + span.hi - kStep), hidden))) {
      span.hi -= kStep;
    }
  }
  while (span.lo < span.hi && values[span.lo * row.column_stride] == hiding) ++span.lo;
  while (span.lo < span.hi && values[(span.hi - 1) * row.column_stride] == hiding) --span.hi;
  return span;
}

inline Range visible_span(const Matrix& row) {
  switch (row.dtype) {
    case DType::boolean: return span_without<uint8_t>(row, 0);
    case DType::f16: return span_without<uint16_t>(row, 0xfc00);
    case DType::bf16: return span_without<uint16_t>(row, 0xff80);
    case DType::f32: return span_without<uint32_t>(row, 0xff800000);
    case DType::none:
    case DType::i32:
    case DType::i64:
    case DType::e4m3:
    case DType::u8: break;
  }
  unvalidated_dtype();
}

}  // namespace anyattn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
