// This runs GEMMs with AVX-512's dot product of pairs of bf16, on the panels that AMX takes. Its microkernel keeps a
// block of C in registers, and broadcasts pairs of A against rows of B.
#pragma once

#include <algorithm>
#include <array>

#include "cpu/simd/bf16_pack.hpp"
#include "cpu/simd/gemm.hpp"

HWY_BEFORE_NAMESPACE();
namespace anyattn::cpu::HWY_NAMESPACE {

inline constexpr int kDotVectors = 4;

// `a` is at the first row's place in a tile of A, which holds all the rows.
template <int kRows, int kVectors>
HWY_INLINE void dot_microkernel(const std::byte* a, Panel b, int depth, Tile c, Update update) {
  Vectors<kRows * kVectors> sums;
  HWY_UNROLL(24)
  for (int index = 0; index < kRows * kVectors; ++index) sums[index] = zeros();

  const auto as_pairs = [&](Vector pairs) HWY_ATTR { return reinterpret_cast<__m512bh>(pairs.raw); };
  const auto add_pair = [&](const std::byte* a_tile, Panel b_tiles, ptrdiff_t pair) HWY_ATTR {
    Vectors<kVectors> b_vectors;
    HWY_UNROLL(4)
    for (int vector = 0; vector < kVectors; ++vector)
      b_vectors[vector] =
          read(reinterpret_cast<const float*>(b_tiles.from(vector * kTileOuter, 0).data) + pair * kLanes);
    HWY_UNROLL(8)
    for (ptrdiff_t row = 0; row < kRows; ++row) {
      const Vector element = splat(reinterpret_cast<const float*>(a_tile)[row * kLanes + pair]);
      HWY_UNROLL(4)
      for (int vector = 0; vector < kVectors; ++vector) {
        Vector& sum = sums[row * kVectors + vector];
        sum = Vector{_mm512_dpbf16_ps(sum.raw, as_pairs(element), as_pairs(b_vectors[vector]))};
      }
    }
  };
  HWY_ASSUME(depth > 0);
  for (int step = 0; step < depth; step += kTileDepth, a += kTileBytes) {
    // The tiles are padded with zeros, so the pairs can go four at a time.
    const int pairs = std::min(depth - step + 1, kTileDepth) / 2;
    int pair = 0;
    do {
      HWY_UNROLL(4)
      for (int next = 0; next < 4; ++next) add_pair(a, b.from(0, step), pair + next);
      pair += 4;
    } while (pair < pairs);
  }

  write_sums<kRows, kVectors>(sums, c, update);
}

// Takes the first kVectors of columns. Enough sums must be under way to hide the latency of each.
template <int kVectors>
void run_dot_microkernels(const Gemm& given) {
  constexpr int kRows = kVectors == kDotVectors ? 4 : 8;
  const Gemm gemm = given;
  for (int row = 0; row < gemm.shape.rows; row += kRows) {
    if (gemm.prefetcher != nullptr) gemm.prefetcher->fetch(kRows * kVectors);
    const ptrdiff_t in_tile = row % kTileOuter;
    dot_microkernel<kRows, kVectors>(gemm.a.from(row - row % kTileOuter, 0).data + in_tile * kCacheLineBytes, gemm.b,
                                     gemm.shape.depth, gemm.c.from(row, 0), gemm.update);
  }
}

inline void multiply_by_dots(const Gemm& gemm) {
  static constexpr std::array kByVectors = {run_dot_microkernels<1>, run_dot_microkernels<2>, run_dot_microkernels<3>,
                                            run_dot_microkernels<kDotVectors>};
  for (int column = 0; column < gemm.shape.columns; column += kDotVectors * kLanes) {
    const int vectors = std::min(divide_up(gemm.shape.columns - column, kLanes), kDotVectors);
    kByVectors[vectors - 1](gemm.part({0, gemm.shape.rows}, {column, gemm.shape.columns}));
  }
}

}  // namespace anyattn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
