// dQ and the gradients of the biases need no atomics when a block holds the queries. These kernels rebuild the scores,
// for any head dims and options, and favour generality over speed.
#pragma once

#include "cuda/instance.hpp"
#include "cuda/sm80/gemm.cuh"
#include "cuda/tile/iterator.cuh"
#include "cuda/tile/score_gradients.cuh"
#include "cuda/tile/store.cuh"

namespace anyattn::cuda::sm80 {

template <class T, int kColumns, Variant kVariant>
struct ChunkedScores {
  static constexpr int kDim = kColumns;
  static constexpr int kSize = 64;
  static constexpr int kThreads = 128;
  static constexpr int kBlocksPerSm = kVariant == Variant::chunked ? 2 : 3;
  static constexpr Tiling kTiling{format_of(T{}), kDim, kDim, kSize, kSize, kVariant, true};

  using Tile = Fragment<16, kSize>;

  struct Shared {
    SharedTile<T, kSize, kDim> q, d_out, k, v;
  };
  static_assert(sizeof(Shared) >= sizeof(SharedTile<F32, kSize, kSize>));

  // Gives each warp its 16 rows of one tile of dS. Chunk `last` of K is left in shared memory.
  template <GradientOf kOf>
  ANYATTN_DEVICE static Tile gradients_of(const Params& params, const Sequence& sequence, int head, int first_query,
                                          VisibleTile keys, int last) {
    Shared& shared = shared_storage<Shared>();
    const int kv_head = divide(head, params.group_size).quotient;
    const int warp_row = 16 * warp_index();
    const int chunks = kVariant == Variant::chunked ? (max(params.head_dim, params.value_dim) + kDim - 1) / kDim : 1;
    const LaneRowStats stats(params, sequence, head, first_query + warp_row);
    const Patch<T, Side::queries> patch{params,     sequence, head_of(params, sequence, head), first_query + warp_row,
                                        keys.first, keys};
    const auto mask = read_mask<Tile>(patch);
    Tile s{};
    Tile ds{};
    for (int turn = 1; turn <= chunks; ++turn) {
      const int column = (last + turn) % chunks * kDim;
      __syncthreads();
      shared.q.template fetch<kThreads>(
          query_rows<T>(params.q, sequence, head, params.head_dim).from(first_query, column));
      shared.d_out.template fetch<kThreads>(
          query_rows<T>(params.d_out, sequence, head, params.value_dim).from(first_query, column));
      shared.k.template fetch_kv<kThreads>(params.k, sequence, kv_head, keys.first, column, params.head_dim);
      shared.v.template fetch_kv<kThreads>(params.v, sequence, kv_head, keys.first, column, params.value_dim);
      finish_fetches();
      gemm<T>(s, rows_of(shared.q, warp_row), rows_of(shared.k));       // S += Q K^T
      gemm<T>(ds, rows_of(shared.d_out, warp_row), rows_of(shared.v));  // dP += dO V^T
    }
    score_gradients<Variant::general, kOf>(s, ds, patch, mask, stats);
    return ds;
  }
};

// blockIdx.y picks a chunk of dq's columns.
template <class T, int kColumns>
struct SeparateDq : ChunkedScores<T, kColumns, Variant::chunked> {
  using Base = ChunkedScores<T, kColumns, Variant::chunked>;

  ANYATTN_DEVICE static void run(const Params& params, const Schedule& schedule) {
    const WorkTile work = find_work_tile<Side::queries>(params, schedule);
    if (work.idle) return;
    const Sequence& sequence = work.sequence;
    Fragment<16, Base::kDim> dq{};
    TileIterator<Side::keys, Base::kSize, true> tiles(sequence, {work.first, work.first + Base::kSize});
    while (const VisibleTile tile = tiles.next(params, sequence, work.head)) {
      const auto ds = Base::template gradients_of<GradientOf::scaled_product>(params, sequence, work.head, work.first,
                                                                              tile, blockIdx.y);
      gemm<T>(dq, in_registers<T>(ds), columns_of(shared_storage<typename Base::Shared>().k));  // dQ += dS K
    }
    dq.scale(params.scale);
    store_rows(query_rows<T>(params.dq, sequence, work.head, params.head_dim)
                   .from(work.first + 16 * warp_index(), blockIdx.y * Base::kDim),
               dq);
  }
};

// blockIdx.x picks a head, and gridDim.y blocks share its tiles of queries. Each warp has a part of the sums to itself.
template <class T>
struct RelativeBiasGradient : ChunkedScores<T, 64, Variant::chunked> {
  using Base = ChunkedScores<T, 64, Variant::chunked>;
  static_assert(Base::kThreads == 32 * RelativeSums::kWarps);

  // The schedule has no tail.
  ANYATTN_DEVICE static void run(const Params& params, const Schedule& schedule) {
    const bool bad_offsets = has_bad_offsets(params);
    for (unsigned own = blockIdx.y; own < schedule.count / gridDim.x; own += gridDim.y) {
      const Quotient place = divide(own, schedule.tiles);
      const unsigned index = (place.quotient * gridDim.x + blockIdx.x) * schedule.tiles.value + place.remainder;
      const WorkTile work = find_work_tile<Side::queries>(params, schedule, index, bad_offsets);
      if (!work.idle) add_row_of_tiles(params, work);
    }
  }

