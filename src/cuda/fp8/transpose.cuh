// FP8's wgmma wants V with its keys contiguous, so one warp transposes each tile in shared memory.
#pragma once

#include "cuda/sm90/pipeline.cuh"
#include "cuda/sm90/tile.cuh"

namespace anyattn::cuda::fp8 {

inline constexpr int kTileKeys = 128;

// Tiles of e4m3 count their columns in pairs, so that the code for 16-bit tiles moves them.
template <int kRows, int kColumns>
using ByteTile = sm90::SharedTile<BF16, kRows, kColumns / 2>;

inline constexpr int kEndOfValues = -1;

// This takes the place of the UnusedKeyFilter, and leaves the zeroing to the transposer.
template <int kStages>
struct ValueNotes {
  int2 notes[kStages];  // Each stage's x counts its unused keys, or is kEndOfValues.
  const ptx::Barrier* first_full;

  ANYATTN_DEVICE void init(const sm90::Pipeline<kStages>& pipeline) { *this = {{}, pipeline.full}; }

  ANYATTN_DEVICE ptx::Barrier& barrier_for(int unused, ptx::Barrier& full) {
    if (unused > 0 && ptx::elect_one()) notes[&full - first_full].x = unused;
    return full;
  }

  template <class Tile>
  ANYATTN_DEVICE void hand_on(Tile&, int, ptx::Barrier&) {}
};

// Within each 16 keys, a row of the result has 0, 1, 8, 9, 2, 3, 10, 11 and so on, which is how the lanes hold P.
template <int kColumns>
ANYATTN_DEVICE void transpose(ByteTile<kColumns, kTileKeys>& to, const ByteTile<kTileKeys, kColumns>& from) {
  constexpr int kRowBytes = 128;
  // A lane loads two columns. Half of the lanes store the odd one first, so that each store meets all the banks.
  const uint32_t first_bytes = lane_row() < 4 ? 0x6420 : 0x7531;
  const uint32_t second_bytes = first_bytes ^ 0x1111U;
  const int row = lane_index() % 8 * 2 + (lane_index() / 4 + lane_index() / 8) % 2;
  const uint32_t source = ptx::shared_address(&from) + lane_index() * kRowBytes + lane_index() % 8 * 16;
  const uint32_t target = ptx::shared_address(&to) + row * kRowBytes + (lane_index() / 16 ^ row % 8) * 16;
#pragma unroll 1
  for (int piece = 0; piece < kColumns / 16; ++piece) {
    uint32_t words[kTileKeys / 32][4];
#pragma unroll
    for (int group = 0; group < kTileKeys / 32; ++group)
      ptx::ldmatrix_transposed(words[group],
                               (source ^ piece % 8 * 16) + piece / 8 * from.kPanelBytes + group * 32 * kRowBytes);
#pragma unroll
    for (int group = 0; group < kTileKeys / 32; ++group) {
      const uint32_t (&of)[4] = words[group];
      ptx::stmatrix((target ^ group * 32) + piece * 16 * kRowBytes,
                    {__byte_perm(of[0], of[1], first_bytes), __byte_perm(of[0], of[1], second_bytes),
                     __byte_perm(of[2], of[3], first_bytes), __byte_perm(of[2], of[3], second_bytes)});
    }
  }
}

}  // namespace anyattn::cuda::fp8
