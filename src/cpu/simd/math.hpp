// These are exp and tanh, over the ranges that attention needs.
#pragma once

#include <numbers>

#include "cpu/simd/vector.hpp"
// This must come after vector.hpp, which chooses the target.
#include "hwy/contrib/math/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace anyattn::cpu::HWY_NAMESPACE {

inline constexpr float kLog2E = std::numbers::log2e_v<float>;

// The coefficients run from the constant term up.
template <class... Higher>
HWY_INLINE Vector polynomial([[maybe_unused]] Vector x, float lowest, Higher... higher) {
  if constexpr (sizeof...(higher) == 0) {
    return splat(lowest);
  } else {
    return hn::MulAdd(polynomial(x, higher...), x, splat(lowest));
  }
}

// These keep a NaN in `x`, as x86's maximum and minimum do with their second operand.
HWY_INLINE Vector at_least(Vector x, Vector bound) {
  return HWY_ARCH_X86 && HWY_TARGET <= HWY_SSE2 ? hn::Max(bound, x) : hn::IfThenElse(hn::Lt(x, bound), bound, x);
}

HWY_INLINE Vector at_most(Vector x, Vector bound) {
  return HWY_ARCH_X86 && HWY_TARGET <= HWY_SSE2 ? hn::Min(bound, x) : hn::IfThenElse(hn::Gt(x, bound), bound, x);
}

// Gives 2^(x * factor) for a positive factor and an x of at most 0. It is exactly 1 at 0 and 0 at -inf, and NaN stays
// NaN. The coefficients minimise the greatest relative error, which is below 1e-7 before rounding.
// NOLINTBEGIN(modernize-use-std-numbers): A fitted coefficient is only near ln 2.
#if HWY_TARGET <= HWY_AVX3
HWY_INLINE Vector exp2_of_product(Vector x, Vector factor) {
  const Vector exponent = hn::Mul(x, factor);
  const Vector fraction{_mm512_reduce_ps(exponent.raw, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC)};
  return hn::MulByFloorPow2(
      polynomial(fraction, 1.0F, 0.6931513F, 0.24016444F, 0.05579994F, 0.009016996F, 0.001867146F), exponent);
}
#else
HWY_INLINE Vector exp2_of_product(Vector x, Vector factor) {
  const Vector bounded = at_least(x, hn::Div(splat(-127), factor));
  // Adding this rounds to a whole number, and leaves it in the low bits with the exponent's bias.
  const Vector rounder = splat(0x1.8p23F + 127);
  const Vector rounded = hn::MulAdd(bounded, factor, rounder);
  const Vector fraction = hn::MulSub(bounded, factor, hn::Sub(rounded, rounder));
  const Vector power = hn::BitCast(kFloats, hn::ShiftLeft<23>(hn::BitCast(hn::RebindToUnsigned<Floats>(), rounded)));
  return hn::Mul(polynomial(fraction, 1.0F, 0.693147F, 0.24022242F, 0.055507336F, 0.009671518F, 0.0013264742F), power);
}
#endif
// NOLINTEND(modernize-use-std-numbers)

// The error is small relative to the value, which a large softcap multiplies.
HWY_INLINE Vector tanh(Vector x) {
  const Vector size = hn::Abs(x);
  const Vector decay = exp2_of_product(hn::Neg(size), splat(2 * kLog2E));
  const Vector far = hn::Div(hn::Sub(splat(1), decay), hn::Add(splat(1), decay));
  const Vector near =
      hn::Mul(size, polynomial(hn::Mul(x, x), 1.0F, -0.33333144F, 0.13325879F, -0.05304544F, 0.01724136F));
  return hn::CopySignToAbs(hn::IfThenElse(hn::Lt(size, splat(0.5F)), near, far), x);
}

}  // namespace anyattn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
