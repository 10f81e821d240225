// These functions hide the scores that the band or the masks exclude.
#pragma once

#include "cuda/tile/mask_bits.cuh"

namespace anyattn::cuda {

// Gives the bits of the lane's columns that lie before a column of the fragment.
ANYATTN_DEVICE uint32_t bits_before(int column) {
  const int ahead = rules::clamped(column - lane_column(), 0, 128);
  return __funnelshift_lc(~0U, 0, ahead / 8 * 2 + min(ahead % 8, 2));
}

// All rows have the same mask. For each place in a quad, the warp's lanes read the 32 columns of that place.
template <class Tile, class Mask>
ANYATTN_DEVICE uint32_t read_mask_row(const Mask& mask) {
  bool visible[4];
#pragma unroll
  for (int place = 0; place < 4; ++place) {
    const int column = 2 * place + column_step(lane_index());
    visible[place] = column < min(mask.columns(), Tile::kColumns) && __ldg(mask.at(0, column)) != 0;
  }
  uint32_t bits = 0;
#pragma unroll
  for (int place = 0; place < 4; ++place) {
    const uint32_t of_place = __ballot_sync(kWholeWarp, visible[place]);
    if (lane_index() % 4 == place) bits = of_place;
  }
  return bits;
}

// Gives the elements that a mask leaves visible, unless it is in vectors. This needs many registers, so it is best done
// before the scores.
template <class Tile, class Place>
ANYATTN_DEVICE ElementBits<Tile> read_mask_bytes(const Place& patch) {
  ElementBits<Tile> bits;
#pragma unroll
  for (uint32_t& row : bits.rows) row = ~0U;
  if (__builtin_expect(!patch.tile.masked, 1) || patch.params.mask.data == nullptr || patch.params.mask_in_vectors)
    return bits;
  const ScoreOperand<uint8_t, Place> mask{patch.params.mask, patch};
  if (Place::kOneHead && mask.down_stride() == 0) {
    const uint32_t of_all = read_mask_row<Tile>(mask);
#pragma unroll
    for (uint32_t& row : bits.rows) row = of_all;
  } else if (Place::kOneHead && mask.across_stride() == 0) {
#pragma unroll
    for (int r = 0; r < Tile::kLaneRows; ++r) bits.rows[r] = __ldg(mask.at(r, 0)) != 0 ? ~0U : 0;
  } else {
    bits = {};
    mask.template each<Tile>([&](int r, int c, const uint8_t* element, bool exists) {
      bits.rows[r] += min(exists ? unsigned{__ldg(element)} : 0U, 1U) << c;
    });
  }
  return bits;
}

// Gives the elements that all the masks leave visible.
template <class Tile, class Place>
ANYATTN_DEVICE ElementBits<Tile> read_mask(const Place& patch) {
  ElementBits<Tile> bits = read_mask_bytes<Tile>(patch);
  keep_visible_pieces(bits, patch);
  return bits;
}

// Sets the scores to -inf that lie outside the band or are not `visible`. Where the fragment's rows are queries, those
// past the sequence's length may be left as they are, since nothing sums across rows.
template <class Place, class Tile>
ANYATTN_DEVICE void hide(Tile& scores, const Place& patch, ElementBits<Tile> visible) {
  const rules::Band& band = patch.sequence.band;
  if (!patch.tile.edge && !patch.tile.masked) return;
#pragma unroll
  for (int r = 0; r < Tile::kLaneRows; ++r) {
    const int index = patch.down(r);
    rules::Range seen = Place::kQueriesDown ? rules::keys_of_row(band, index) : rules::rows_of_key(band, index);
    if (!Place::kQueriesDown && !rules::has_key(band, index)) seen = {0, 0};
    visible.rows[r] &= bits_before(seen.hi - patch.first_across) & ~bits_before(seen.lo - patch.first_across);
#pragma unroll
    for (int c = 0; c < Tile::kLaneColumns; ++c) {
      if (!visible(r, c)) scores(r, c) = -kInfinity;
    }
  }
}

}  // namespace anyattn::cuda
