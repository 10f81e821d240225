// These decode quantised rows to f32, which holds each element exactly. A block is 32 elements, each a multiple of the
// block's f16 d. It is decoded in pairs of vectors, since the two sides of a pair share some of the work.
#pragma once

#include <cstring>

#include "cpu/simd/convert.hpp"
#include "cpu/simd/vector.hpp"
#include "rules/formats.h"

HWY_BEFORE_NAMESPACE();
namespace anyattn::cpu::HWY_NAMESPACE {

inline constexpr int kBlockVectors = rules::kBlockElements / kLanes;
inline constexpr int kBlockPairs = kBlockVectors / 2;

inline constexpr hn::RebindToSigned<Floats> kIntegers;

template <class Code>
HWY_INLINE auto read_codes(const std::byte* block, int first) {
  const Code* const codes = reinterpret_cast<const Code*>(block + sizeof(uint16_t));
  return hn::PromoteTo(kIntegers, hn::LoadU(hn::Rebind<Code, Floats>(), codes + first));
}

HWY_INLINE uint16_t leading_bits(const std::byte* block) {
  uint16_t bits = 0;
  std::memcpy(&bits, block, sizeof bits);
  return bits;
}

struct Q8Block {
  static constexpr int kBytes = rules::kQ8BlockBytes;

  static HWY_INLINE uint16_t bits_of_d(const std::byte* block) { return leading_bits(block); }
  static constexpr int column_of(int pair, int side) { return (2 * pair + side) * kLanes; }
  static HWY_INLINE Vector multiples(const std::byte* block, int pair, int side) {
    return hn::ConvertTo(kFloats, read_codes<int8_t>(block, column_of(pair, side)));
  }
};

struct Q4Block {
  static constexpr int kBytes = rules::kQ4BlockBytes;

  static HWY_INLINE uint16_t bits_of_d(const std::byte* block) { return leading_bits(block); }
  static constexpr int column_of(int pair, int side) { return pair * kLanes + side * rules::kBlockElements / 2; }
  static HWY_INLINE Vector multiples(const std::byte* block, int pair, int side) {
    const auto bytes = read_codes<uint8_t>(block, pair * kLanes);
    const auto nibbles = side == 0 ? hn::And(bytes, hn::Set(kIntegers, 15)) : hn::ShiftRight<4>(bytes);
    return hn::ConvertTo(kFloats, hn::Sub(nibbles, hn::Set(kIntegers, 8)));
  }
};

// The decode GEMMs take 32 elements of e4m3 as a block too, whose d is 2^8.
struct E4m3Block {
  static constexpr int kBytes = rules::kBlockElements;

  static HWY_INLINE uint16_t bits_of_d(const std::byte* /*block*/) { return 0x5c00; }
  static constexpr int column_of(int pair, int side) { return (2 * pair + side) * kLanes; }
  static HWY_INLINE Vector multiples(const std::byte* block, int pair, int side) {
    const E4m3* const codes = reinterpret_cast<const E4m3*>(block);
#if HWY_TARGET == HWY_SCALAR
    return widen(read_e4m3_over_256(kWords, codes + column_of(pair, side)));
#else
    const auto both = read_e4m3_over_256(hn::Twice<Words>(), codes + column_of(pair, 0));
    const hn::Rebind<hwy::float16_t, Floats> halves;
    return widen(side == 0 ? hn::LowerHalf(halves, both) : hn::UpperHalf(halves, both));
#endif
  }
};

template <class Stored>
concept IsBlock = requires { Stored::kBytes; };

template <IsBlock Block>
HWY_INLINE Vector splat_d(const std::byte* block) {
  const auto bits = hn::Set(kWords, static_cast<int16_t>(Block::bits_of_d(block)));
  return widen(hn::BitCast(hn::Rebind<hwy::float16_t, Floats>(), bits));
}

// Calls `visit` with a value of the type that stands for an element or a block of the format.
template <class Visit>
HWY_INLINE void with_format(core::Format format, const Visit& visit) {
  switch (format) {
    case core::Format::f32: visit(float{}); break;
    case core::Format::f16: visit(hwy::float16_t{}); break;
    case core::Format::bf16: visit(hwy::bfloat16_t{}); break;
    case core::Format::e4m3: visit(E4m3Block{}); break;
    case core::Format::q8_0: visit(Q8Block{}); break;
    case core::Format::q4_0: visit(Q4Block{}); break;
  }
}

template <IsBlock Block>
void load_row(const std::byte* block, int columns, float* to) {
  for (int column = 0; column < columns; column += rules::kBlockElements, block += Block::kBytes) {
    const Vector d = splat_d<Block>(block);
    for (int pair = 0; pair < kBlockPairs; ++pair) {
      const Vector first = hn::Mul(Block::multiples(block, pair, 0), d);
      const Vector second = hn::Mul(Block::multiples(block, pair, 1), d);
      write(first, to + column + Block::column_of(pair, 0));
      write(second, to + column + Block::column_of(pair, 1));
    }
  }
}

inline void load_blocks(const RowList& from, Tile to) {
  with_format(from.format, [&]<class Stored>(Stored) {
    if constexpr (IsBlock<Stored>) {
      for (int row = 0; row < from.count; ++row) load_row<Stored>(from.rows[row], from.columns, to.row(row));
    } else {
      unvalidated_dtype();
    }
  });
}

}  // namespace anyattn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
