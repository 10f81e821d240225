// These read dense masks and biases as words of bits, and hide scores.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <type_traits>

#include "cpu/simd/vector.hpp"

HWY_BEFORE_NAMESPACE();
namespace anyattn::cpu::HWY_NAMESPACE {

inline void apply_mask(float* HWY_RESTRICT scores, int count, const uint8_t* HWY_RESTRICT mask, int64_t stride) {
  int key = 0;
  if (stride == 1) {
    const hn::RebindToSigned<Floats> integers;
    for (; key + kLanes <= count; key += kLanes) {
      const auto flags = hn::PromoteTo(integers, hn::LoadU(hn::Rebind<uint8_t, Floats>(), mask + key));
      const auto hidden = hn::RebindMask(kFloats, hn::Eq(flags, hn::Zero(integers)));
      write(hn::IfThenElse(hidden, splat(kHidden), read(scores + key)), scores + key);
    }
  }
  for (; key < count; ++key) scores[key] = mask[key * stride] == 0 ? kHidden : scores[key];
}

inline void apply_bits(Tile scores, int rows, int count, const uint64_t* bits) {
  const hn::RebindToUnsigned<Floats> integers;
  const auto bit_of_lane = hn::Shl(hn::Set(integers, 1), hn::Iota(integers, 0));
  for (int row = 0; row < rows; ++row) {
    float* const values = scores.row(row);
    uint64_t rest = bits[row];
    if (rest == low_bits(count)) continue;
    for (int key = 0; key < count; key += kLanes, rest >>= unsigned{kLanes}) {
      const auto kept = hn::TestBit(hn::Set(integers, static_cast<uint32_t>(rest)), bit_of_lane);
      write(hn::IfThenElse(hn::RebindMask(kFloats, kept), read(values + key), splat(kHidden)), values + key);
    }
  }
}

inline void hide_outside(Tile scores, int rows, int count, Range visible) {
  const auto keep = [&](int key, auto kept) HWY_ATTR {
    for (int row = 0; row < rows; ++row)
      write(hn::IfThenElse(kept, read(scores.row(row) + key), splat(kHidden)), scores.row(row) + key);
  };
  for (int key = 0; key < std::min(visible.lo, count); key += kLanes)
    keep(key, hn::Not(hn::FirstN(kFloats, std::min(visible.lo - key, kLanes))));
  for (int key = std::max(visible.hi, 0) / kLanes * kLanes; key < count; key += kLanes)
    keep(key, hn::FirstN(kFloats, std::max(visible.hi - key, 0)));
}

// Marks which of up to a word's values differ from `usual`.
template <class Element>
HWY_INLINE uint64_t differing(const Element* values, int count, int64_t stride, Element usual) {
  const hn::ScalableTag<Element> tag;
  constexpr int kStep = hn::MaxLanes(tag);
  const auto bits_of = [&](auto vector) HWY_ATTR { return hn::BitsFromMask(tag, hn::Ne(vector, hn::Set(tag, usual))); };
  uint64_t bits = 0;
  if (stride != 1) {
    for (int key = 0; key < count; ++key) bits |= uint64_t{values[key * stride] != usual} << key;
  } else if (count == kWordKeys) {
    for (int key = 0; key < kWordKeys; key += kStep) bits |= bits_of(hn::LoadU(tag, values + key)) << key;
  } else {
    for (int key = 0; key < count; key += kStep) bits |= bits_of(hn::LoadN(tag, values + key, count - key)) << key;
    bits &= low_bits(count);
  }
  return bits;
}

// Gives `visit` the one bit pattern that hides a key, as an integer of the dtype's size.
template <class Visit>
HWY_INLINE auto with_hiding_value(DType dtype, const Visit& visit) {
  switch (dtype) {
    case DType::boolean: return visit(uint8_t{0});
    case DType::f16: return visit(uint16_t{0xfc00});
    case DType::bf16: return visit(uint16_t{0xff80});
    case DType::f32: return visit(uint32_t{0xff800000});
    case DType::none:
    case DType::i32:
    case DType::i64:
    case DType::e4m3:
    case DType::u8: break;
  }
  unvalidated_dtype();
}

inline uint64_t visible_bits(const Matrix& part, uint64_t enough) {
  return with_hiding_value(part.dtype, [&]<class Element>(Element hiding) HWY_ATTR {
    const auto* const values = reinterpret_cast<const Element*>(part.data);
    uint64_t bits = 0;
    for (int row = 0; row < part.rows && (bits & enough) == 0; ++row)
      bits |= differing(values + row * part.row_stride, part.columns, part.column_stride, hiding);
    return bits;
  });
}

// This reads along the rows, as memory likes, and leaves a word alone once it has both flags. It asks that only now and
// then, since a read whose address depends on the one before it must wait for it.
inline WordFlags lower_dense(const Matrix& given, WordFlags known) {
  constexpr int kLead = 8;
  const Matrix part = given;
  return with_hiding_value(part.dtype, [&]<class Element>(Element hiding) HWY_ATTR {
    auto open_words = static_cast<uint32_t>(low_bits(divide_up(part.columns, kWordKeys)));
    WordFlags flags = known;
    for (int row = 0; row < part.rows && open_words != 0; ++row) {
      if (row == 0 || std::has_single_bit(static_cast<unsigned>(row))) open_words &= ~(flags.visible & flags.masked);
      const Element* const values = reinterpret_cast<const Element*>(part.data) + row * part.row_stride;
      const int64_t ahead = row > 0 && row + kLead < part.rows ? kLead * part.row_stride : 0;
      for (uint32_t open = open_words; open != 0; open &= open - 1) {
        const int word = std::countr_zero(open);
        const int count = std::min(part.columns - word * kWordKeys, kWordKeys);
        const Element* const first = values + word * kWordKeys * part.column_stride;
        for (int key = 0; key < kWordKeys; key += kCacheLineBytes / sizeof(Element))
          ANYATTN_PREFETCH(first + ahead + key, 2);
        const uint64_t visible = differing(first, count, part.column_stride, hiding);
        const bool is_masked = std::is_same_v<Element, uint8_t>
                                   ? visible != low_bits(count)
                                   : differing(first, count, part.column_stride, Element{0}) != 0;
        flags.visible |= uint32_t{visible != 0} << word;
        flags.masked |= uint32_t{is_masked} << word;
      }
    }
    return flags;
  });
}

}  // namespace anyattn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
