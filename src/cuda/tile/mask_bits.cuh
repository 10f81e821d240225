// Key ranges, block masks and an aligned dense mask all give a query's view of 16 keys cheaply, as 16 bits. Each lane
// reads a few such pieces of a fragment, and the warp then trades bits until every lane has those of its own elements.
#pragma once

#include "cuda/tile/patch.cuh"
#include "rules/tile_mask.h"

namespace anyattn::cuda {

// This holds a bit for each of a lane's elements of a fragment.
template <class Tile>
struct ElementBits {
  static_assert(Tile::kLaneColumns <= 32);

  uint32_t rows[Tile::kLaneRows];

  ANYATTN_DEVICE bool operator()(int r, int c) const { return (rows[r] & 1U << c) != 0; }
  ANYATTN_DEVICE void set(int r, int c, bool on) { rows[r] |= on ? 1U << c : 0; }
};

// A piece is 16 keys of one query, from a multiple of 16. It lies inside the tensors. Its bits are the lowest of a
// word, whose others may be anything.
struct MaskPiece {
  static constexpr int kKeys = 16;

  int head;
  int row;  // In a varlen batch this counts from the first sequence.
  int key;
};

// Past the last row or key this gives the last again, which the band hides.
ANYATTN_DEVICE MaskPiece piece_at(const Params& params, const Sequence& sequence, int head, int query, int key) {
  return {head, sequence.q_begin + min(query, sequence.q_span - 1), min(key, params.kv_len - 1) & -MaskPiece::kKeys};
}

ANYATTN_DEVICE int read_word(const Strided& tensor, int batch_index, int head, int row, int column) {
  return __ldg(static_cast<const int*>(tensor.data) + index_of(tensor, batch_index, head, row, column));
}

ANYATTN_DEVICE rules::Range key_range(const Params& params, int batch_index, int head, int row, int index) {
  return {read_word(params.key_ranges.bounds, batch_index, head, row, 2 * index),
          read_word(params.key_ranges.bounds, batch_index, head, row, 2 * index + 1)};
}

ANYATTN_DEVICE uint32_t bits_of_block(const BlockMask& mask, int batch_index, const MaskPiece& piece) {
  constexpr int kShift = rules::kLog2MaskBlock, kWithin = rules::kMaskBlock - 1;
  const int entry = read_word(mask.blocks, batch_index, piece.head, piece.row >> kShift, piece.key >> kShift);
  uint32_t word = entry == rules::kBlockVisible ? ~0U : 0;
  if (rules::has_pattern(entry, mask.pattern_count))
    word = read_word(mask.patterns, entry, 0, piece.row & kWithin, piece.key >> 5 & 1);
  return word >> (piece.key & MaskPiece::kKeys);
}

ANYATTN_DEVICE uint32_t bits_of_bytes(const Strided& mask, int batch_index, const MaskPiece& piece) {
  const uint8_t* const row = &element<uint8_t>(mask, batch_index, piece.head, piece.row);
  const uint4 bytes = __ldg(reinterpret_cast<const uint4*>(row + piece.key));
  uint32_t bits = 0;
#pragma unroll
  for (const uint32_t word : {bytes.w, bytes.z, bytes.y, bytes.x}) {
    // Each byte that is not 0 gets its top bit, and the product gathers those four at the word's top.
    const uint32_t tops = (((word & 0x7f7f7f7fU) + 0x7f7f7f7fU) | word) & 0x80808080U;
    bits = __funnelshift_l(tops * 0x00204081U, bits, 4);
  }
  return bits;
}

// Gives the bits that the key ranges, the block mask and, with kDense, a mask in vectors leave of some pieces. The
// loads of all pieces overlap.
template <bool kDense, int kCount>
ANYATTN_DEVICE void read_pieces(const Params& params, int batch_index, const MaskPiece (&pieces)[kCount],
                                uint32_t (&bits)[kCount]) {
#pragma unroll
  for (uint32_t& word : bits) word = params.key_ranges.count > 0 ? 0 : ~0U;
#pragma unroll 1
  for (int index = 0; index < params.key_ranges.count; ++index) {
#pragma unroll
    for (int n = 0; n < kCount; ++n)
      bits[n] |=
          rules::bits_of_range(key_range(params, batch_index, pieces[n].head, pieces[n].row, index), pieces[n].key);
  }
  if (params.block_mask.blocks.data != nullptr) {
#pragma unroll
    for (int n = 0; n < kCount; ++n) bits[n] &= bits_of_block(params.block_mask, batch_index, pieces[n]);
  }
  if (kDense && params.mask_in_vectors) {
#pragma unroll
    for (int n = 0; n < kCount; ++n) bits[n] &= bits_of_bytes(params.mask, batch_index, pieces[n]);
  }
}

// The functions below see a bit's place as a number, made of its lane and of its position in the word. This one selects
// the positions that lack `digit`, a power of two.
__host__ __device__ constexpr uint32_t positions_without(int digit) { return ~0U / ((1U << digit) + 1); }

// Swaps one binary digit of the lane with one of the position.
template <int kOfLane, int kOfPosition>
ANYATTN_DEVICE uint32_t swap_across_lanes(uint32_t word) {
  const bool is_upper = (lane_index() & kOfLane) != 0;
  const uint32_t kept = is_upper ? ~positions_without(kOfPosition) : positions_without(kOfPosition);
  const uint32_t other = __shfl_xor_sync(kWholeWarp, word, kOfLane);
  return (word & kept) | (__funnelshift_l(other, other, is_upper ? -kOfPosition : kOfPosition) & ~kept);
}

// Swaps a binary digit of the position with the next higher one.
template <int kDigit>
ANYATTN_DEVICE uint32_t swap_in_word(uint32_t word) {
  const uint32_t moved = (word ^ word >> kDigit) & ~positions_without(kDigit) & positions_without(2 * kDigit);
  return word ^ moved ^ moved << kDigit;
}

// Each 16 rows by 64 columns of a fragment are 64 pieces, of which a lane reads two. Where queries run down, it takes a
// quarter of each of its own two rows. Otherwise it takes one query of each 32.
template <class Place>
ANYATTN_DEVICE MaskPiece piece_of_lane(const Place& patch, int block, int first_column, int half) {
  const int lane = lane_index();
  const int across = patch.first_across + first_column;
  if constexpr (Place::kQueriesDown) {
    const int r = 2 * block + half;
    return piece_at(patch.params, patch.sequence, patch.head_index(r), patch.down(r), across + lane % 4 * 16);
  } else {
    const int query = across + 32 * half + lane / 8 * 8 + lane_column() + lane / 4 % 2;
    return piece_at(patch.params, patch.sequence, patch.head.index, query, patch.first_down + 16 * block);
  }
}

// Clears the elements of `visible` that read_pieces hides. The whole warp calls this.
template <class Tile, class Place>
ANYATTN_DEVICE void keep_visible_pieces(ElementBits<Tile>& visible, const Place& patch) {
  static_assert(!Place::kQueriesDown || Tile::kColumns % MaskPiece::kKeys == 0);
  if (__builtin_expect(!patch.tile.masked, 1) || !patch.params.has_mask_pieces) return;
  constexpr int kCount = Place::kQueriesDown ? (Tile::kColumns + 63) / 64 * 2 : (Tile::kColumns + 31) / 32;
#pragma unroll
  for (int block = 0; block < Tile::kRows / 16; ++block) {
    MaskPiece pieces[kCount];
    uint32_t bits[kCount];
#pragma unroll
    for (int n = 0; n < kCount; ++n) pieces[n] = piece_of_lane(patch, block, n / 2 * 64, n % 2);
    read_pieces<true>(patch.params, patch.sequence.batch_index, pieces, bits);
    uint32_t words[2] = {};
#pragma unroll
    for (int n = 0; n < kCount; n += 2) {
      const uint32_t word = __byte_perm(bits[n], bits[min(n + 1, kCount - 1)], 0x5410);
      words[n / 2] = Place::kQueriesDown
                         ? swap_in_word<2>(swap_in_word<4>(swap_across_lanes<1, 2>(swap_across_lanes<2, 4>(word))))
                         : swap_across_lanes<4, 1>(swap_across_lanes<8, 2>(swap_across_lanes<16, 4>(word)));
    }
    // The lane's two rows now lie in the halves of each word, or in alternate bytes.
    visible.rows[2 * block] &= __byte_perm(words[0], words[1], Place::kQueriesDown ? 0x5410 : 0x6420);
    visible.rows[2 * block + 1] &= __byte_perm(words[0], words[1], Place::kQueriesDown ? 0x7632 : 0x7531);
  }
}

}  // namespace anyattn::cuda
