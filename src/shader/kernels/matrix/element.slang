// Element is the 16-bit type that a matrix program multiplies. An f32 is the exact sum of three bf16s, its planes.
#pragma once

#include "shader/kernels/memory.slang"

#ifdef INPUT_F16
typealias Element = half;
static const uint kElementFormat = kF16;
#else
typealias Element = BFloat16;
static const uint kElementFormat = kBf16;
#endif

#ifdef INPUT_F32
static const int kPlanes = 3;
static const int kVec8Chunks = 2;
#else
static const int kPlanes = 1;
static const int kVec8Chunks = 1;
#endif

typealias Planes = uint[kPlanes];        // This is a pair of elements in each plane.
typealias Vec8 = Fetched[kVec8Chunks];

// Vulkan otherwise lets a device truncate, which also turns an overflow into the largest number.
[ForceInline] void round_to_nearest() {
  __target_switch {
    case spirv:
      spirv_asm {
        OpCapability RoundingModeRTE;
        OpExecutionMode __entryPoint RoundingModeRTE 16
      };
    default:
      return;
  }
}

// Returns a value that converts to the nearest Element. No setting governs bf16, which is truncated.
float ready_to_convert(float value) {
#ifndef INPUT_F16
  const float power = asfloat(asuint(value) & 0xff800000U);
  return fma(power, 1.0F / 256, value);
#else
  return value;
#endif
}

// This is quicker than rounded_pair, for values that are Elements already or that ready_to_convert has made.
uint converted_pair(float2 values) {
#ifndef INPUT_F16
  return asuint(values.x) >> 16 | (asuint(values.y) & 0xffff0000U);
#else
  return bit_cast<uint>(half2(values));
#endif
}

uint rounded_pair(float2 values) {
#ifndef INPUT_F16
  return narrowed(values.x, kBf16) | (narrowed(values.y, kBf16) << 16);
#else
  return bit_cast<uint>(half2(values));
#endif
}

// Rounds a pair to Elements, or splits it into planes.
Planes planes_of(float2 values) {
  if (kPlanes == 1) values = {ready_to_convert(values.x), ready_to_convert(values.y)};
  Planes planes;
  [ForceUnroll] for (int plane = 0; plane < kPlanes; ++plane) {
    planes[plane] = converted_pair(values);
    values -= asfloat(asuint(values) & 0xffff0000U);
  }
  return planes;
}

uint4[kPlanes] planes_of(Vec8 vec8) {
  uint4 chunks[kPlanes] = {vec8[0].words};
  if (kPlanes == 1) return chunks;
  [ForceUnroll] for (int pair = 0; pair < 4; ++pair) {
    const float4 vec4 = asfloat(vec8[pair / 2 % kVec8Chunks].words);
    const Planes planes = planes_of(pair % 2 == 0 ? vec4.xy : vec4.zw);
    [ForceUnroll] for (int plane = 0; plane < kPlanes; ++plane) chunks[plane][pair] = planes[plane];
  }
  return chunks;
}
