// Every family's tile scheduler finds the work tile at an index of a Schedule in this way.
#pragma once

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

ANYATTN_DEVICE int batch_index_of_slot(const Params& params, const Integers& offsets, int slot, int tile_size) {
  int lo = -1;
  int hi = params.batch;
  while (lo < hi) {
    const int middle = lo + (hi - lo + 1) / 2;
    if (first_slot(middle, read(offsets, middle), tile_size) <= slot) {
      lo = middle;
    } else {
      hi = middle - 1;
    }
  }
  return lo;
}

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
  int batch_index = varlen ? batch_index_of_slot(params, offsets, tile, kTileSize) : pair.quotient;
  if (varlen && bad_offsets) batch_index = -1;
  const Sequence sequence = sequence_of(params, batch_index, bad_offsets);
  if (varlen) tile -= first_slot(batch_index, kQueries ? sequence.q_begin : sequence.kv_begin, kTileSize);
  const int span = kQueries ? sequence.q_span : sequence.kv_span;
  const bool idle = tile >= (span + kTileSize - 1) / kTileSize;
  const int kv_head = divide(pair.remainder, kQueries ? params.group_size : params.group_parts).quotient;
  return {sequence, pair.remainder, kv_head, idle ? 0 : tile * kTileSize, idle};
}

// The whole warp calls this.
template <Side kSide, int kTileSize>
ANYATTN_DEVICE WorkTile find_work_tile(const Params& params, const Schedule& schedule, unsigned index) {
  return find_work_tile<kSide, kTileSize>(params, schedule, index, has_bad_offsets(params));
}

// Under programmatic dependent launch, a kernel must wait before it finds its work tile only if that reads memory.
ANYATTN_DEVICE void wait_for_lengths(const Params& params) {
  if (params.has_device_lengths) ptx::wait_for_earlier_kernels();
}

template <Side kSide, int kTileSize>
ANYATTN_DEVICE WorkTile find_work_tile_and_wait(const Params& params, const Schedule& schedule, unsigned index) {
  wait_for_lengths(params);
  const WorkTile work = find_work_tile<kSide, kTileSize>(params, schedule, index);
  ptx::wait_for_earlier_kernels();
  return work;
}

}  // namespace anyattn::cuda
