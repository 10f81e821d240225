// These GEMMs are for so few queries that packing K and V would cost more than multiplying them. They read the rows
// where they lie.
#pragma once

#include <algorithm>
#include <array>

#include "cpu/simd/decode_blocks.hpp"
#include "cpu/simd/decode_floats.hpp"

HWY_BEFORE_NAMESPACE();
namespace anyattn::cpu::HWY_NAMESPACE {

// The routine for n queries lies at index n - 1.
using RoutinesByQueries = std::array<void (*)(DecodeGemm), kQueriesAtOnce>;

inline void multiply_by_fours(const DecodeGemm& gemm, const RoutinesByQueries& routines) {
  for (int first = 0; first < gemm.queries; first += kQueriesAtOnce) {
    const int queries = std::min(gemm.queries - first, kQueriesAtOnce);
    routines[queries - 1]({gemm.a.from(first, 0), queries, gemm.b, gemm.c.from(first, 0), gemm.next});
  }
}

inline void decode_qk(const DecodeGemm& gemm) {
  with_format(gemm.b.format, [&]<class Stored>(Stored) {
    if constexpr (IsBlock<Stored>) {
      multiply_by_fours(gemm, {multiply_block_qk<Stored, 1>, multiply_block_qk<Stored, 2>, multiply_block_qk<Stored, 3>,
                               multiply_block_qk<Stored, 4>});
    } else {
      multiply_by_fours(
          gemm, {multiply_qk<Stored, 1>, multiply_qk<Stored, 2>, multiply_qk<Stored, 3>, multiply_qk<Stored, 4>});
    }
  });
}

inline void decode_pv(const DecodeGemm& gemm) {
  with_format(gemm.b.format, [&]<class Stored>(Stored) {
    if constexpr (IsBlock<Stored>) {
      multiply_by_fours(gemm, {multiply_block_pv<Stored, 1>, multiply_block_pv<Stored, 2>, multiply_block_pv<Stored, 3>,
                               multiply_block_pv<Stored, 4>});
    } else {
      multiply_by_fours(
          gemm, {multiply_pv<Stored, 1>, multiply_pv<Stored, 2>, multiply_pv<Stored, 3>, multiply_pv<Stored, 4>});
    }
  });
}

}  // namespace anyattn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
