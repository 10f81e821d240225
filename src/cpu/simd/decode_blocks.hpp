// These are the microkernels of the decode GEMMs for rows of q8_0 or q4_0. A block is decoded in registers, where all
// of the queries at hand share it.
#pragma once

#include <algorithm>
#include <array>

#include "core/rounding.hpp"
#include "cpu/simd/blocks.hpp"
#include "cpu/simd/vector.hpp"

HWY_BEFORE_NAMESPACE();
namespace anyattn::cpu::HWY_NAMESPACE {

// So many sums leave registers enough for decoding.
inline constexpr int kBlockSums = HWY_REGISTERS / 2;

// The rows of blocks are short, so it takes more runs to keep as many bytes in flight.
inline constexpr int kBlockRuns = 8;

HWY_INLINE int block_run_length(const RowList& list) { return divide_up(list.count, kBlockRuns) | 1; }

template <class Block, int kQueries, int kKeys>
HWY_INLINE void block_qk_microkernel(const DecodeGemm& gemm, int first, int run) {
  std::array<const std::byte*, kKeys> rows;
  std::array<const std::byte*, kKeys> ahead;
  for (int key = 0; key < kKeys; ++key) {
    const int index = std::min(first + key * run, gemm.b.count - 1);
    rows[key] = gemm.b.rows[index];
    ahead[key] = gemm.b.rows[index + kRowsAhead];
  }
  constexpr int kSquares = divide_up(kQueries * kKeys, kLanes);
  Square sums[kSquares];  // NOLINT(modernize-avoid-c-arrays): std::array would drop the attributes.
  HWY_UNROLL(16)
  for (int index = 0; index < kSquares * kLanes; ++index) sums[index / kLanes][index % kLanes] = zeros();

  HWY_ASSUME(gemm.b.columns > 0);
  for (ptrdiff_t column = 0, byte = 0; column < gemm.b.columns;
       column += rules::kBlockElements, byte += Block::kBytes) {
    Vectors<kKeys> d;
    for (int key = 0; key < kKeys; ++key) {
      __builtin_prefetch(ahead[key] + byte + Block::kBytes - 1);
      d[key] = read_d(rows[key] + byte);
    }
    HWY_UNROLL(8)
    for (int part = 0; part < rules::kBlockElements / kLanes; ++part) {
      const int half = part % 2;
      const int offset = part / 2 * kLanes;
      Vectors<kKeys> keys;
      for (int key = 0; key < kKeys; ++key)
        keys[key] = hn::Mul(Block::multiples(rows[key] + byte, half, offset), d[key]);
      HWY_UNROLL(16)
      for (int index = 0; index < kQueries * kKeys; ++index) {
        Vector& sum = sums[index / kLanes][index % kLanes];
        const float* const q = gemm.a.row(index / kKeys) + column + half * kHalfBlock + offset;
        sum = hn::MulAdd(read(q), keys[index % kKeys], sum);
      }
    }
  }

  std::array<float, size_t{kSquares} * kLanes> scores;
  HWY_UNROLL(4)
  for (int square = 0; square < kSquares; ++square) write(sum_each(sums[square]), &scores[square * kLanes]);
  for (int key = 0; key < kKeys && first + key * run < gemm.b.count; ++key) {
    for (int query = 0; query < kQueries; ++query) gemm.c.row(query)[first + key * run] = scores[query * kKeys + key];
  }
}

template <IsBlock Block, int kQueries>
void multiply_block_qk(const DecodeGemm gemm) {
  constexpr int kKeys = kQueries <= 2 ? 4 : kBlockSums / 4;
  const int run = block_run_length(gemm.b);
  for (int step = 0; step < run; ++step) {
    for (int first = step; first < gemm.b.count; first += kKeys * run)
      block_qk_microkernel<Block, kQueries, kKeys>(gemm, first, run);
  }
}

// Sums kPairs pairs of vectors of one block, from `offset` on in each of its halves.
template <class Block, int kQueries, int kPairs>
HWY_INLINE void block_pv_microkernel(const DecodeGemm& gemm, Range steps, int run, ptrdiff_t index_of_block,
                                     int offset) {
  constexpr int kVectors = 2 * kPairs;
  const ptrdiff_t byte = index_of_block * Block::kBytes;
  Vectors<kQueries * kVectors> sums;
  for (Vector& sum : sums) sum = zeros();
  for (int step = steps.lo; step < steps.hi; ++step) {
    for (ptrdiff_t key = step; key < gemm.b.count; key += run) {
      const std::byte* const block = gemm.b.rows[key] + byte;
      __builtin_prefetch(gemm.b.rows[key + kRowsAhead] + byte + Block::kBytes - 1);
      const Vector d = read_d(block);
      Vectors<kVectors> values;
      for (int vector = 0; vector < kVectors; ++vector)
        values[vector] = hn::Mul(Block::multiples(block, vector % 2, offset + vector / 2 * kLanes), d);
      HWY_UNROLL(16)
      for (int index = 0; index < kQueries * kVectors; ++index) {
        sums[index] = hn::MulAdd(splat(gemm.a.row(index / kVectors)[key]), values[index % kVectors], sums[index]);
      }
    }
  }
  HWY_UNROLL(16)
  for (int index = 0; index < kQueries * kVectors; ++index) {
    const int vector = index % kVectors;
    float* const target = gemm.c.row(index / kVectors) + index_of_block * rules::kBlockElements +
                          vector % 2 * kHalfBlock + offset + vector / 2 * kLanes;
    write(hn::Add(read(target), sums[index]), target);
  }
}

template <IsBlock Block, int kQueries>
void multiply_block_pv(const DecodeGemm gemm) {
  constexpr int kPairs = std::min(kQueries <= 2 ? 2 : kBlockSums / 8, kHalfBlock / kLanes);
  const int run = block_run_length(gemm.b);
  for (int step = 0; step < run; step += kRowsAhead) {
    const Range steps{step, std::min(step + kRowsAhead, run)};
    for (int block = 0; block < gemm.b.columns / rules::kBlockElements; ++block) {
      for (int offset = 0; offset < kHalfBlock; offset += kPairs * kLanes)
        block_pv_microkernel<Block, kQueries, kPairs>(gemm, steps, run, block, offset);
    }
  }
}

}  // namespace anyattn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
