// These functions convert elements, use the special-function unit, and control programmatic dependent launch.
#pragma once

#include <cstdint>

#include "cuda/elements.hpp"

#define ANYATTN_DEVICE __device__ __forceinline__

namespace anyattn::cuda {

inline constexpr float kLog2E = 1.4426950408889634F;
inline constexpr float kInfinity = __builtin_huge_valf();
inline constexpr unsigned kWholeWarp = 0xffffffffU;

namespace ptx {

template <class T>
ANYATTN_DEVICE uint32_t pack(float low, float high) {
  uint32_t pair;
#if __CUDA_ARCH__ == 750
  if constexpr (kIsF16<T>) {
    asm("{.reg .f16 low, high; cvt.rn.f16.f32 low, %1; cvt.rn.f16.f32 high, %2; mov.b32 %0, {low, high};}"
        : "=r"(pair)
        : "f"(low), "f"(high));
  } else {
    const auto rounded = [](float value) {
      const uint32_t bits = __float_as_uint(value);
      return isnan(value) ? 0x7fffU : (bits + 0x7fffU + (bits >> 16U & 1U)) >> 16U;
    };
    pair = rounded(low) | rounded(high) << 16U;
  }
#else
  if constexpr (kIsF16<T>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
#endif
  return pair;
}

template <class T>
ANYATTN_DEVICE float2 unpack(uint32_t pair) {
  if constexpr (kIsF16<T>) {
    float2 values;
    asm("{.reg .f16 low, high; mov.b32 {low, high}, %2; cvt.f32.f16 %0, low; cvt.f32.f16 %1, high;}"
        : "=f"(values.x), "=f"(values.y)
        : "r"(pair));
    return values;
  } else {
    return {__uint_as_float(pair << 16U), __uint_as_float(pair & 0xffff0000U)};
  }
}

// Gives a * b + c for pairs of 16-bit numbers.
template <class T>
ANYATTN_DEVICE uint32_t fma_pairs(uint32_t a, uint32_t b, uint32_t c) {
  uint32_t pair;
  if constexpr (kIsF16<T>) {
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(a), "r"(b), "r"(c));
  } else {
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(a), "r"(b), "r"(c));
  }
  return pair;
}

// Gives (bits & mask) ^ flips in one instruction, which the compiler splits in two if both are constants.
ANYATTN_DEVICE uint32_t mask_and_flip(uint32_t bits, uint32_t mask, uint32_t flips) {
  asm("lop3.b32 %0, %0, %1, %2, 0x6a;" : "+r"(bits) : "r"(mask), "r"(flips));
  return bits;
}

// Turns two e4m3 numbers into a pair of f16.
ANYATTN_DEVICE uint32_t widen_e4m3_pair(uint16_t codes) {
#if __CUDA_ARCH__ >= 890
  uint32_t pair;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(codes));
  return pair;
#else
  // The bits make an f16 that is 2^8 too small. Only NaN's code carries when 1 is added, which fills the exponent.
  const uint32_t apart = __byte_perm(codes, 0, 0x4140);
  const uint32_t sizes = apart & 0x007f007fU;
  const uint32_t nans = (sizes + 0x00010001U) & 0x00800080U;
  return fma_pairs<F16>((sizes | nans) << 7U | (apart & 0x00800080U) << 8U, 0x5c005c00U, 0x80008000U);
#endif
}

