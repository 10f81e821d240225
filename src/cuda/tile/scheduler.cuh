// Every family's tile scheduler finds the work tile at an index of a Schedule in this way.
#pragma once

#include "cuda/tile/fragment.cuh"
#include "cuda/tile/sequence.cuh"

namespace anyattn::cuda {

// A work tile is what one block holds while it iterates along the other side: some queries or keys of one head.
struct alignas(16) WorkTile {
  Sequence sequence;
  int head;  // This is a head of q; or, on the side of the keys, a part of a GQA group.
  int kv_head;
  int first;  // This is the tile's first row or key within the sequence.
  bool idle;  // A varlen batch has a few more slots than tiles.
};

// Giving each varlen sequence one spare slot lets its first slot follow from its offset alone, with no prefix sum.
ANYATTN_DEVICE int first_slot(int batch_index, int begin, int tile_size) { return begin / tile_size + batch_index + 1; }

// Finds the last sequence that begins at or before the slot. Each round of the search tries 32 sequences, one in each
// lane, so two rounds serve a batch of a thousand.
ANYATTN_DEVICE int batch_index_of_slot(const Params& params, const Integers& offsets, int length, int slot,
                                       int tile_size) {
  int found = -1;
#pragma unroll 1
  for (int shift = (31 - __clz(params.batch + 1)) / 5 * 5; shift >= 0; shift -= 5) {
    bool has_begun = lane_index() == 0;
    if (!has_begun && lane_index() <= (params.batch - found) >> shift) {
      const int tried = found + (lane_index() << shift);
      has_begun = first_slot(tried, rules::clamped(read(offsets, tried), 0, length), tile_size) <= slot;
    }
    found += (31 - __clz(static_cast<int>(__ballot_sync(kWholeWarp, has_begun)))) << shift;
  }
  return found;
}

// The whole warp calls this.
template <Side kSide, int kTileSize>
ANYATTN_DEVICE WorkTile find_work_tile(const Params& params, const Schedule& schedule, unsigned index,
                                       bool bad_offsets) {
  constexpr bool kQueries = kSide == Side::queries;
  const int into_tail = index - schedule.first_tail_pair * schedule.tiles.value;
  const bool in_tail = into_tail >= 0;
  const Quotient place = in_tail ? divide(into_tail, schedule.tail_pairs) : divide(index, schedule.tiles);
  const Quotient pair = divide(in_tail ? schedule.first_tail_pair + place.remainder : place.quotient, schedule.heads);
  int tile = in_tail ? place.quotient : place.remainder;
  if (schedule.last_tile_first) tile = schedule.tiles.value - 1 - tile;

  const Integers& offsets = kQueries ? params.cu_seqlens_q : params.cu_seqlens_k;
  const bool varlen = offsets.data != nullptr;
  // Searching even bad offsets is harmless, and spares the search a wait for the verdict.
  int batch_index = varlen
                        ? batch_index_of_slot(params, offsets, kQueries ? params.q_len : params.kv_len, tile, kTileSize)
                        : pair.quotient;
  if (varlen && bad_offsets) batch_index = -1;
  const Sequence sequence = sequence_of(params, batch_index, bad_offsets);
  if (varlen) tile -= first_slot(batch_index, kQueries ? sequence.q_begin : sequence.kv_begin, kTileSize);
  const int span = kQueries ? sequence.q_span : sequence.kv_span;
  const bool idle = tile >= (span + kTileSize - 1) / kTileSize;
  const int kv_head = divide(pair.remainder, kQueries ? params.group_size : params.group_parts).quotient;
  return {sequence, pair.remainder, kv_head, idle ? 0 : tile * kTileSize, idle};
}

// The whole block calls this, in a kernel that has a block for each work tile.
template <Side kSide, int kTileSize>
ANYATTN_DEVICE WorkTile find_work_tile(const Params& params, const Schedule& schedule) {
  return find_work_tile<kSide, kTileSize>(params, schedule, blockIdx.x, has_bad_offsets(params));
}

// Under programmatic dependent launch, a kernel must wait before it finds its work tile only if that reads memory.
ANYATTN_DEVICE void wait_for_lengths(const Params& params) {
  if (params.has_device_lengths) ptx::wait_for_earlier_kernels();
}

}  // namespace anyattn::cuda
