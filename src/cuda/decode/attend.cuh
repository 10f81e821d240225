// Decode: a few folded rows against a long run of keys, so the limit is reading K and V, once. A block streams its
// split through two buffers, and its warps take 16 keys at a time, each with a softmax of its own.
#pragma once

#include "cuda/decode/combine.cuh"
#include "cuda/instance.hpp"
#include "cuda/sm80/product.cuh"
#include "cuda/tile/walk.cuh"

namespace anyattn::cuda::decode {

// A Patch of 16 folded rows.
template <class T>
struct FoldedPatch {
  using Element = T;
  static constexpr bool kQueriesDown = true;

  const Params& params;
  const Sequence& sequence;
  const FoldedRow (&rows)[2];
  int first_key;
  Step step;

  ANYATTN_DEVICE int head(int r) const { return rows[r].head; }
  ANYATTN_DEVICE int query(int r, int) const { return rows[r].query; }
  ANYATTN_DEVICE int key(int, int c) const { return first_key + lane_column() + column_step(c); }
};

// Where a row of out is too wide for one warp's registers, all four take the same rows and keys, and a quarter of it.
// The code for an unaligned cache would slow the others, so only instances with kUnaligned have it.
template <class T, int kDim, int kKeys, bool kUnaligned = false>
struct Attend {
  static constexpr int kWarps = 4;
  static constexpr int kThreads = 32 * kWarps;
  static constexpr int kBlocksPerSm = 2;
  static constexpr bool kStartsEarly = true;
  static constexpr bool kWide = kDim > 256;
  static constexpr int kMostRows = kWide ? 16 : 16 * kWarps;
  static constexpr int kWarpColumns = kWide ? 128 : kDim;
  static constexpr Tiling kTiling{format_of(T{}), kDim, kMostRows, kKeys, Variant::general};

  using Out = Fragment<16, kWarpColumns>;
  using KeyTile = sm80::SharedTile<T, kKeys, kDim, kIsF32<T> ? sm80::Banks::padded : sm80::Banks::swizzled>;

  struct Stream {
    sm80::SharedTile<T, kMostRows, kDim> q;
    KeyTile k[2], v[2];
  };

  struct Results {
    sm80::SharedTile<F32, kMostRows, kWide ? kWarps * kWarpColumns : kDim> values;
    RowTotal totals[kMostRows];
  };

  union Shared {
    Stream stream;
    Results results;
  };

  const Params& params;
  const Sharing& sharing;
  const Sequence& sequence;
  Split split;
  int item;
  int kv_head;
  int warp;

  ANYATTN_DEVICE static void run(const Params& params, const Sharing& sharing) {
    ptx::let_next_kernel_start();
    const int row_tile = blockIdx.x % sharing.row_tiles;
    const int kv_head = blockIdx.x / sharing.row_tiles % params.kv_heads;
    const int item = blockIdx.x / sharing.row_tiles / params.kv_heads;
    const bool even = sharing.splits == nullptr;
    const int each = sharing.items / params.batch;
    Split split{item / each, item % each, 0, 0};
    await_lengths(params);
    if (!even) split = sharing.splits[item];
    const Sequence sequence = sequence_of(params, split.entry, split.bad_offsets != 0);
    if (even) split.count = even_split_count(params, sharing, sequence);
    ptx::await_earlier_kernels();
    if (split.index >= split.count) return;

    const Attend block{params, sharing, sequence, split, item, kv_head, warp_index()};
    for (int row = row_tile * block.tile_rows(); row < folded_rows(params, sequence);
         row += sharing.row_tiles * block.tile_rows())
      block.attend(row);
  }

  ANYATTN_DEVICE int tile_rows() const { return 16 * sharing.row_warps; }
  ANYATTN_DEVICE int key_warps() const { return kWide ? 1 : kWarps / sharing.row_warps; }
  ANYATTN_DEVICE int warp_row() const { return kWide ? 0 : 16 * (warp & (sharing.row_warps - 1)); }
  ANYATTN_DEVICE int warp_key() const { return kWide ? 0 : 16 * (warp / sharing.row_warps); }
  ANYATTN_DEVICE int warp_column() const { return kWide ? warp * kWarpColumns : 0; }

