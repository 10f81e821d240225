// The decode GEMMs take quantised rows a group of consecutive keys at a time. Each block's d is converted with the keys
// along the lanes, which leaves the microkernels only the multiples to decode.
#pragma once

#include <algorithm>
#include <array>

#include "core/problem.hpp"
#include "core/rounding.hpp"
#include "cpu/simd/blocks.hpp"
#include "cpu/simd/vector.hpp"

HWY_BEFORE_NAMESPACE();
namespace anyattn::cpu::HWY_NAMESPACE {

inline constexpr int kGroupKeys = kSpareRows;
inline constexpr int kMostBlocks = std::max(core::kMaxHeadDim, core::kMaxValueDim) / rules::kBlockElements;

using PerKey = std::array<float, kGroupKeys>;

// This finds the blocks of a group, and prefetches the group kRowsOfNext rows on, which may be the next GEMM's. Past
// the end of a list, a group holds its spare rows.
template <IsBlock Block>
class KeyGroup {
 public:
  HWY_INLINE KeyGroup(const DecodeGemm& gemm, int first)
      : rows_(gemm.b.rows + first),
        ahead_(rows_),
        last_byte_(gemm.b.columns / rules::kBlockElements * Block::kBytes - 1) {
    const int index = first + kRowsOfNext;
    if (index < gemm.b.count) {
      ahead_ = gemm.b.rows + index;
    } else if (gemm.next.count > 0) {
      ahead_ = gemm.next.rows + std::min(index - round_up(gemm.b.count, kGroupKeys), gemm.next.count);
    }
  }

  [[nodiscard]] HWY_INLINE const std::byte* block_of(ptrdiff_t key, ptrdiff_t block) const {
    return rows_[key] + block * Block::kBytes;
  }

  // A microkernel calls this for each block that it reads, which spreads the requests evenly.
  HWY_INLINE void prefetch(ptrdiff_t key, ptrdiff_t block) const {
    ANYATTN_PREFETCH(ahead_[key] + HWY_MIN(block * kCacheLineBytes, last_byte_), 2);
  }

 private:
  const std::byte* const* rows_;
  const std::byte* const* ahead_;
  ptrdiff_t last_byte_;
};

// This holds the d of each block of a group. A vector can be loaded only some time after its lanes were stored, so they
// are collected a group ahead.
template <IsBlock Block>
class GroupFactors {
 public:
  HWY_INLINE void collect(const RowList& list, int first) {
    // With a constant count, g++ would insert the lanes one by one, which takes the ports that the GEMMs need.
    const int count = std::min(list.count - first, kGroupKeys);
    const int blocks = list.columns / rules::kBlockElements;
    for (ptrdiff_t block = 0; block < blocks; ++block) {
      HWY_UNROLL(8)
      for (int key = 0; key < count; ++key)
        bits_[block][key] = Block::bits_of_d(list.rows[first + key] + block * Block::kBytes);
    }
  }

  [[nodiscard]] HWY_INLINE Vector from(int block, int key) const {
    const auto bits = hn::LoadU(hn::RebindToUnsigned<Words>(), &bits_[block][key]);
    return widen(hn::BitCast(hn::Rebind<hwy::float16_t, Floats>(), bits));
  }

 private:
  std::array<std::array<uint16_t, kGroupKeys>, kMostBlocks> bits_{};
};

}  // namespace anyattn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
