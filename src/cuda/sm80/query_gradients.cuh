// The gradients that need no atomics when a block keeps the queries: deterministic dq, and dbias. Both rebuild the
// scores, for any head dims and options, and favour generality over speed.
#pragma once

#include "cuda/instance.hpp"
#include "cuda/sm80/product.cuh"
#include "cuda/tile/score_gradients.cuh"
#include "cuda/tile/store.cuh"
#include "cuda/tile/walk.cuh"

namespace anyattn::cuda::sm80 {

template <class T>
struct StreamedScores {
  static constexpr int kDim = 256 / sizeof(T);
  static constexpr int kSize = 64;
  static constexpr int kThreads = 128;
  static constexpr int kBlocksPerSm = 2;
  static constexpr Tiling kTiling{format_of(T{}), kDim, kSize, kSize, Variant::streamed};

  using Tile = Fragment<16, kSize>;

  struct Shared {
    SharedTile<T, kSize, kDim> q, d_out, k, v;
  };

  // Each warp's 16 rows of one tile. Chunk `last` of k is left in shared memory.
  template <GradientOf kOf>
  ANYATTN_DEVICE static Tile gradients_of(const Params& params, const Sequence& sequence, int head, int first_query,
                                          Step keys, int last) {
    Shared& shared = shared_storage<Shared>();
    const int kv_head = divide(head, params.group_size).quotient;
    const int warp_row = 16 * warp_index();
    const int chunks = (max(params.head_dim, params.value_dim) + kDim - 1) / kDim;
    const LaneRowTerms terms(params, sequence, head, first_query + warp_row);
    Tile scores{};
    Tile gradients{};
    for (int turn = 1; turn <= chunks; ++turn) {
      const int column = (last + turn) % chunks * kDim;
      __syncthreads();
      shared.q.template fetch<kThreads>(
          query_rows<T>(params.q, sequence, head, params.head_dim).from(first_query, column));
      shared.d_out.template fetch<kThreads>(
          query_rows<T>(params.d_out, sequence, head, params.value_dim).from(first_query, column));
      shared.k.template fetch_keys<kThreads>(params.k, sequence, kv_head, keys.first, column, params.head_dim);
      shared.v.template fetch_keys<kThreads>(params.v, sequence, kv_head, keys.first, column, params.value_dim);
      finish_fetches();
      multiply_add<T>(scores, rows_of(shared.q, warp_row), rows_of(shared.k));
      multiply_add<T>(gradients, rows_of(shared.d_out, warp_row), rows_of(shared.v));
    }
    const Patch<T, Side::queries> patch{params, sequence, head, first_query + warp_row, keys.first, keys};
    score_gradients<true, kOf>(scores, gradients, patch, terms);
    return gradients;
  }
};

// blockIdx.y picks a chunk of dq's columns.
template <class T>
struct OrderedDq : StreamedScores<T> {
  using Base = StreamedScores<T>;

  ANYATTN_DEVICE static void run(const Params& params, const Schedule& schedule) {
    const Work work = locate<Side::queries, Base::kSize>(params, schedule, blockIdx.x);
    if (work.idle) return;
    const Sequence& sequence = work.sequence;
    Fragment<16, Base::kDim> dq{};
    Walk<Side::keys, Base::kSize, true> walk(sequence, {work.first, work.first + Base::kSize});
    while (const Step step = walk.next(params, sequence, work.head)) {
      const auto gradients = Base::template gradients_of<GradientOf::scaled_product>(params, sequence, work.head,
                                                                                     work.first, step, blockIdx.y);
      multiply_add<T>(dq, in_registers<T>(gradients), columns_of(shared_storage<typename Base::Shared>().k));
    }
    dq.scale(params.scale);
    store_rows(query_rows<T>(params.dq, sequence, work.head, params.head_dim)
                   .from(work.first + 16 * warp_index(), blockIdx.y * Base::kDim),
               dq);
  }
};

// A block owns one tile of dbias, and visits in order every tile of scores that it is broadcast to.
template <class T>
struct BiasGradient : StreamedScores<T> {
  using Base = StreamedScores<T>;
  static constexpr int kSize = Base::kSize;

  ANYATTN_DEVICE static void run(const Params& params, const BiasExtent& extent) {
    // Along each axis: the block's own indices, or all of them where the bias has only one.
    unsigned index = blockIdx.x;
    const auto take = [&](int own_extent, int full_extent, int size) {
      const unsigned count = (own_extent + size - 1) / size;
      const int first = index % count * size;
      index /= count;
      return rules::Range{first, own_extent == 1 ? full_extent : first + size};
    };
    const rules::Range keys = take(extent.keys, params.kv_len, kSize);
    const rules::Range queries = take(extent.queries, params.q_len, kSize);
    const rules::Range heads = take(extent.heads, params.heads, 1);
    const rules::Range entries = take(extent.batch, params.batch, 1);

    typename Base::Tile sum{};
    for (int entry = entries.lo; entry < entries.hi; ++entry) {
      const Sequence sequence = sequence_of(params, entry, false);
      if (sequence.is_bad()) sum.fill(__uint_as_float(kNanBits));
      for (int head = heads.lo; head < heads.hi; ++head) {
        for (int query = queries.lo; query < queries.hi; query += kSize)
          add_row_of_tiles(sum, params, sequence, head, query, keys);
      }
    }
    write(sum, params, extent, index_of(params.dbias, entries.lo, heads.lo, queries.lo, keys.lo),
          min(extent.queries - queries.lo, kSize), min(extent.keys - keys.lo, kSize));
  }

  ANYATTN_DEVICE static void add_row_of_tiles(typename Base::Tile& sum, const Params& params, const Sequence& sequence,
                                              int head, int query, rules::Range keys) {
    const rules::Range rows{query, query + kSize};
    const rules::Range seen = rules::tiles_touching(rules::keys_of_any_row(sequence.band, rows), kSize);
    const int rows_left = sequence.band.rows - query - 16 * warp_index() - lane_row();
    for (int key = max(keys.lo, seen.lo * kSize); key < min(keys.hi, seen.hi * kSize); key += kSize) {
      const unsigned flags = cell_flags(params.cells, sequence, head, rows, {key, key + kSize});
      if ((flags & Cells::kSomeVisible) == 0) continue;
      const auto gradients = Base::template gradients_of<GradientOf::bias>(
          params, sequence, head, query, {key, true, (flags & Cells::kSomeMasked) != 0}, 0);
      sum.each([&](float& value, int r, int c) { value += row_step(r) < rows_left ? gradients(r, c) : 0; });
    }
  }

  // Folds the tile along the axes on which the bias is broadcast, and writes the `rows` x `columns` that remain.
  ANYATTN_DEVICE static void write(const typename Base::Tile& sum, const Params& params, const BiasExtent& extent,
                                   int64_t corner, int rows, int columns) {
    auto& tile = shared_storage<SharedTile<F32, kSize, kSize>>();
    __syncthreads();
    tile.store(sum, 16 * warp_index(), 0);
    __syncthreads();
    for (int index = threadIdx.x; index < rows * columns; index += Base::kThreads) {
      const int row = index / columns;
      const int column = index % columns;
      float total = 0;
      for (int down = 0; down < (extent.queries == 1 ? kSize : 1); ++down) {
        float line = 0;
        for (int across = 0; across < (extent.keys == 1 ? kSize : 1); ++across)
          line += tile.at[row + down][column + across];
        total += line;
      }
      store_from_float(params.dbias.data, params.dbias.dtype, corner + index_of(params.dbias, 0, 0, row, column),
                       total);
    }
  }
};

}  // namespace anyattn::cuda::sm80
