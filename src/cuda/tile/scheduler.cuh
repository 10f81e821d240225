// Every family's tile scheduler finds the work tile at an index of a Schedule in this way.
#pragma once

#include "cuda/tile/fragment.cuh"
#include "cuda/tile/sequence.cuh"

namespace anyattn::cuda {

// A work tile is what one block holds while it iterates along the other side: some keys of one head, or some queries of
// one head or of several packed ones.
struct alignas(16) WorkTile {
  Sequence sequence;
  int head;  // This is the first head of q; or, on the side of the keys, a part of a GQA group.
  int kv_head;
  int first;  // This is the tile's first row or key within the sequence.
  int16_t split;
  bool idle;  // A varlen batch has a few more slots than tiles, and a work list ends with idle ones.
  Divisor splits;
  int first_part;  // In forward, this split's part of the sequence's query i is row first_part + i * splits.
};

// Giving each varlen sequence one spare slot lets its first slot follow from its offset alone, with no prefix sum.
ANYATTN_DEVICE int first_slot(int batch_index, int begin, Divisor tile_size) {
  return divide(begin, tile_size).quotient + batch_index + 1;
}

// Finds the last sequence that begins at or before the slot. Each round of the search tries 32 sequences, one in each
// lane, so two rounds serve a batch of a thousand.
ANYATTN_DEVICE int batch_index_of_slot(const Params& params, const Integers& offsets, int length, int slot,
                                       Divisor tile_size) {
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

// The whole warp calls this. Only a kernel with kMayBeListed can follow a work list, which slows short kernels.
template <Side kSide, bool kMayBeListed = false>
ANYATTN_DEVICE WorkTile find_work_tile(const Params& params, const Schedule& schedule, unsigned index,
                                       bool bad_offsets) {
  constexpr bool kQueries = kSide == Side::queries;
  if (kMayBeListed && __builtin_expect(schedule.listed != nullptr, 0)) {
    const Quotient place = divide(index, schedule.heads);
    WorkTile work = schedule.listed[place.quotient];
    work.head = place.remainder * params.packed_heads.value;
    work.kv_head = divide(work.head, params.group_size).quotient;
    return work;
  }
  const int into_tail = index - schedule.first_tail_run * schedule.tiles.value;
  const bool in_tail = into_tail >= 0;
  const Divisor width = in_tail ? schedule.tail_runs : schedule.side_by_side;
  const Quotient across = divide(in_tail ? into_tail : index, width);
  const Quotient along = divide(across.quotient, schedule.tiles);
  const Quotient run =
      divide((in_tail ? schedule.first_tail_run : along.quotient * width.value) + across.remainder, schedule.splits);
  const Quotient pair = divide(run.quotient, schedule.heads);
  int tile = schedule.last_tile_first ? schedule.tiles.value - 1 - along.remainder : along.remainder;

  const Divisor size = schedule.tile_size;
  const Integers& offsets = kQueries ? params.cu_seqlens_q : params.cu_seqlens_k;
  const bool varlen = offsets.data != nullptr;
  // Searching even bad offsets is harmless, and spares the search a wait for the verdict.
  int batch_index = varlen ? batch_index_of_slot(params, offsets, kQueries ? params.q_len : params.kv_len, tile, size)
                           : pair.quotient;
  if (varlen && bad_offsets) batch_index = -1;
  const Sequence sequence = sequence_of(params, batch_index, bad_offsets);
  if (varlen) tile -= first_slot(batch_index, kQueries ? sequence.q_begin : sequence.kv_begin, size);
  const bool idle = int64_t{tile} * size.value >= (kQueries ? sequence.q_span : sequence.kv_span);
  const int head = kQueries ? pair.remainder * params.packed_heads.value : pair.remainder;
  const int kv_head = divide(head, kQueries ? params.group_size : params.group_parts).quotient;
  const unsigned first_row = varlen ? sequence.q_begin : static_cast<unsigned>(batch_index) * params.q_len;
  return {sequence,
          head,
          kv_head,
          idle ? 0 : tile * static_cast<int>(size.value),
          static_cast<int16_t>(run.remainder),
          idle,
          schedule.splits,
          static_cast<int>(first_row * schedule.splits.value + run.remainder)};
}

// The whole block calls this, in a kernel that has a block for each work tile.
template <Side kSide, bool kMayBeListed = false>
ANYATTN_DEVICE WorkTile find_work_tile(const Params& params, const Schedule& schedule) {
  const bool is_listed = kMayBeListed && schedule.listed != nullptr;
  return find_work_tile<kSide, kMayBeListed>(params, schedule, blockIdx.x, !is_listed && has_bad_offsets(params));
}

// Counts the keys of the sequence's first or last tile of `size` queries, whichever has more.
ANYATTN_DEVICE int keys_of_longest_tile(const Sequence& sequence, int size) {
  const auto from = [&](int row) {
    const rules::Range keys = rules::keys_of_any_row(sequence.band, {row, row + size});
    return max(keys.hi - keys.lo, 0);
  };
  return max(from(0), from(max(sequence.band.rows - size, 0)));
}

// Looks for bad pages where no earlier kernel has. The splits of a work tile share the search, and so do `count`
// threads of each, of which this is the `index`th. One split's NaN reaches the whole row.
ANYATTN_DEVICE bool finds_bad_page(const Params& params, const WorkTile& work, int index, int count) {
  return is_paged(params) && params.bad.sequences == nullptr &&
         scan_pages(params, work.sequence, count * work.split + index, count * work.splits.value);
}

// Under programmatic dependent launch, a kernel must wait before it finds its work tile only if that reads memory.
ANYATTN_DEVICE void wait_for_lengths(const Params& params) {
  if (params.has_device_lengths) ptx::wait_for_earlier_kernels();
}

}  // namespace anyattn::cuda
