// These functions turn stored elements into the operands of the tensor cores. A block's codes become small integers,
// which 16 bits hold exactly, and its d is applied afterwards.
#pragma once

#include "cuda/ptx/math.cuh"
#include "rules/formats.h"

namespace anyattn::cuda::gather {

using core::Format;

ANYATTN_DEVICE uint32_t load_halfword(const uint8_t* bytes) { return *reinterpret_cast<const uint16_t*>(bytes); }

// Every format counts as blocks of 32 elements here. A plain one is T itself.
template <class T, Format kFormat>
struct Codes {
  static constexpr bool kHasSteps = kFormat == Format::q8_0 || kFormat == Format::q4_0;
  static constexpr bool kIsPlain = kFormat == format_of(T{});
  static constexpr int kBlockBytes = core::traits_of(kFormat).bytes_of(rules::kBlockElements);

  // Gives the place in a block of an element of its first half.
  ANYATTN_DEVICE static int offset_of(int element) { return kHasSteps ? 2 + element : element * (kIsPlain ? 2 : 1); }

  // Takes two neighbouring elements at `a` and two at `b`, for pairs[0], and those 16 later, for pairs[1]. With kAcross
  // the first pair has the first elements of both places, and otherwise both elements of the first.
  template <bool kAcross>
  ANYATTN_DEVICE static void load(uint32_t (&pairs)[2][2], const uint8_t* a, const uint8_t* b) {
    constexpr uint32_t kOrder = kAcross ? 0x5410 : 0x5140;  // The first pair is then in bytes 0 and 2.
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      uint32_t (&to)[2] = pairs[half];
      if constexpr (kFormat == Format::q4_0) {
        const uint32_t word = __byte_perm(load_halfword(a), load_halfword(b), kOrder);
        to[0] = from_nibbles(word, half), to[1] = from_nibbles(word >> 8, half);
      } else if constexpr (kFormat == Format::q8_0) {
        const uint32_t word = __byte_perm(load_halfword(a + 16 * half), load_halfword(b + 16 * half), kOrder);
        to[0] = from_int8(word), to[1] = from_int8(word >> 8);
      } else if constexpr (kFormat == Format::e4m3) {
        const uint32_t first = load_halfword(a + 16 * half), second = load_halfword(b + 16 * half);
        const uint32_t across = __byte_perm(first, second, 0x5140);
        to[0] = from_e4m3(kAcross ? across : first), to[1] = from_e4m3(kAcross ? across >> 16 : second);
      } else {
        const auto join = [&](const uint8_t* low, const uint8_t* high) {
          return __byte_perm(load_halfword(low + 32 * half), load_halfword(high + 32 * half), 0x5410);
        };
        to[0] = join(a, kAcross ? b : a + 2), to[1] = join(kAcross ? a + 2 : b, b + 2);
      }
    }
  }

  ANYATTN_DEVICE static uint32_t times(uint32_t a, uint32_t b) { return ptx::fma_pairs<T>(a, b, 0x80008000U); }

 private:
  ANYATTN_DEVICE static uint32_t plus(uint32_t a, uint32_t b) {
    return ptx::fma_pairs<T>(a, kIsF16<T> ? 0x3c003c00U : 0x3f803f80U, b);
  }

  // An integer that is put into the fraction of 1024 in f16, or of 128 in bf16, is added to that number.
  ANYATTN_DEVICE static uint32_t from_nibbles(uint32_t word, int half) {
    // f16's fraction also holds a high nibble where it is, as 16 times its value.
    if (kIsF16<T> && half == 1)
      return ptx::fma_pairs<T>(ptx::mask_and_flip(word, 0x00f000f0U, 0x64006400U), 0x2c002c00U, 0xd480d480U);
    return plus(ptx::mask_and_flip(word >> 4 * half, 0x000f000fU, kIsF16<T> ? 0x64006400U : 0x43004300U),
                kIsF16<T> ? 0xe408e408U : 0xc308c308U);
  }

  // bf16's fraction has no room for the sign bit, which instead picks between -128 and -256.
  ANYATTN_DEVICE static uint32_t from_int8(uint32_t word) {
    if constexpr (kIsF16<T>) {
      return plus(ptx::mask_and_flip(word, 0x00ff00ffU, 0x64806480U), 0xe480e480U);
    } else {
      return plus(ptx::mask_and_flip(word, 0x007f007fU, 0x43004300U),
                  ptx::mask_and_flip(word, 0x00800080U, 0xc300c300U));
    }
  }

  ANYATTN_DEVICE static uint32_t from_e4m3(uint32_t codes) {
    const uint32_t halves = ptx::widen_e4m3_pair(codes);
    const float2 values = ptx::unpack<F16>(halves);
    return kIsF16<T> ? halves : ptx::pack<T>(values.x, values.y);
  }
};

// Decodes one element of a row in global memory.
template <Format kFormat>
ANYATTN_DEVICE float element_of(const uint8_t* row, int64_t column_stride, int column) {
  if constexpr (kFormat == Format::q8_0 || kFormat == Format::q4_0) {
    constexpr int kBlockBytes = core::traits_of(kFormat).block_bytes;
    const uint8_t* const block = row + column / rules::kBlockElements * kBlockBytes;
    const int index = column % rules::kBlockElements;
    const int code = kFormat == Format::q8_0 ? static_cast<int8_t>(block[2 + index])
                                             : (block[2 + index % 16] >> index / 16 * 4 & 15) - 8;
    return as_float(*reinterpret_cast<const F16*>(block)) * static_cast<float>(code);
  } else {
    using Element = std::conditional_t<
        kFormat == Format::f32, F32,
        std::conditional_t<kFormat == Format::f16, F16, std::conditional_t<kFormat == Format::bf16, BF16, E4M3>>>;
    return as_float(*reinterpret_cast<const Element*>(row + column * column_stride));
  }
}

// Calls visit.operator()<format>() if the format is one of those listed, and otherwise for the last.
template <Format kFirst, Format... kOthers, class Visit>
ANYATTN_DEVICE void with_format(Format format, const Visit& visit) {
  if constexpr (sizeof...(kOthers) > 0) {
    if (format != kFirst) return with_format<kOthers...>(format, visit);
  }
  visit.template operator()<kFirst>();
}

}  // namespace anyattn::cuda::gather
