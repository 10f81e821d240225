// These functions read stored elements wherever they lie, and decode them.
#pragma once

#include "cuda/tile/codes.cuh"
#include "rules/formats.h"

namespace anyattn::cuda::gather {

using core::Format;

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
        to[0] = pair_from_nibbles<T>(word, half), to[1] = pair_from_nibbles<T>(word >> 8, half);
      } else if constexpr (kFormat == Format::q8_0) {
        const uint32_t word = __byte_perm(load_halfword(a + 16 * half), load_halfword(b + 16 * half), kOrder);
        to[0] = pair_from_int8<T>(word), to[1] = pair_from_int8<T>(word >> 8);
      } else if constexpr (kFormat == Format::e4m3) {
        const uint32_t first = load_halfword(a + 16 * half), second = load_halfword(b + 16 * half);
        const uint32_t across = __byte_perm(first, second, 0x5140);
        to[0] = pair_from_e4m3<T>(kAcross ? across : first), to[1] = pair_from_e4m3<T>(kAcross ? across >> 16 : second);
      } else {
        const auto join = [&](const uint8_t* low, const uint8_t* high) {
          return __byte_perm(load_halfword(low + 32 * half), load_halfword(high + 32 * half), 0x5410);
        };
        to[0] = join(a, kAcross ? b : a + 2), to[1] = join(kAcross ? a + 2 : b, b + 2);
      }
    }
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