  ANYATTN_DEVICE void attend(int first_row) const {
    Stream& stream = shared_storage<Shared>().stream;
    const int head = kv_head * params.group_size.value;  // where there are cells, all heads share them
    Walk<Side::keys, kKeys, true> walk(sequence, {0, sequence.band.rows});
    walk.keep_part(split.index, split.count);
    const auto fetch_next = [&](int stage) {
      const Step step = walk.next(params, sequence, head);
      if (step) {
        fetch_keys(stream.k[stage], params.k, step.first, params.head_dim, params.unaligned_k);
        if (!sharing.v_within_k)
          fetch_keys(stream.v[stage], params.v, step.first, params.value_dim, params.unaligned_v);
      }
      ptx::end_copy_group();
      return step;
    };

    fetch_queries(first_row);
    Step step = fetch_next(0);
    Step next = fetch_next(1);
    // While the first keys are on their way, the splits share out the check of the sequence's pages.
    const bool saw_bad_page =
        is_paged(params) && params.bad.pages == nullptr &&
        scan_pages(params, sequence, split.index * kThreads + threadIdx.x, split.count * kThreads);
    const int lane_first = first_row + warp_row() + lane_row();
    const FoldedRow rows[2] = {{params, kv_head, lane_first}, {params, kv_head, lane_first + row_step(1)}};
    Softmax<16> softmax(1);
    Out out{};
    for (int stage = 0; step; stage ^= 1) {
      ptx::wait_for_copy_groups_but<1>();
      __syncthreads();
      step.masked |= params.mask.data != nullptr && params.cells.data == nullptr;
#pragma unroll 1
      for (int key = warp_key(); key < kKeys; key += 16 * key_warps()) {
        const FoldedPatch<T> patch{params, sequence, rows, step.first + key, step};
        Fragment<16, 16> scores{};
        sm80::multiply_add<T>(scores, rows_of(stream.q, warp_row()), rows_of(stream.k[stage], key));
        finish_scores<true>(scores, patch);
        softmax.weigh(scores, [&](const auto& corrections) { out.scale_rows(corrections); });
        drop_weights<true>(scores, patch);
        const auto& values = sharing.v_within_k ? stream.k[stage] : stream.v[stage];
        sm80::multiply_add<T>(out, sm80::in_registers<T>(scores),
                              columns_of(values.template rows_from<16>(key), warp_column()));
      }
      __syncthreads();
      step = next;
      next = fetch_next(stage);
    }
    ptx::wait_for_copies();
    write(softmax, out, first_row, __syncthreads_or(saw_bad_page) != 0);
    __syncthreads();
  }

  ANYATTN_DEVICE void fetch_keys(KeyTile& tile, const Matrix& matrix, int first, int columns,
                                 const UnalignedRows& layout) const {
    if constexpr (!kWide && !kUnaligned) {
      if (!is_paged(params)) return tile.template fetch_keys<kThreads>(matrix, sequence, kv_head, first, 0, columns);
    }
    tile.template gather_keys<kThreads>(params, matrix, sequence, kv_head, first, 0, columns,
                                        kUnaligned ? layout : UnalignedRows{});
  }

  ANYATTN_DEVICE void fetch_queries(int first_row) const {
    shared_storage<Shared>().stream.q.template gather<kThreads>(
        static_cast<const T*>(params.q.data), params.head_dim, [&](int index) {
          const FoldedRow row(params, kv_head, first_row + index);
          return index < tile_rows() && row.query < sequence.band.rows
                     ? query_rows<T>(params.q, sequence, row.head, 0).from(row.query).data
                     : nullptr;
        });
  }

  // Combines the warps' results, into out or into this split's partial. A sum of NaN makes the whole row NaN.
  ANYATTN_DEVICE void write(const Softmax<16>& softmax, const Out& out, int first_row, bool is_bad) const {
    Results& results = shared_storage<Shared>().results;
    const int own_row = kWide ? 0 : 16 * warp;
    results.values.store(out, own_row, warp_column());
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      RowTotal total = softmax.total(r);
      if (is_bad) total.sum = __uint_as_float(kNanBits);
      if (lane_column() == 0 && warp_column() == 0) results.totals[own_row + lane_row() + row_step(r)] = total;
    }
    __syncthreads();
    for (int index = warp; index < tile_rows() && first_row + index < folded_rows(params, sequence); index += kWarps) {
      const Parts<kWide ? 1 : kWarps> parts{results.totals + index, tile_rows(), results.values.at[index],
                                            tile_rows() * int{sizeof results.values.at[0] / sizeof(float)},
                                            key_warps()};
      if (split.count == 1) {
        finish_row<T>(params, sequence, {params, kv_head, first_row + index}, parts);
        continue;
      }
      const int64_t place = partial_index(params, sharing, item, kv_head, first_row + index);
      for (int column = 4 * lane_index(); column < params.value_dim; column += 4 * 32) {
        const Partial partial = parts.combined(column);
        store_four(sharing.partial_values + place * params.value_dim + column, partial.values);
        if (column == 0) reinterpret_cast<RowTotal*>(sharing.partial_totals)[place] = partial.total;
      }
    }
  }
};

}  // namespace anyattn::cuda::decode
