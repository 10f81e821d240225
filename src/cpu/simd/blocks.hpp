// These decode rows of q8_0 and q4_0 blocks to f32, which holds each element exactly.
#pragma once

#include <cstring>

#include "cpu/simd/convert.hpp"
#include "cpu/simd/vector.hpp"
#include "rules/formats.h"

HWY_BEFORE_NAMESPACE();
namespace anyattn::cpu::HWY_NAMESPACE {

// A block is decoded a pair of vectors at a time, one from each of its halves, because q4_0 keeps those in one byte.
inline constexpr int kHalfBlock = rules::kBlockElements / 2;

inline constexpr hn::RebindToSigned<Floats> kIntegers;

// Gives the f16 that begins a block, in every lane.
HWY_INLINE Vector read_d(const std::byte* block) {
  uint16_t bits = 0;
  std::memcpy(&bits, block, sizeof bits);
  return widen(hn::BitCast(hn::Rebind<hwy::float16_t, Floats>(), hn::Set(hn::Rebind<uint16_t, Floats>(), bits)));
}

template <class Code>
HWY_INLINE auto read_codes(const std::byte* block, int first) {
  const Code* const codes = reinterpret_cast<const Code*>(block + sizeof(uint16_t));
  return hn::PromoteTo(kIntegers, hn::LoadU(hn::Rebind<Code, Floats>(), codes + first));
}

// Each format gives the elements from `half` * kHalfBlock + `offset` on, as multiples of the block's d.
struct Q8Block {
  static constexpr int kBytes = rules::kQ8BlockBytes;

  static HWY_INLINE Vector multiples(const std::byte* block, int half, int offset) {
    return hn::ConvertTo(kFloats, read_codes<int8_t>(block, half * kHalfBlock + offset));
  }
};

struct Q4Block {
  static constexpr int kBytes = rules::kQ4BlockBytes;

  static HWY_INLINE Vector multiples(const std::byte* block, int half, int offset) {
    const auto bytes = read_codes<uint8_t>(block, offset);
    const auto nibbles = half == 0 ? hn::And(bytes, hn::Set(kIntegers, 15)) : hn::ShiftRight<4>(bytes);
    return hn::ConvertTo(kFloats, hn::Sub(nibbles, hn::Set(kIntegers, 8)));
  }
};

// Calls `visit` with a value of the type that stands for a block, or for an element, of the format.
template <class Visit>
HWY_INLINE void with_format(core::Format format, const Visit& visit) {
  switch (format) {
    case core::Format::f32: visit(float{}); break;
    case core::Format::f16: visit(hwy::float16_t{}); break;
    case core::Format::bf16: visit(hwy::bfloat16_t{}); break;
    case core::Format::e4m3: visit(E4m3{}); break;
    case core::Format::q8_0: visit(Q8Block{}); break;
    case core::Format::q4_0: visit(Q4Block{}); break;
  }
}

template <class Stored>
concept IsBlock = requires { Stored::kBytes; };

template <IsBlock Block>
void load_row(const std::byte* block, int columns, float* to) {
  for (int column = 0; column < columns; column += rules::kBlockElements, block += Block::kBytes) {
    const Vector d = read_d(block);
    for (int offset = 0; offset < kHalfBlock; offset += kLanes) {
      const Vector first = hn::Mul(Block::multiples(block, 0, offset), d);
      const Vector second = hn::Mul(Block::multiples(block, 1, offset), d);
      write(first, to + column + offset);
      write(second, to + column + kHalfBlock + offset);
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
