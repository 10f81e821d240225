// These are the operations that the lanes of a SIMD group do together.
#pragma once

#include "runtime.h"
#include "vectors.h"

namespace metal {

inline uint lane() { return anyattn::msl::this_thread().index % anyattn::msl::kSimdWidth; }

// This holds every lane's value.
template <class T>
class Lanes {
 public:
  static_assert(sizeof(T) <= anyattn::msl::kExchangeBytes);
  explicit Lanes(const T& own) : values_(anyattn::msl::exchange(&own, sizeof own)) {}

  const T& operator[](uint index) const {
    if (index >= anyattn::msl::kSimdWidth) anyattn::msl::fault("a lane is outside its SIMD group");
    return *reinterpret_cast<const T*>(values_ + index * anyattn::msl::kExchangeBytes);
  }

  template <class Combine>
  T reduced(Combine combine) const {
    T result = (*this)[0];
    for (uint index = 1; index < anyattn::msl::kSimdWidth; ++index) result = combine(result, (*this)[index]);
    return result;
  }

 private:
  const char* values_;
};

inline bool simd_any(bool own) {
  return Lanes(own).reduced([](bool a, bool b) { return a || b; });
}

inline bool simd_all(bool own) { return !simd_any(!own); }

template <class T>
T simd_shuffle(T own, uint from) {
  return Lanes(own)[from];
}

// Each lane holds two neighbours of a row. Apple leaves the layout open; this is the one that MLX relies on.
struct simdgroup_float8x8 {
  static uint row() { return (lane() >> 2 & 4) | (lane() >> 1 & 3); }
  static uint column() { return (lane() >> 1 & 4) | (lane() << 1 & 2); }
  static uint holder(uint row, uint column) { return row / 4 * 16 + column / 4 * 8 + row % 4 * 2 + column / 2 % 2; }

  float2& thread_elements() { return elements; }

  float2 elements;
};

inline void simdgroup_multiply_accumulate(simdgroup_float8x8& result, simdgroup_float8x8 a, simdgroup_float8x8 b,
                                          simdgroup_float8x8 c) {
  const Lanes<float4> factors(float4(a.elements, b.elements));
  const uint row = c.row();
  const uint column = c.column();
  float2 sums = c.elements;
  for (uint k = 0; k < 8; ++k) sums = sums + factors[a.holder(row, k)][k % 2] * factors[b.holder(k, column)].zw;
  result.elements = sums;
}

}  // namespace metal