ANYATTN_DEVICE float exp2(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

ANYATTN_DEVICE float reciprocal(float x) {
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

// The result is good to 2^-11.
ANYATTN_DEVICE float coarse_tanh(float x) {
  float result;
  asm("tanh.approx.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

ANYATTN_DEVICE float min_keeping_nan(float a, float b) {
#if __CUDA_ARCH__ == 750
  return a < b || isnan(a) ? a : b;
#else
  float result;
  asm("min.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
#endif
}

// The whole warp calls these two.
ANYATTN_DEVICE unsigned warp_or(unsigned bits) {
#if __CUDA_ARCH__ == 750
  for (int apart = 1; apart < 32; apart *= 2) bits |= __shfl_xor_sync(kWholeWarp, bits, apart);
  return bits;
#else
  return __reduce_or_sync(kWholeWarp, bits);
#endif
}

ANYATTN_DEVICE int warp_max(int value) {
#if __CUDA_ARCH__ == 750
  for (int apart = 1; apart < 32; apart *= 2) value = max(value, __shfl_xor_sync(kWholeWarp, value, apart));
  return value;
#else
  return __reduce_max_sync(kWholeWarp, value);
#endif
}

// A kernel that uses programmatic dependent launch calls both of these, the second before it touches global memory.
// Only code built for Hopper or later may be launched that way.
ANYATTN_DEVICE void launch_dependents() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

ANYATTN_DEVICE void wait_for_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// With a branch around each store, the compiler could not overlap the shuffles that feed them.
ANYATTN_DEVICE void store_vector(void* to, const uint32_t (&words)[4], bool wanted) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %5, 0; @p st.global.v4.b32 [%0], {%1, %2, %3, %4};}" ::"l"(to),
               "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]), "r"(int{wanted}));
}

ANYATTN_DEVICE void store_float(float* to, float value, bool wanted) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %2, 0; @p st.global.f32 [%0], %1;}" ::"l"(to), "f"(value),
               "r"(int{wanted}));
}

ANYATTN_DEVICE uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

}  // namespace ptx

// Gives 0 for an element that does not exist.
template <class T>
ANYATTN_DEVICE float load_float(const T* element, bool exists = true) {
  if constexpr (kIsF32<T>) {
    return exists ? __ldg(element) : 0;
  } else {
    return ptx::unpack<T>(exists ? __ldg(&element->bits) : 0).x;
  }
}

template <class T>
ANYATTN_DEVICE void store_four(T* elements, float4 values) {
  if constexpr (kIsF32<T>) {
    *reinterpret_cast<float4*>(elements) = values;
  } else {
    *reinterpret_cast<uint2*>(elements) = {ptx::pack<T>(values.x, values.y), ptx::pack<T>(values.z, values.w)};
  }
}

// This is with_element on the device. The host lets no other dtype get here.
template <class Visit>
ANYATTN_DEVICE auto with_float_type(core::DType dtype, const Visit& visit) {
  switch (dtype) {
    case core::DType::f32: return visit(F32{});
    case core::DType::f16: return visit(F16{});
    case core::DType::bf16: return visit(BF16{});
    default: __trap();
  }
  __builtin_unreachable();
}

// This also takes e4m3.
template <class Visit>
ANYATTN_DEVICE auto with_number_type(core::DType dtype, const Visit& visit) {
  return dtype == core::DType::e4m3 ? visit(E4M3{}) : with_float_type(dtype, visit);
}

template <class T>
ANYATTN_DEVICE float as_float(T element) {
  if constexpr (kIsF32<T>) {
    return element;
  } else if constexpr (std::is_same_v<T, E4M3>) {
    return rules::widen_e4m3(element.bits);
  } else {
    return ptx::unpack<T>(element.bits).x;
  }
}

template <class T>
ANYATTN_DEVICE T from_float(float value) {
  if constexpr (kIsF32<T>) {
    return value;
  } else {
    return {static_cast<uint16_t>(ptx::pack<T>(value, 0))};
  }
}

ANYATTN_DEVICE float load_as_float(const void* array, core::DType dtype, int64_t index) {
  return with_float_type(dtype, [&]<class T>(T) { return as_float(static_cast<const T*>(array)[index]); });
}

ANYATTN_DEVICE void store_from_float(void* array, core::DType dtype, int64_t index, float value) {
  with_float_type(dtype, [&]<class T>(T) { static_cast<T*>(array)[index] = from_float<T>(value); });
}

}  // namespace anyattn::cuda
