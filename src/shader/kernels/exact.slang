// These multiply and divide the bits of f32 numbers as IEEE 754 says, in integers. A device's own division is not
// correctly rounded, its products may be fused with what follows, and it may flush subnormal numbers.
#pragma once

#include "shader/kernels/memory.slang"

static const uint kSignBit = 0x80000000U;
static const uint kInfinityBits = 0x7f800000U;

uint magnitude_of(uint bits) { return bits & ~kSignBit; }

// This is a finite magnitude above 0, as significand * 2^(exponent - 150). The significand's highest bit is bit 23.
struct Normalised {
  uint significand;
  int exponent;

  __init(uint magnitude) {
    exponent = greater(magnitude >> 23, 1);
    significand = magnitude - ((exponent - 1) << 23);
    [loop] for (; significand < 1 << 23; significand <<= 1) --exponent;
  }
};

// Rounds significand * 2^(exponent - 152) to nearest even. The significand's highest bit is bit 25 or 26, and
// `is_inexact` says that bits were lost below its lowest.
uint rounded_magnitude(uint significand, int exponent, bool is_inexact) {
  const int carry = significand >> 26;
  if (exponent + carry >= 255) return kInfinityBits;
  const int field = greater(exponent + carry, 1);
  const uint dropped = lesser(2 + field - exponent, 28);
  const uint kept = significand >> dropped;
  const uint rest = (significand | uint(is_inexact)) - (kept << dropped);
  return ((field - 1) << 23) + kept + uint(rest + (kept & 1) > 1U << (dropped - 1));
}

uint exact_product(uint a, uint b) {
  const uint sign = (a ^ b) & kSignBit;
  const uint least = min(magnitude_of(a), magnitude_of(b));
  const uint most = max(magnitude_of(a), magnitude_of(b));
  if (most > kInfinityBits || (most == kInfinityBits && least == 0)) return kNanBits;
  if (most == kInfinityBits) return sign | kInfinityBits;
  if (least == 0) return sign;
  const Normalised x = Normalised(least);
  const Normalised y = Normalised(most);
  // The product has 48 bits, so it is made from halves of 12.
  const uint low = (x.significand & 0xfff) * (y.significand & 0xfff);
  const uint middle =
      (x.significand >> 12) * (y.significand & 0xfff) + (x.significand & 0xfff) * (y.significand >> 12) + (low >> 12);
  const uint high = ((x.significand >> 12) * (y.significand >> 12) << 3) + (middle >> 9);
  return sign | rounded_magnitude(high, x.exponent + y.exponent - 127, ((middle & 0x1ff) | (low & 0xfff)) != 0);
}

uint exact_quotient(uint a, uint b) {
  const uint sign = (a ^ b) & kSignBit;
  const uint above = magnitude_of(a);
  const uint below = magnitude_of(b);
  if (above > kInfinityBits) return a;
  if (below > kInfinityBits || (above == below && (above == 0 || above == kInfinityBits))) return kNanBits;
  if (above == kInfinityBits || below == 0) return sign | kInfinityBits;
  if (above == 0 || below == kInfinityBits) return sign;
  const Normalised x = Normalised(above);
  const Normalised y = Normalised(below);
  // This is long division, which gives 26 bits after the point, in digits of 7 and then 5.
  uint quotient = 0;
  uint remainder = x.significand;
  [ForceUnroll] for (int digit = 0; digit < 4; ++digit) {
    const uint width = digit < 3 ? 7 : 5;
    quotient = (quotient << width) + (remainder << width) / y.significand;
    remainder = (remainder << width) % y.significand;
  }
  return sign | rounded_magnitude(quotient, x.exponent - y.exponent + 126, remainder != 0);
}
