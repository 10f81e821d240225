// Element is the 16-bit type that a matrix program multiplies.
#pragma once

#include "shader/kernels/memory.slang"

#ifdef METAL
typealias Element = float;  // metal_mma.slang widens its inputs to f32.
#elif defined(INPUT_Bf16)
typealias Element = BFloat16;
#else
typealias Element = half;
#endif

#ifdef INPUT_Bf16
static const uint kElementFormat = kBf16;
#else
static const uint kElementFormat = kF16;
#endif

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

// Returns a value that converts to the nearest Element. No setting governs bf16, and NVIDIA's driver truncates it.
float ready_to_convert(float value) {
#ifdef INPUT_Bf16
  const float power = asfloat(asuint(value) & 0xff800000U);
  return asfloat(asuint(fma(power, 1.0F / 256, value)) & 0xffff0000U);
#else
  return value;
#endif
}

// This is quicker than rounded_pair, for values that are Elements already or that ready_to_convert has made.
uint converted_pair(float2 values) {
#ifdef INPUT_Bf16
  return asuint(values.x) >> 16 | (asuint(values.y) & 0xffff0000U);
#else
  return bit_cast<uint>(half2(values));
#endif
}

uint rounded_pair(float2 values) {
#ifdef INPUT_Bf16
  return narrowed(values.x, kBf16) | (narrowed(values.y, kBf16) << 16);
#else
  return bit_cast<uint>(half2(values));
#endif
}

// Only the driver knows how many elements a thread holds. Use this on short-lived fragments alone: NVIDIA's compiler
// keeps two copies of one that is both indexed and carried round a loop.
#define EACH_ELEMENT(e) [unroll] for (int e = 0; e < FragmentC.GetLength(); ++e)
