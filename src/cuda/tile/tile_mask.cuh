// These functions read the tile mask, whose flags rules/tile_mask.h defines.
#pragma once

#include "cuda/tile/fragment.cuh"
#include "cuda/tile/sequence.cuh"
#include "rules/tile_mask.h"

namespace anyattn::cuda {

// Gives the tiles along one side that a range of the sequence's rows or keys touches. The range must not be empty.
template <Side kSide>
ANYATTN_DEVICE rules::Range mask_tiles_of(const TileMask& tile_mask, const Sequence& sequence, rules::Range range) {
  constexpr bool kRows = kSide == Side::queries;
  if ((kRows ? tile_mask.row : tile_mask.column) == 0) return {0, 1};
  const int shift = kRows ? rules::kLog2MaskBlock : rules::log2_mask_tile_keys(sequence.kv_span);
  return {range.lo >> shift, ((min(range.hi, kRows ? sequence.band.rows : sequence.band.keys) - 1) >> shift) + 1};
}

// Gives the union of the flags over a rectangle of scores. Most rectangles take one round of loads.
ANYATTN_DEVICE unsigned tile_mask_flags(const Params& params, const Sequence& sequence, int head, rules::Range rows,
                                        rules::Range keys) {
  const TileMask& tile_mask = params.tile_mask;
  if (tile_mask.data == nullptr) return rules::kSomeVisible;
  const rules::Range down = mask_tiles_of<Side::queries>(tile_mask, sequence, rows);
  const rules::Range across = mask_tiles_of<Side::keys>(tile_mask, sequence, keys);
  const bool is_varlen = params.cu_seqlens_q.data != nullptr;
  const int first_row = down.lo + (is_varlen ? rules::first_mask_tile_row(sequence.batch_index, sequence.q_begin) : 0);
  const uint8_t* row = tile_mask.data + sequence.batch_index * tile_mask.batch + head * tile_mask.head +
                       int64_t{first_row} * tile_mask.row;
  unsigned flags = 0;
#pragma unroll 1
  for (int left = down.hi - down.lo; left > 0; left -= 2, row += 2 * tile_mask.row) {
#pragma unroll 1
    for (int column = across.lo; column < across.hi; column += 2) {
      const uint8_t* const upper = row + column;
      const uint8_t* const lower = upper + (left > 1 ? tile_mask.row : 0);
      flags |= upper[0] | lower[0] | (column + 1 < across.hi ? upper[1] | lower[1] : 0);
    }
  }
  return flags;
}

// Gives the hull of what is visible along kSide, beside the range `across` of the other side. The whole warp calls
// this.
template <Side kSide>
ANYATTN_DEVICE rules::Range visible_hull(const TileMask& tile_mask, const Sequence& sequence, int head,
                                         rules::Range across) {
  constexpr Side kOther = kSide == Side::keys ? Side::queries : Side::keys;
  const rules::Range lines = mask_tiles_of<kOther>(tile_mask, sequence, across);
  const TileMask::Hulls& hulls = tile_mask.hulls;
  const rules::Range hull =
      hulls.data[sequence.batch_index * hulls.batch + head * hulls.head + (kSide == Side::keys ? 0 : hulls.rows) +
                 min(lines.lo + lane_index(), lines.hi - 1)];
  return {-ptx::warp_max(-hull.lo), ptx::warp_max(hull.hi)};
}

}  // namespace anyattn::cuda
