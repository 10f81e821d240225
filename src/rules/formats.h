// These rules turn the elements of quantised K and V into floats, and floats into them.
#pragma once

#include "rules/math.h"
#include "rules/portable.h"

namespace anyattn::rules {

// A block of q8_0 or q4_0 is an f16 d, and then the codes of this many elements.
static const int kBlockElements = 32;
static const int kQ8BlockBytes = 34;
static const int kQ4BlockBytes = 18;

// e4m3 has a sign, four bits of exponent with a bias of 7, and three of fraction. Its highest code is NaN.
ANYATTN_RULE float widen_e4m3(unsigned code) {
  const unsigned size = code & 0x7fU;
  const unsigned finite = size < 8U ? asuint(float(size) * 0.001953125F) : (size << 20U) + (120U << 23U);
  return asfloat((code & 0x80U) << 24U | finite | (size == 0x7fU ? 0x7fc00000U : 0U));
}

// Rounds to nearest even, and saturates at 448.
ANYATTN_RULE unsigned narrow_to_e4m3(float value) {
  const unsigned sign = asuint(value) >> 24U & 0x80U;
  const unsigned size = asuint(value) & 0x7fffffffU;
  if (size > 0x7f800000U) return sign | 0x7fU;
  if (size >= asuint(448.0F)) return sign | 0x7eU;
  // Floats just above 2^14 are 2^-9 apart, as subnormal e4m3 numbers are, so the addition does the rounding.
  if (size < asuint(0.015625F)) return sign | (asuint(asfloat(size) + 16384.0F) - asuint(16384.0F));
  return sign | (size - (120U << 23U) + 0x7ffffU + (size >> 20U & 1U)) >> 20U;
}

// The rest follow ggml's reference quantiser. `extreme` is the block's first element of the greatest magnitude. Before
// d is rounded to f16, each element is multiplied by 1 / d, or by 0 if d is 0. To get ggml's bits, a back end must
// round each division and that product correctly, and must not fuse the product with the addition below.
ANYATTN_RULE float q8_0_step(float extreme) { return abs(extreme) / 127.0F; }
ANYATTN_RULE float q4_0_step(float extreme) { return extreme * -0.125F; }

// Halves round away from zero.
ANYATTN_RULE int q8_0_code(float product) {
  const int whole = int(product);
  const float rest = product - float(whole);
  return whole + (rest >= 0.5F ? 1 : 0) - (rest <= -0.5F ? 1 : 0);
}

ANYATTN_RULE int q4_0_code(float product) { return lesser(int(product + 8.5F), 15); }

}  // namespace anyattn::rules