  ANYATTN_DEVICE static void add_row_of_tiles(const Params& params, const WorkTile& work) {
    const Sequence& sequence = work.sequence;
    const Head head = head_of<false>(params, sequence, work.head);
    const int rows_left = sequence.band.rows - work.first - 16 * warp_index() - lane_row();
    TileIterator<Side::keys, Base::kSize, true> tiles(sequence, {work.first, work.first + Base::kSize});
    while (const VisibleTile tile = tiles.next(params, sequence, work.head)) {
      auto ds = Base::template gradients_of<GradientOf::bias>(params, sequence, work.head, work.first, tile, 0);
      ds.each([&](float& value, int r, int) { value = row_step(r) < rows_left ? value : 0; });
      RelativeTile<typename Base::Tile, true>(params, head, work.first + 16 * warp_index(), tile.first)
          .add_gradient(ds, params, blockIdx.y * RelativeSums::kWarps + warp_index());
    }
  }
};

// A block owns one tile of dbias, and visits in order every tile of scores that it is broadcast to. Where
// gridDim.y blocks share those, each writes a partial result, as head (head * gridDim.y + blockIdx.y).
template <class T, int kColumns, Variant kVariant>
struct BiasGradient : ChunkedScores<T, kColumns, kVariant> {
  using Base = ChunkedScores<T, kColumns, kVariant>;
  static constexpr int kSize = Base::kSize;

  ANYATTN_DEVICE static void run(const Params& params, const BiasExtent& extent) {
    // Along each axis, the block takes its own indices, or all of them where the bias has only one.
    unsigned index = blockIdx.x;
    const auto take = [&](int bias_extent, int full_extent, int size) {
      const unsigned count = (bias_extent + size - 1) / size;
      const int first = index % count * size;
      index /= count;
      return rules::Range{first, bias_extent == 1 ? full_extent : first + size};
    };
    const rules::Range keys = take(extent.keys, params.kv_len, kSize);
    const rules::Range queries = take(extent.queries, params.q_len, kSize);
    const rules::Range heads = take(extent.heads, params.heads, 1);
    const rules::Range batch_indices = take(extent.batch, params.batch, 1);

    const int query_tiles = (queries.hi - queries.lo + kSize - 1) / kSize;
    const int64_t in_sequence = int64_t{heads.hi - heads.lo} * query_tiles;
    const int64_t terms = (batch_indices.hi - batch_indices.lo) * in_sequence;
    const int64_t share = (terms + gridDim.y - 1) / gridDim.y;
    const int64_t first = blockIdx.y * share;
    int64_t left = min(share, terms - first);
    int batch_index = batch_indices.lo + (terms == 0 ? 0 : first / in_sequence);
    int head = heads.lo + (terms == 0 ? 0 : first % in_sequence / query_tiles);
    int query = queries.lo + (terms == 0 ? 0 : first % query_tiles * kSize);

    // Without queries there are no terms, but a bad sequence still gives NaN.
    typename Base::Tile sum{};
    for (; batch_index < batch_indices.hi && (left > 0 || terms == 0); ++batch_index, head = heads.lo) {
      const Sequence sequence = sequence_of(params, batch_index, false);
      if (sequence.is_bad()) sum.fill(__uint_as_float(kNanBits));
      for (; head < heads.hi && left > 0; ++head, query = queries.lo) {
        for (; query < queries.hi && left > 0; query += kSize, --left)
          add_row_of_tiles(sum, params, sequence, head, query, keys);
      }
    }
    write(sum, params, extent,
          index_of(params.dbias, batch_indices.lo, heads.lo * gridDim.y + blockIdx.y, queries.lo, keys.lo),
          min(extent.queries - queries.lo, kSize), min(extent.keys - keys.lo, kSize));
  }

  ANYATTN_DEVICE static void add_row_of_tiles(typename Base::Tile& sum, const Params& params, const Sequence& sequence,
                                              int head, int query, rules::Range keys) {
    const rules::Range rows{query, query + kSize};
    const rules::Range seen = rules::tiles_touching(rules::keys_of_any_row(sequence.band, rows), kSize);
    const int rows_left = sequence.band.rows - query - 16 * warp_index() - lane_row();
    for (int key = max(keys.lo, seen.lo * kSize); key < min(keys.hi, seen.hi * kSize); key += kSize) {
      const unsigned flags = tile_mask_flags(params, sequence, head, rows, {key, key + kSize});
      if ((flags & rules::kSomeVisible) == 0) continue;
      const auto ds = Base::template gradients_of<GradientOf::bias>(params, sequence, head, query,
                                                                    {key, true, (flags & rules::kSomeMasked) != 0}, 0);
      sum.each([&](float& value, int r, int c) { value += row_step(r) < rows_left ? ds(r, c) : 0; });
    }
  }

  // Sums the tile along the axes on which the bias is broadcast, and writes the `rows` x `columns` that remain.
  ANYATTN_DEVICE static void write(const typename Base::Tile& sum, const Params& params, const BiasExtent& extent,
                                   int64_t corner, int rows, int columns) {
    auto& tile = shared_storage<SharedTile<F32, kSize, kSize>>();
    __syncthreads();
    tile.store(sum, 16 * warp_index(), 0);
    __syncthreads();
    const auto total_at = [&](int row, int column) {
      float total = 0;
      for (int down = 0; down < (extent.queries == 1 ? kSize : 1); ++down) {
        float row_sum = 0;
        for (int across = 0; across < (extent.keys == 1 ? kSize : 1); ++across)
          row_sum += tile.at[row + down][column + across];
        total += row_sum;
      }
      return total;
    };
    const int column = threadIdx.x % kSize;
    if (column >= columns) return;
    const bool is_broadcast = extent.queries == 1 || extent.keys == 1;
    for (int row = threadIdx.x / kSize; row < rows; row += Base::kThreads / kSize) {
      store_from_float(params.dbias.data, params.dbias.dtype, corner + index_of(params.dbias, 0, 0, row, column),
                       is_broadcast ? total_at(row, column) : tile.at[row][column]);
    }
  }
};

}  // namespace anyattn::cuda::sm80
