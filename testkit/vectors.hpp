// The reference and the command's measures of the host's peaks compute on these vectors.
#pragma once

#include <array>
#include <cstddef>

// Where this is defined, a function may be compiled for a wider instruction set with [[gnu::target]].
#if defined(__x86_64__) && (defined(__GNUC__) || defined(__clang__))
#define ANYATTN_WIDE_TARGETS
#endif

namespace anyattn::testkit {

#if defined(__GNUC__) || defined(__clang__)
template <class Lane, size_t kLanes>
struct Vector {
  Lane lanes [[gnu::vector_size(kLanes * sizeof(Lane))]];
};
#else
// MSVC has no vector types, and is left to vectorise these loops.
template <class Lane, size_t kLanes>
struct Vector {
  struct Lanes : std::array<Lane, kLanes> {
    void operator+=(const Lanes& other) {
      for (size_t lane = 0; lane < kLanes; ++lane) (*this)[lane] += other[lane];
    }
    friend Lanes operator+(Lanes sum, Lane term) {
      for (Lane& lane : sum) lane += term;
      return sum;
    }
    friend Lanes operator*(Lane factor, Lanes product) {
      for (Lane& lane : product) lane *= factor;
      return product;
    }
  } lanes;
};
#endif

#ifdef ANYATTN_WIDE_TARGETS
bool has_avx2_and_fma();
bool has_avx512();
#endif

}  // namespace anyattn::testkit
