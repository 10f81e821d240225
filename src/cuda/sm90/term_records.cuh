// With keys down, every lane needs the lse and delta of a quarter of the tile's queries, and loading them from shared
// memory stalls for hundreds of cycles behind the products. So the tensor cores add them instead, as one more step of
// each product: a matrix of ones and zeros times the rows' TermRecords.
#pragma once

#include "cuda/sm90/tile.cuh"

namespace anyattn::cuda::sm90 {

// The left operand that sums a record's first or second half: its lse or its delta.
struct TermPicker {
  uint32_t registers[4];

  ANYATTN_DEVICE explicit TermPicker(int half) {
    const uint32_t ones = lane_column() / 4 == half ? ptx::pack<BF16>(1, 1) : 0;
    registers[0] = registers[1] = ones;
    registers[2] = registers[3] = 0;
  }
};

static __device__ const TermRecord kBlankRecords[128] = {};

// Begins to copy one term of each row, with zeros past the sequence. One thread calls this.
template <class Term, int kQueries>
ANYATTN_DEVICE void load_terms(Term (&to)[kQueries], const Term* from, int rows_left, ptx::Barrier& landed) {
  static_assert(sizeof to <= sizeof kBlankRecords);
  constexpr int kInVector = 16 / sizeof(Term);
  const int used = (rules::clamped(rows_left, 0, kQueries) + kInVector - 1) / kInVector * kInVector;
  landed.expect(sizeof to);
  if (used > 0) ptx::load_bytes(ptx::shared_address(to), from, used * sizeof(Term), landed);
  if (used < kQueries)
    ptx::load_bytes(ptx::shared_address(to + used), kBlankRecords, (kQueries - used) * sizeof(Term), landed);
}

template <int kQueries>
struct alignas(128) TermRecords {
  TermRecord records[kQueries];

  // Unswizzled: eight records make a block, and the step's second half reads the same blocks again, times zero.
  ANYATTN_DEVICE void queue_addition(Fragment<16, kQueries>& result, const TermPicker& picker) const {
    constexpr uint64_t kBetweenBlocks = 8 * sizeof(TermRecord) / 16;
    ptx::wgmma<false, false>(BF16{}, result.blocks[0], picker.registers,
                             kBetweenBlocks << 32U | descriptor_start(records), true);
  }
};

// What is left to subtract afterwards.
struct FoldedTerms {
  ANYATTN_DEVICE static auto lse() {
    return [](int, int) { return 0.0F; };
  }
  ANYATTN_DEVICE static auto delta() { return lse(); }
};

}  // namespace anyattn::cuda::sm90
