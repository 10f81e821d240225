// Where a fragment's columns are queries, every lane needs the lse and delta of a quarter of them, and loading those
// from shared memory stalls for hundreds of cycles behind the GEMMs. So the tensor cores add them instead, as one more
// step of S and of dP: a matrix of ones and zeros times the rows' StatsRecords.
#pragma once

#include "cuda/sm90/tile.cuh"

namespace anyattn::cuda::sm90 {

// This left operand sums a record's first or second half, which is its lse or its delta.
struct StatsSelector {
  uint32_t registers[4];

  ANYATTN_DEVICE explicit StatsSelector(int half) {
    const uint32_t ones = lane_column() / 4 == half ? ptx::pack<BF16>(1, 1) : 0;
    registers[0] = registers[1] = ones;
    registers[2] = registers[3] = 0;
  }
};

static __device__ const StatsRecord kBlankRecords[128] = {};

// Begins to copy one statistic of each row, with zeros past the sequence. One thread calls this.
template <class Stat, int kQueries>
ANYATTN_DEVICE void load_stats(Stat (&to)[kQueries], const Stat* from, int rows_left, ptx::Barrier& landed) {
  static_assert(sizeof to <= sizeof kBlankRecords);
  constexpr int kInVector = 16 / sizeof(Stat);
  const int used = (rules::clamped(rows_left, 0, kQueries) + kInVector - 1) / kInVector * kInVector;
  landed.expect(sizeof to);
  if (used > 0) ptx::tma_load_bytes(ptx::shared_address(to), from, used * sizeof(Stat), landed);
  if (used < kQueries)
    ptx::tma_load_bytes(ptx::shared_address(to + used), kBlankRecords, (kQueries - used) * sizeof(Stat), landed);
}

template <int kQueries>
struct alignas(128) StatsRecords {
  StatsRecord records[kQueries];

  // The records are not swizzled. Eight make a block, and the step's second half reads the same blocks again, times
  // zero.
  ANYATTN_DEVICE void issue_addition(Fragment<16, kQueries>& result, const StatsSelector& selector) const {
    constexpr uint64_t kBetweenBlocks = 8 * sizeof(StatsRecord) / 16;
    ptx::wgmma<false, false>(BF16{}, result.blocks[0], selector.registers,
                             kBetweenBlocks << 32U | descriptor_start(records), true);
  }

  // The whole warp calls this.
  ANYATTN_DEVICE bool has_shifted_row() const {
    bool shifted = false;
#pragma unroll
    for (int row = 0; row < kQueries; row += 32) shifted |= records[row + lane_index()].lse[1] == StatsRecord::kShifted;
    return __any_sync(kWholeWarp, shifted);
  }
};

// Nothing is left to subtract once the tensor cores have added the records.
struct AddedStats {
  ANYATTN_DEVICE static auto lse() {
    return [](int, int) { return 0.0F; };
  }
  ANYATTN_DEVICE static auto delta() { return lse(); }
};

}  // namespace anyattn::cuda::sm90
