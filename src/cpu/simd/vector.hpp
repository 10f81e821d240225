// This defines the vector of the instruction set that the including file chose. Only code between HWY_BEFORE_NAMESPACE
// and HWY_AFTER_NAMESPACE is compiled for it, so no inline function that other files use needs more than the baseline.
#pragma once

// The tiles are laid out for a vector length that the compiler knows.
#define HWY_DISABLED_TARGETS (HWY_ALL_SVE | HWY_RVV)
#include <hwy/highway.h>

#include "cpu/routines.hpp"

HWY_BEFORE_NAMESPACE();
namespace anyattn::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using Floats = hn::ScalableTag<float>;
using Vector = hn::Vec<Floats>;
template <int kCount>
using Vectors = Vector[kCount];  // NOLINT(modernize-avoid-c-arrays): std::array would drop the attributes.
inline constexpr Floats kFloats;
inline constexpr int kLanes = hn::MaxLanes(kFloats);

HWY_INLINE Vector splat(float value) { return hn::Set(kFloats, value); }
HWY_INLINE Vector zeros() { return hn::Zero(kFloats); }
HWY_INLINE Vector read(const float* from) { return hn::LoadU(kFloats, from); }
HWY_INLINE void write(Vector value, float* to) { hn::StoreU(value, kFloats, to); }

using Square = Vectors<kLanes>;

// Each round interleaves rows that lie half a square apart; log2(kLanes) of them transpose it.
HWY_INLINE void transpose([[maybe_unused]] Square& rows) {
#if HWY_TARGET == HWY_AVX2
  // Interleaving across the halves of a register is slow here, so the halves are exchanged once, first.
  for (int row = 0; row < 4; ++row) {
    const Vector lower = hn::ConcatLowerLower(kFloats, rows[row + 4], rows[row]);
    rows[row + 4] = hn::ConcatUpperUpper(kFloats, rows[row + 4], rows[row]);
    rows[row] = lower;
  }
  for (int round = 0; round < 2; ++round) {
    Square mixed;
    for (int row = 0; row < kLanes; row += 2) {
      const int source = (row & 4) + (row & 2) / 2;
      mixed[row] = hn::InterleaveLower(kFloats, rows[source], rows[source + 2]);
      mixed[row + 1] = hn::InterleaveUpper(kFloats, rows[source], rows[source + 2]);
    }
    for (int row = 0; row < kLanes; ++row) rows[row] = mixed[row];
  }
#elif HWY_TARGET != HWY_SCALAR
  HWY_UNROLL(4)
  for (int done = 1; done < kLanes; done *= 2) {
    Square mixed;
    for (int row = 0; row < kLanes; row += 2) {
      mixed[row] = hn::InterleaveWholeLower(kFloats, rows[row / 2], rows[(row + kLanes) / 2]);
      mixed[row + 1] = hn::InterleaveWholeUpper(kFloats, rows[row / 2], rows[(row + kLanes) / 2]);
    }
    for (int row = 0; row < kLanes; ++row) rows[row] = mixed[row];
  }
#endif
}

// Lane i of the result reduces vector i, at a fraction of the cost of reducing each on its own. Each round halves the
// vectors, and leaves each of them with twice as many sources side by side.
template <int kCount = kLanes, class Combine>
HWY_INLINE Vector reduce_each(Square& vectors, [[maybe_unused]] Combine combine) {
#if HWY_TARGET == HWY_AVX2
  // As in transpose, the halves of a register are exchanged only once, and here last.
  const auto pair = [&](Vector first, Vector second) HWY_ATTR {
    return combine(hn::InterleaveLower(kFloats, first, second), hn::InterleaveUpper(kFloats, first, second));
  };
  const Vector lower = pair(pair(vectors[0], vectors[2]), pair(vectors[1], vectors[3]));
  const Vector upper = pair(pair(vectors[4], vectors[6]), pair(vectors[5], vectors[7]));
  vectors[0] = combine(hn::ConcatUpperLower(kFloats, upper, lower), hn::ConcatLowerUpper(kFloats, upper, lower));
#elif HWY_TARGET != HWY_SCALAR
  if constexpr (kCount > 1) {
    HWY_UNROLL(8)
    for (int index = 0; index < kCount / 2; ++index) {
      const Vector other = vectors[index + kCount / 2];
      vectors[index] = combine(hn::InterleaveWholeLower(kFloats, vectors[index], other),
                               hn::InterleaveWholeUpper(kFloats, vectors[index], other));
    }
    return reduce_each<kCount / 2>(vectors, combine);
  }
#endif
  return vectors[0];
}

HWY_INLINE Vector sum_each(Square& vectors) {
  return reduce_each(vectors, [](Vector first, Vector second) HWY_ATTR { return hn::Add(first, second); });
}

HWY_INLINE Vector max_of_each(Square& vectors) {
  return reduce_each(vectors, [](Vector first, Vector second) HWY_ATTR { return hn::Max(first, second); });
}

}  // namespace anyattn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
