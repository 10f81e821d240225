// These are the decode GEMMs for quantised rows. A block is decoded in registers, where the queries at hand share it.
// The rows are short, so the count of instructions bounds these more than memory does.
#pragma once

#include <algorithm>
#include <array>
#include <cstring>
#include <span>

#include "cpu/simd/blocks.hpp"
#include "cpu/simd/decode_floats.hpp"
#include "cpu/simd/key_group.hpp"
#include "cpu/simd/vector.hpp"

HWY_BEFORE_NAMESPACE();
namespace anyattn::cpu::HWY_NAMESPACE {

// So many sums leave registers enough for decoding.
inline constexpr int kBlockSums = HWY_REGISTERS / 2;

// Q is copied in the order of its blocks, so that one register addresses all that a microkernel reads of it.
template <int kQueries>
using QueryBlock = std::array<std::array<float, rules::kBlockElements>, kQueries>;

// Adds one block of a key to its sum with each query. d multiplies the key's vectors or the queries' partial sums,
// whichever are fewer.
template <IsBlock Block, int kQueries, int kKeys>
HWY_INLINE void add_key_block(const std::byte* block, Vector d, const QueryBlock<kQueries>& q, int key,
                              ScoreSums<kQueries, kKeys>& sums) {
  constexpr bool kScalesKey = kBlockVectors <= kQueries;
  Vectors<kQueries> partial;
  HWY_UNROLL(8)
  for (int vector = 0; vector < kBlockVectors; ++vector) {
    const Vector multiples = Block::multiples(block, vector / 2, vector % 2);
    const Vector values = kScalesKey ? hn::Mul(multiples, d) : multiples;
    HWY_UNROLL(4)
    for (int query = 0; query < kQueries; ++query) {
      const Vector factors = read(&q[query][Block::column_of(vector / 2, vector % 2)]);
      Vector& sum = kScalesKey ? sums.at(query, key) : partial[query];
      sum = kScalesKey || vector > 0 ? hn::MulAdd(factors, values, sum) : hn::Mul(factors, values);
    }
  }
  if constexpr (!kScalesKey) {
    for (int query = 0; query < kQueries; ++query)
      sums.at(query, key) = hn::MulAdd(partial[query], d, sums.at(query, key));
  }
}

// Takes the group's keys from `first`. `d` and `q` have an element for each block, and `c` is at the group's first key.
template <IsBlock Block, int kQueries, int kKeys>
HWY_INLINE void block_qk_microkernel(const KeyGroup<Block>& group, ptrdiff_t first, const PerKey* d,
                                     std::span<const QueryBlock<kQueries>> q, Tile c) {
  ScoreSums<kQueries, kKeys> sums;
  const ptrdiff_t blocks = std::ssize(q);
  HWY_ASSUME(blocks > 0);
  for (ptrdiff_t block = 0; block < blocks; ++block) {
    const float* const d_of_keys = &d[block][first];
    HWY_UNROLL(4)
    for (int key = 0; key < kKeys; ++key) {
      group.prefetch(first + key, block);
      add_key_block<Block, kQueries>(group.block_of(first + key, block), splat(d_of_keys[key]), q[block], key, sums);
    }
  }
  sums.store({c.data + first, c.stride});
}

template <IsBlock Block, int kQueries>
void multiply_block_qk(const DecodeGemm gemm) {
  constexpr int kKeys = kQueries <= 2 ? 4 : kBlockSums / 4;
  const int blocks = gemm.b.columns / rules::kBlockElements;
  alignas(kCacheLineBytes) std::array<PerKey, kMostBlocks> d;
  alignas(kCacheLineBytes) std::array<QueryBlock<kQueries>, kMostBlocks> q;
  for (int block = 0; block < blocks; ++block) {
    for (int query = 0; query < kQueries; ++query)
      std::memcpy(&q[block][query], gemm.a.from(query, block * rules::kBlockElements).data, sizeof q[block][query]);
  }
  GroupFactors<Block> factors;
  factors.collect(gemm.b, 0);
  for (int first = 0; first < gemm.b.count; first += kGroupKeys) {
    for (int block = 0; block < blocks; ++block) {
      for (int key = 0; key < kGroupKeys; key += kLanes) write(factors.from(block, key), &d[block][key]);
    }
    factors.collect(gemm.b, first + kGroupKeys);
    const KeyGroup<Block> group(gemm, first);
    const int count = std::min(gemm.b.count - first, kGroupKeys);
    for (int key = 0; key < count; key += kKeys)
      block_qk_microkernel<Block, kQueries, kKeys>(group, key, d.data(), std::span(q).first(blocks),
                                                   gemm.c.from(0, first));
  }
}

// Sums kPairs pairs of one block over the group's first `count` keys. `c` is at the block's first column.
template <IsBlock Block, int kQueries, int kPairs>
HWY_INLINE void block_pv_microkernel(const KeyGroup<Block>& group, int count, const PerKey* p_times_d, int block,
                                     int first_pair, Tile c) {
  constexpr int kVectors = 2 * kPairs;
  Vectors<kQueries * kVectors> sums;
  for (Vector& sum : sums) sum = zeros();
  HWY_ASSUME(count > 0);
  HWY_UNROLL(4)
  for (ptrdiff_t key = 0; key < count; ++key) {
    if (first_pair == 0) group.prefetch(key, block);
    Vectors<kVectors> values;
    for (int vector = 0; vector < kVectors; ++vector)
      values[vector] = Block::multiples(group.block_of(key, block), first_pair + vector / 2, vector % 2);
    HWY_UNROLL(16)
    for (int index = 0; index < kQueries * kVectors; ++index) {
      sums[index] = hn::MulAdd(splat(p_times_d[index / kVectors][key]), values[index % kVectors], sums[index]);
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
  alignas(kCacheLineBytes) std::array<std::array<PerKey, kQueries>, kMostBlocks> p_times_d;
  GroupFactors<Block> factors;
  factors.collect(gemm.b, 0);
  for (int first = 0; first < gemm.b.count; first += kGroupKeys) {
    const int count = std::min(gemm.b.count - first, kGroupKeys);
    for (int block = 0; block < blocks; ++block) {
      for (int key = 0; key < count; key += kLanes) {
        const Vector d = factors.from(block, key);
        for (int query = 0; query < kQueries; ++query)
          write(hn::Mul(read(gemm.a.row(query) + first + key), d), &p_times_d[block][query][key]);
      }
    }
    factors.collect(gemm.b, first + kGroupKeys);
    const KeyGroup<Block> group(gemm, first);
    for (int block = 0; block < blocks; ++block) {
      HWY_UNROLL(2)
      for (int pair = 0; pair < kBlockPairs; pair += kPairs) {
        block_pv_microkernel<Block, kQueries, kPairs>(group, count, p_times_d[block].data(), block, pair,
                                                      gemm.c.from(0, block * rules::kBlockElements));
      }
    }
  }
}

}  // namespace anyattn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
