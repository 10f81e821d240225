// Decode takes a few packed GQA rows against a long run of keys, so its limit is reading K and V, once. A block streams
// its split through two stages, and its warps take 16 keys at a time, each with an online softmax of its own.
#pragma once

#include <algorithm>

#include "cuda/decode/combine.cuh"
#include "cuda/instance.hpp"
#include "cuda/sm80/gemm.cuh"
#include "cuda/tile/iterator.cuh"

namespace anyattn::cuda::decode {

// Where a row of O is too wide for one warp's registers, as in MLA, all four warps take the same rows and keys, and a
// quarter of the columns each. The code for an unaligned cache would slow the other instances, so only those with
// kUnaligned have it.
template <class T, int kDim, int kKeys, bool kUnaligned = false>
struct Attend : DependentLaunch {
  static constexpr int kWarps = 4;
  static constexpr int kThreads = 32 * kWarps;
  static constexpr int kBlocksPerSm = 2;
  static constexpr bool kWide = kDim > (kIsF32<T> ? 128 : 256);
  static constexpr int kMostRows = kWide ? 16 : 16 * kWarps;
  static constexpr int kWarpColumns = kWide ? std::min(kDim, 512) / kWarps : kDim;
  static constexpr Tiling kTiling{format_of(T{}), kDim, kDim, kMostRows, kKeys, Variant::general};

  using Accumulator = Fragment<16, kWarpColumns>;
  using KeyTile = sm80::SharedTile<T, kKeys, kDim, kIsF32<T> ? sm80::Banks::padded : sm80::Banks::swizzled>;

  struct Inputs {
    sm80::SharedTile<T, kMostRows, kDim> q;
    KeyTile k[2], v[2];
  };

  struct Results {
    sm80::SharedTile<F32, kMostRows, kWide ? kWarps * kWarpColumns : kDim> values;
    SoftmaxState states[kMostRows];
  };

  union Shared {
    Inputs inputs;
    Results results;
  };

  struct FoundTile {
    VisibleTile tile;
    sm80::KeyPlace place;
  };

  const Params& params;
  const SplitKv& split_kv;
  const Sequence& sequence;
  Split split;
  int item;
  int kv_head;
  int warp;

  ANYATTN_DEVICE static void run(const Params& params, const SplitKv& split_kv) {
    const int row_tile = blockIdx.x % split_kv.row_tiles;
    const int kv_head = blockIdx.x / split_kv.row_tiles % params.kv_heads;
    const int item = blockIdx.x / split_kv.row_tiles / params.kv_heads;
    const bool even = split_kv.splits == nullptr;
    const int each = split_kv.items / params.batch;
    Split split{item / each, item % each, 0, 0};
    wait_for_lengths(params);
    if (!even) split = split_kv.splits[item];
    const Sequence sequence = sequence_of(params, split.batch_index, split.bad_offsets != 0);
    if (even) split.count = even_split_count(params, split_kv, sequence);
    // A block waits for earlier kernels just before its first fetch. It waits here instead if it will fetch nothing, or
    // if finding its tiles reads memory.
    const bool is_idle =
        split.index >= split.count || row_tile * 16 * split_kv.row_warps >= packed_gqa_rows(params, sequence);
    if (is_idle || is_paged(params) || params.tile_mask.data != nullptr) ptx::wait_for_earlier_kernels();
    if (is_idle) return;

    const Attend block{{}, params, split_kv, sequence, split, item, kv_head, warp_index()};
    for (int row = row_tile * block.tile_rows(); row < packed_gqa_rows(params, sequence);
         row += split_kv.row_tiles * block.tile_rows())
      block.attend(row);
  }

  ANYATTN_DEVICE int tile_rows() const { return 16 * split_kv.row_warps; }
  ANYATTN_DEVICE int key_warps() const { return kWide ? 1 : kWarps / split_kv.row_warps; }
  ANYATTN_DEVICE int warp_row() const { return kWide ? 0 : 16 * (warp & (split_kv.row_warps - 1)); }
  ANYATTN_DEVICE int warp_key() const { return kWide ? 0 : 16 * (warp / split_kv.row_warps); }
  ANYATTN_DEVICE int warp_column() const { return kWide ? warp * kWarpColumns : 0; }

