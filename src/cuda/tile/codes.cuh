// These functions turn the codes of a quantised format into pairs of T for the tensor cores. A block's codes become
// small integers, which 16 bits hold exactly, and its d is applied afterwards.
#pragma once

#include "cuda/ptx/math.cuh"

namespace anyattn::cuda {

ANYATTN_DEVICE uint32_t load_halfword(const uint8_t* bytes) { return *reinterpret_cast<const uint16_t*>(bytes); }

template <class T>
ANYATTN_DEVICE uint32_t multiply_pairs(uint32_t a, uint32_t b) {
  return ptx::fma_pairs<T>(a, b, 0x80008000U);
}

template <class T>
ANYATTN_DEVICE uint32_t add_pairs(uint32_t a, uint32_t b) {
  return ptx::fma_pairs<T>(a, kIsF16<T> ? 0x3c003c00U : 0x3f803f80U, b);
}

template <class T>
ANYATTN_DEVICE uint32_t pair_from_f16(uint32_t halves) {
  const float2 values = ptx::unpack<F16>(halves);
  return kIsF16<T> ? halves : ptx::pack<T>(values.x, values.y);
}

// Takes the low or the high nibbles of bytes 0 and 2. An integer that is put into the fraction of 1024 in f16, or of
// 128 in bf16, is added to that number.
template <class T>
ANYATTN_DEVICE uint32_t pair_from_nibbles(uint32_t word, int half) {
  // f16's fraction also holds a high nibble where it is, as 16 times its value.
  if (kIsF16<T> && half == 1)
    return ptx::fma_pairs<T>(ptx::mask_and_flip(word, 0x00f000f0U, 0x64006400U), 0x2c002c00U, 0xd480d480U);
  return add_pairs<T>(ptx::mask_and_flip(word >> 4 * half, 0x000f000fU, kIsF16<T> ? 0x64006400U : 0x43004300U),
                      kIsF16<T> ? 0xe408e408U : 0xc308c308U);
}

// Takes bytes 0 and 2. bf16's fraction has no room for the sign bit, which instead picks between -128 and -256.
template <class T>
ANYATTN_DEVICE uint32_t pair_from_int8(uint32_t word) {
  if constexpr (kIsF16<T>) {
    return add_pairs<T>(ptx::mask_and_flip(word, 0x00ff00ffU, 0x64806480U), 0xe480e480U);
  } else {
    return add_pairs<T>(ptx::mask_and_flip(word, 0x007f007fU, 0x43004300U),
                        ptx::mask_and_flip(word, 0x00800080U, 0xc300c300U));
  }
}

// Takes bytes 0 and 1.
template <class T>
ANYATTN_DEVICE uint32_t pair_from_e4m3(uint32_t codes) {
  return pair_from_f16<T>(ptx::widen_e4m3_pair(codes));
}

}  // namespace anyattn::cuda
