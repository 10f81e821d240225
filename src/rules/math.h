// The rules call these functions by the names that Slang has built in. This gives them to C++ and CUDA.
#pragma once

#include "rules/portable.h"

#ifndef __SLANG__
#include <cmath>

namespace anyattn::rules {

ANYATTN_RULE float select(bool condition, float if_true, float if_false) { return condition ? if_true : if_false; }
ANYATTN_RULE float max(float a, float b) { return fmaxf(a, b); }
ANYATTN_RULE float abs(float x) { return fabsf(x); }
ANYATTN_RULE unsigned asuint(float x) { return __builtin_bit_cast(unsigned, x); }
ANYATTN_RULE float asfloat(unsigned bits) { return __builtin_bit_cast(float, bits); }

// A CUDA kernel takes these two from the special-function unit, as its online softmax does.
ANYATTN_RULE float exp(float x) {
#ifdef __CUDA_ARCH__
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x * 1.4426950408889634F));
  return x;
#else
  return std::exp(x);
#endif
}

ANYATTN_RULE float log(float x) {
#ifdef __CUDA_ARCH__
  asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x));
  return x * 0.6931471805599453F;
#else
  return std::log(x);
#endif
}

}  // namespace anyattn::rules
#endif
