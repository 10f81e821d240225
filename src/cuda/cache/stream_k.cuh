// Stream-K lays a batch's work tiles end to end, by their cost, and gives each block of a set of heads an equal
// *share*. A tile that crosses the end of a share is split there. Every block finds its own share from the lengths on
// the device, so no kernel has to come first.
#pragma once

#include "cuda/cache/arguments.hpp"
#include "cuda/tile/scheduler.cuh"

namespace anyattn::cuda::cache {

// A Piece is a work tile with the part of its keys that one block takes, as fractions of them all.
struct Piece {
  WorkTile work;
  float from, to;
};

// `Body` gives log2_row_warps(params, queries), by which a tile with more queries costs more. The whole
// block calls each function.
template <class Body>
class StreamK {
 public:
  ANYATTN_DEVICE void begin(const Params& params, const Arguments& arguments) {
    const bool bad_offsets = has_bad_offsets(params);
    // The rows outside every varlen sequence need zeros.
    const int gap = params.cu_seqlens_q.data != nullptr ? 1 : 0;
    const int run = (params.batch + 2 * gap + kThreads - 1) / kThreads;
    const int first = static_cast<int>(threadIdx.x) * run - gap;
    int64_t own = 0;
    int most_queries = 0;
#pragma unroll 1
    for (int index = first; index < min(first + run, params.batch + gap); ++index) {
      const Sequence sequence = sequence_of(params, index, bad_offsets);
      own += cost_of(params, arguments, sequence).total();
      most_queries = max(most_queries, min(sequence.q_span, static_cast<int>(arguments.schedule.tile_size.value)));
    }
    int64_t through_own = own;
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      const int64_t earlier = __shfl_up_sync(kWholeWarp, through_own, distance);
      if (lane_index() >= distance) through_own += earlier;
    }
    most_queries = ptx::warp_max(most_queries);
    if (lane_index() == 31) sums_[threadIdx.x / 32] = {through_own, most_queries};
    __syncthreads();
    int64_t total = 0;
#pragma unroll
    for (unsigned warp = 0; warp < kWarps; ++warp) {
      if (warp == threadIdx.x / 32) through_own += total;
      total += sums_[warp].cost;
      most_queries = max(most_queries, sums_[warp].most_queries);
    }

    const int shares = arguments.shares;
    const int64_t size = max(static_cast<int64_t>(static_cast<uint64_t>(total + shares - 1) / shares), +kLeastShare);
    const int64_t start = share(arguments) * size;
    if (threadIdx.x == 0) plan_ = {size, total, bad_offsets};
    if (threadIdx.x == 0 && start >= total) cursors_[0] = {total, 0, 0};
    if (through_own - own <= start && start < through_own) cursors_[0] = {through_own - own, first, 0};
    if (is_first_set(arguments) && static_cast<int>(threadIdx.x) < most_queries) split_row(arguments).parts = 0;
    if (blockIdx.x == 0 && threadIdx.x == 0) *arguments.split_row_count = most_queries * shares;
    __syncthreads();
  }

  // Gives the share's piece for a round, which is idle after the last. A barrier must come between rounds.
  ANYATTN_DEVICE Piece next(const Params& params, const Arguments& arguments, int round) {
    const auto [size, total, bad_offsets] = plan_;
    const int64_t start = share(arguments) * size, end = min(start + size, total);
    Cursor at = cursors_[round % 2];
    Piece piece{{.idle = true}};
    Sequence& sequence = piece.work.sequence;
    Cost cost;
    for (;; at = {at.position + cost.total(), at.batch_index + 1, 0}) {
      if (at.position >= end) return piece;
      sequence = sequence_of(params, at.batch_index, bad_offsets);
      cost = cost_of(params, arguments, sequence);
      if (at.tile < cost.tiles && at.position + cost.total() > start) break;
    }
    if (at.position < start && at.tile == 0) at.tile = quotient(start - at.position, cost.each);
    const int64_t position = at.position + int64_t{at.tile} * cost.each;
    if (position >= end) return piece;
    if (threadIdx.x == 0) cursors_[(round + 1) % 2] = {at.position, at.batch_index, at.tile + 1};

    const int first_share = quotient(position, size);
    const int splits = quotient(position + cost.each - 1, size) - first_share + 1;
    const int split = share(arguments) - first_share;
    const int first = at.tile * arguments.schedule.tile_size.value;
    // The next tile to be split begins at least splits - 1 shares later, so the parts of two never meet.
    const int first_part = 2 * first_share * arguments.most_queries;
    const int query = first + threadIdx.x;
    if (splits > 1 && split == 0 && is_first_set(arguments) && threadIdx.x < arguments.most_queries &&
        query < sequence.q_span) {
      split_row(arguments) = {sequence.batch_index, sequence.q_begin + query, first_part + (query - first) * splits,
                              splits};
    }
    const int head = divide(blockIdx.x, arguments.schedule.heads).remainder * params.packed_heads.value;
    const auto fraction = [&](int64_t place) {
      return __fdividef(static_cast<int>(min(max(place - position - kTileCost, int64_t{0}), int64_t{cost.each})),
                        cost.each - kTileCost);
    };
    return {{sequence,
             head,
             divide(head, params.group_size).quotient,
             first,
             static_cast<int16_t>(split),
             false,
             {static_cast<uint32_t>(splits)},
             first_part + split - first * splits},
            fraction(start),
            split + 1 == splits ? 2 : fraction(end)};
  }

 private:
  static constexpr int kThreads = 32 * kWarps;
  // Costs count the steps of single warps.
  static constexpr int kTileCost = 2 * kWarps;
  static constexpr int64_t kLeastShare = kWarps;

  struct Cost {
    int tiles, each;

    ANYATTN_DEVICE int64_t total() const { return int64_t{tiles} * each; }
  };

  struct Cursor {
    int64_t position;  // The sequence begins here.
    int batch_index, tile;
  };

  ANYATTN_DEVICE static Cost cost_of(const Params& params, const Arguments& arguments, const Sequence& sequence) {
    const Divisor& size = arguments.schedule.tile_size;
    const int steps = keys_of_longest_tile(sequence, size.value) / kKeys + 1;
    return {divide(sequence.q_span + size.value - 1, size).quotient,
            kTileCost + (steps << Body::log2_row_warps(params, min(sequence.band.rows, static_cast<int>(size.value))))};
  }

  ANYATTN_DEVICE static int quotient(uint64_t number, uint64_t divisor) { return number / divisor; }
  ANYATTN_DEVICE static int share(const Arguments& arguments) {
    return divide(blockIdx.x, arguments.schedule.heads).quotient;
  }
  ANYATTN_DEVICE static bool is_first_set(const Arguments& arguments) {
    return divide(blockIdx.x, arguments.schedule.heads).remainder == 0;
  }

  // Each share lists the rows of the tile that begins in it and ends in another. Thread n writes the nth.
  ANYATTN_DEVICE static SplitRow& split_row(const Arguments& arguments) {
    return arguments.split_rows[threadIdx.x * arguments.shares + share(arguments)];
  }

  struct {
    int64_t cost;
    int most_queries;
  } sums_[kWarps];
  struct {
    int64_t share_size, total;
    bool bad_offsets;
  } plan_;
  Cursor cursors_[2];
};

}  // namespace anyattn::cuda::cache