  ANYATTN_DEVICE void attend(int first_row) const {
    Inputs& inputs = shared_storage<Shared>().inputs;
    const int head = kv_head * params.group_size.value;  // Where there is a tile mask, all heads share it.
    TileIterator<Side::keys, kKeys, true> tiles(params, sequence, head, {0, sequence.band.rows});
    tiles.keep_split(split.index, split.count);
    // A tile's pages are looked up a step before it is fetched, so that its fetch never waits for the page table.
    const auto find_next = [&] {
      const VisibleTile tile = tiles.next(params, sequence, head);
      return FoundTile{tile,
                       tile && gathers() ? sm80::find_key<kThreads>(params, sequence, tile.first) : sm80::KeyPlace{}};
    };
    bool saw_bad_page = false;
    const auto fetch = [&](const FoundTile& found, int stage) {
      if (found.tile) {
        fetch_kv(inputs.k[stage], params.k, found, params.head_dim, params.unaligned_k);
        if (!split_kv.v_within_k) fetch_kv(inputs.v[stage], params.v, found, params.value_dim, params.unaligned_v);
        saw_bad_page |= rules::is_bad_page(found.place.page, params.pages.count);
      }
      ptx::cp_async_commit();
      return found.tile;
    };

    const FoundTile firsts[2] = {find_next(), find_next()};
    ptx::wait_for_earlier_kernels();
    fetch_queries(first_row);
    VisibleTile tile = fetch(firsts[0], 0);
    VisibleTile next = fetch(firsts[1], 1);
    const int lane_first = first_row + warp_row() + lane_row();
    const QueryRow rows[2] = {packed_gqa_row(params, kv_head, lane_first),
                              packed_gqa_row(params, kv_head, lane_first + row_step(1))};
    OnlineSoftmax<16> softmax(1);
    Accumulator o{};
    for (int stage = 0; tile; stage ^= 1) {
      const FoundTile later = find_next();
      ptx::cp_async_wait<1>();
      __syncthreads();
      tile.masked |= params.has_masks && params.tile_mask.data == nullptr;
#pragma unroll 1
      for (int key = warp_key(); key < kKeys; key += 16 * key_warps()) {
        const PackedGqaPatch<T> patch{params, sequence, rows, tile.first + key, tile};
        Fragment<16, 16> s{};
        sm80::gemm<T>(s, rows_of(inputs.q, warp_row()), rows_of(inputs.k[stage], key));  // S = Q K^T
        finish_scores<Variant::general>(s, patch);
        softmax.update(s, [&](const auto& corrections) { o.scale_rows(corrections); });
        apply_dropout<Variant::general>(s, patch);
        const auto& v = split_kv.v_within_k ? inputs.k[stage] : inputs.v[stage];
        sm80::gemm<T>(o, sm80::in_registers<T>(s),
                      columns_of(v.template rows_from<16>(key), warp_column()));  // O += P V
      }
      __syncthreads();
      tile = next;
      next = fetch(later, stage);
    }
    ptx::cp_async_wait_all();
    write(softmax, o, first_row, __syncthreads_or(saw_bad_page) != 0);
    __syncthreads();
  }

  ANYATTN_DEVICE bool gathers() const { return kWide || kUnaligned || is_paged(params); }

  ANYATTN_DEVICE void fetch_kv(KeyTile& to, const Matrix& matrix, const FoundTile& found, int columns,
                               const UnalignedRows& layout) const {
    if constexpr (!kWide) {
      if (!gathers()) return to.template fetch_kv<kThreads>(matrix, sequence, kv_head, found.tile.first, 0, columns);
    }
    to.template gather_kv<kThreads>(params, matrix, found.place, kv_head, 0, columns,
                                    kUnaligned ? layout : UnalignedRows{});
  }

  ANYATTN_DEVICE void fetch_queries(int first_row) const {
    const int index = sm80::row_to_find<kThreads>();
    const QueryRow row = packed_gqa_row(params, kv_head, first_row + index);
    const bool exists = index < tile_rows() && row.query < sequence.band.rows;
    shared_storage<Shared>().inputs.q.template gather<kThreads>(
        static_cast<const T*>(params.q.data), params.head_dim,
        exists ? query_rows<T>(params.q, sequence, row.head, 0).from(row.query).data : nullptr);
  }

  // Combines the warps' results, into out or into this split's partial. A sum of NaN makes the whole row NaN.
  ANYATTN_DEVICE void write(const OnlineSoftmax<16>& softmax, const Accumulator& o, int first_row, bool is_bad) const {
    Results& results = shared_storage<Shared>().results;
    const int result_row = kWide ? 0 : 16 * warp;
    results.values.store(o, result_row, warp_column());
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      SoftmaxState state = softmax.state(r);
      if (is_bad) state.sum = __uint_as_float(kNanBits);
      if (lane_column() == 0 && warp_column() == 0) results.states[result_row + lane_row() + row_step(r)] = state;
    }
    __syncthreads();
    for (int index = warp; index < tile_rows() && first_row + index < packed_gqa_rows(params, sequence);
         index += kWarps) {
      const Parts<kWide ? 1 : kWarps> parts{results.states + index, tile_rows(), results.values.at[index],
                                            tile_rows() * int{sizeof results.values.at[0] / sizeof(float)},
                                            key_warps()};
      if (split.count == 1) {
        finish_row<T>(params, sequence, packed_gqa_row(params, kv_head, first_row + index), parts);
        continue;
      }
      const int64_t place = partial_index(params, split_kv, item, kv_head, first_row + index);
      for (int column = 4 * lane_index(); column < params.value_dim; column += 4 * 32) {
        const Partial partial = parts.combined(column);
        store_four(split_kv.partial_values + place * params.value_dim + column, partial.values);
        if (column == 0) reinterpret_cast<SoftmaxState*>(split_kv.partial_states)[place] = partial.state;
      }
    }
  }
};

}  // namespace anyattn::cuda::decode
