// These are the decode GEMMs for quantised rows. A block is decoded in registers, where the queries at hand share it.
// The rows are short, so the count of instructions bounds these more than memory does.
#pragma once

#include <algorithm>
#include <array>

#include "core/problem.hpp"
#include "core/rounding.hpp"
#include "cpu/simd/blocks.hpp"
#include "cpu/simd/decode_floats.hpp"
#include "cpu/simd/vector.hpp"

HWY_BEFORE_NAMESPACE();
namespace anyattn::cpu::HWY_NAMESPACE {

// So many sums leave registers enough for decoding.
inline constexpr int kBlockSums = HWY_REGISTERS / 2;

// Both GEMMs prefetch this many rows ahead, which Q K^T divides among its runs.
inline constexpr int kBlockRowsAhead = 32;
inline constexpr int kBlockRuns = 4;

// Adds one block of a key to its sum with each query. d multiplies the key's vectors or the queries' partial sums,
// whichever are fewer.
template <IsBlock Block, int kQueries, int kKeys>
HWY_INLINE void add_key_block(const std::byte* block, Tile q, int key, ScoreSums<kQueries, kKeys>& sums) {
  constexpr bool kScalesKey = kBlockVectors <= kQueries;
  const Vector d = splat_d<Block>(block);
  Vectors<kQueries> partial;
  HWY_UNROLL(8)
  for (int vector = 0; vector < kBlockVectors; ++vector) {
    const Vector multiples = Block::multiples(block, vector / 2, vector % 2);
    const Vector values = kScalesKey ? hn::Mul(multiples, d) : multiples;
    HWY_UNROLL(4)
    for (int query = 0; query < kQueries; ++query) {
      const Vector factors = read(q.row(query) + Block::column_of(vector / 2, vector % 2));
      Vector& sum = kScalesKey ? sums.at(query, key) : partial[query];
      sum = kScalesKey || vector > 0 ? hn::MulAdd(factors, values, sum) : hn::Mul(factors, values);
    }
  }
  if constexpr (!kScalesKey) {
    for (int query = 0; query < kQueries; ++query)
      sums.at(query, key) = hn::MulAdd(partial[query], d, sums.at(query, key));
  }
}

template <IsBlock Block, int kQueries, int kKeys>
HWY_INLINE void block_qk_microkernel(const DecodeGemm& gemm, int first, int run) {
  std::array<Row<std::byte>, kKeys> rows;
  for (int key = 0; key < kKeys; ++key) {
    const int index = std::min(first + key * run, gemm.b.count - 1);
    rows[key] = {gemm.b.rows[index], gemm.b.rows[std::min(index + kBlockRowsAhead / kBlockRuns, gemm.b.count - 1)]};
    ANYATTN_PREFETCH(rows[key].ahead, 1);
  }
  ScoreSums<kQueries, kKeys> sums;
  HWY_ASSUME(gemm.b.columns > 0);
  for (int column = 0, byte = 0; column < gemm.b.columns; column += rules::kBlockElements, byte += Block::kBytes) {
    HWY_UNROLL(4)
    for (int key = 0; key < kKeys; ++key) {
      ANYATTN_PREFETCH(rows[key].ahead + byte + Block::kBytes - 1, 1);
      add_key_block<Block>(rows[key].elements + byte, gemm.a.from(0, column), key, sums);
    }
  }
  sums.store(gemm, first, run);
}

template <IsBlock Block, int kQueries>
void multiply_block_qk(const DecodeGemm gemm) {
  constexpr int kKeys = kQueries <= 2 ? 4 : kBlockSums / 4;
  const int run = run_length(gemm.b, kBlockRuns);
  for (int step = 0; step < run; ++step) {
    for (int first = step; first < gemm.b.count; first += kKeys * run)
      block_qk_microkernel<Block, kQueries, kKeys>(gemm, first, run);
  }
}

// P V takes a group of consecutive keys at a time. It multiplies P by each block's d with the keys along the lanes,
// which leaves the microkernel only the multiples to decode.
inline constexpr int kGroupKeys = 16;

template <int kQueries>
struct KeyGroup {
  const std::byte* const* rows;
  const std::byte* const* ahead;  // As many rows from here on are prefetched meanwhile.
  int count;
  alignas(kCacheLineBytes) std::array<std::array<float, kGroupKeys>, kQueries> p_times_d;
};

// Sums kPairs pairs of the block that begins `byte` into each row. `c` is at the block's first column.
template <IsBlock Block, int kQueries, int kPairs>
HWY_INLINE void block_pv_microkernel(const KeyGroup<kQueries>& group, ptrdiff_t byte, int first_pair, Tile c) {
  constexpr int kVectors = 2 * kPairs;
  Vectors<kQueries * kVectors> sums;
  for (Vector& sum : sums) sum = zeros();
  HWY_ASSUME(group.count > 0);
  HWY_UNROLL(4)
  for (ptrdiff_t key = 0; key < group.count; ++key) {
    if (first_pair == 0) ANYATTN_PREFETCH(group.ahead[key] + byte + Block::kBytes - 1, 1);
    Vectors<kVectors> values;
    for (int vector = 0; vector < kVectors; ++vector)
      values[vector] = Block::multiples(group.rows[key] + byte, first_pair + vector / 2, vector % 2);
    HWY_UNROLL(16)
    for (int index = 0; index < kQueries * kVectors; ++index) {
      sums[index] = hn::MulAdd(splat(group.p_times_d[index / kVectors][key]), values[index % kVectors], sums[index]);
    }
  }
  HWY_UNROLL(16)
  for (int index = 0; index < kQueries * kVectors; ++index) {
    float* const target = c.row(index / kVectors) + Block::column_of(first_pair + index % kVectors / 2, index % 2);
    write(hn::Add(read(target), sums[index]), target);
  }
}

template <IsBlock Block, int kQueries>
void multiply_block_pv(const DecodeGemm gemm) {
  constexpr int kPairs = std::min(kQueries <= 2 ? 2 : kBlockSums / 8, kBlockPairs);
  const int blocks = gemm.b.columns / rules::kBlockElements;
  std::array<std::array<uint16_t, kGroupKeys>, core::kMaxValueDim / rules::kBlockElements> d_bits{};
  KeyGroup<kQueries> group;
  for (int first = 0; first < gemm.b.count; first += kGroupKeys) {
    group.count = std::min(gemm.b.count - first, kGroupKeys);
    group.rows = gemm.b.rows + first;
    group.ahead = gemm.b.rows + std::min(first + kBlockRowsAhead, gemm.b.count - group.count);
    for (int key = 0; key < group.count; ++key) ANYATTN_PREFETCH(group.ahead[key], 1);
    for (ptrdiff_t block = 0; block < blocks; ++block) {
      HWY_UNROLL(8)
      for (int key = 0; key < group.count; ++key)
        d_bits[block][key] = Block::bits_of_d(group.rows[key] + block * Block::kBytes);
    }
    for (int block = 0; block < blocks; ++block) {
      for (int key = 0; key < group.count; key += kLanes) {
        const Vector d = widen(hn::BitCast(hn::Rebind<hwy::float16_t, Floats>(),
                                           hn::LoadU(hn::RebindToUnsigned<Words>(), &d_bits[block][key])));
        for (int query = 0; query < kQueries; ++query)
          write(hn::Mul(read(gemm.a.row(query) + first + key), d), &group.p_times_d[query][key]);
      }
      HWY_UNROLL(2)
      for (int pair = 0; pair < kBlockPairs; pair += kPairs) {
        block_pv_microkernel<Block, kQueries, kPairs>(group, ptrdiff_t{block} * Block::kBytes, pair,
                                                      gemm.c.from(0, block * rules::kBlockElements));
      }
    }
  }
}

}  // namespace anyattn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
