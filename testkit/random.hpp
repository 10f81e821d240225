// Draws seeded data, which depends on neither the thread count nor the standard library's distributions.
#pragma once

#include <anyattn/view.hpp>
#include <cstdint>
#include <initializer_list>
#include <span>
#include <vector>

#include "testkit/array.hpp"
#include "testkit/encoding.hpp"

namespace anyattn::testkit {

// This is the SplitMix64 generator.
class Random {
 public:
  explicit Random(uint64_t seed) : state_(seed) {}

  uint64_t bits() {
    uint64_t x = state_ += 0x9e3779b97f4a7c15U;
    x = (x ^ (x >> 30U)) * 0xbf58476d1ce4e5b9U;
    x = (x ^ (x >> 27U)) * 0x94d049bb133111ebU;
    return x ^ (x >> 31U);
  }

  // Returns a number in [0, 1).
  double unit() { return static_cast<double>(bits() >> 11U) * 0x1p-53; }
  bool chance(double probability) { return unit() < probability; }
  // Both ends are included.
  int between(int lo, int hi) { return lo + static_cast<int>(unit() * (hi - lo + 1)); }

  template <class Value>
  Value pick(std::initializer_list<Value> values) {
    return values.begin()[bits() % values.size()];
  }

  // Returns the numbers below `count`, shuffled.
  std::vector<int32_t> permutation(int32_t count);

 private:
  uint64_t state_;
};

// Returns values from N(0, 1), rounded to `dtype`.
Array<float> normal_array(const Index& extents, DType dtype, uint64_t seed);

}  // namespace anyattn::testkit
