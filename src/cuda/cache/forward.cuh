// This forward pass streams a cache in one format. Each warp holds 8 or 16 packed GQA rows of Q in registers, and has a
// pipeline of its own, so none waits for another: its next K arrives during the softmax and O += P V, and its next V
// during S = Q K^T. Where a work tile has too few rows for all four warps, as in decode, they share its keys instead,
// and merge their results at the end.
#pragma once

#include "cuda/cache/stored_tile.cuh"
#include "cuda/cache/stream_k.cuh"
#include "cuda/tile/epilogue.cuh"
#include "cuda/tile/key_finder.cuh"
#include "cuda/tile/scales.cuh"

namespace anyattn::cuda::cache {

// This is one row of the tuning table.
struct Config {
  int dim;
  Format format;
  int warp_rows = 8;
  int blocks_per_sm;
  int prefetch = 128;  // The L2 cache fetches so many bytes around each copy.
};

template <class T, Config kConfig>
struct Forward : DependentLaunch {
  static constexpr int kDim = kConfig.dim, kRows = kConfig.warp_rows;
  static constexpr int kThreads = 32 * kWarps;
  static constexpr int kBlocksPerSm = kConfig.blocks_per_sm;
  static constexpr Tiling kTiling{kConfig.format, kDim, kDim, kWarps * kRows, kKeys, Variant::general};
  // Warps with different rows read the same keys, and copies of blocks share sectors. Both then meet in the L1 cache.
  static constexpr bool kThroughL1 = kRows > 8 || core::traits_of(kConfig.format).has_blocks();

  using Tile = StoredTile<kConfig.format, kDim>;
  using Scores = TransposedFragment<kRows, kKeys>;
  // Codes become f16 in fewer instructions than bf16, so a bf16 Q is scaled into f16's range, row by row.
  using KeyElement = std::conditional_t<Tile::kIsQuantised, F16, T>;

  struct Inputs {
    Tile k, v;
  };

  struct Results {
    float values[kRows][kDim + 4];
    SoftmaxState states[kRows];
  };

  struct OfWarp {
    union {
      Inputs inputs;
      Results results;
    };
    WorkTile work;
  };

  struct Shared {
    OfWarp of_warp[kWarps];
    StreamK<Forward> stream_k;
  };

  const Params& params;
  const Arguments& arguments;
  const WorkTile& work;
  int warp;
  int log2_apart;  // The warps that have the same rows lie 2 to this power apart.

  ANYATTN_DEVICE static int log2_row_warps(const Params& params, int queries) {
    const int rows = queries * static_cast<int>(params.packed_heads.value);
    return (rows > kRows) + (rows > 2 * kRows);
  }

  ANYATTN_DEVICE static void run(const Params& params, const Arguments& arguments) {
    auto& stream_k = shared_storage<Shared>().stream_k;
    wait_for_lengths(params);
    if (arguments.shares > 0) stream_k.begin(params, arguments);
#pragma unroll 1
    for (int round = 0;; ++round) {
      Piece piece;
      WorkTile& work = piece.work;
      if (arguments.shares > 0) {
        piece = stream_k.next(params, arguments, round);
      } else {
        work = find_work_tile<Side::queries>(params, arguments.schedule);
        piece.from = __fdividef(work.split, work.splits.value);
        piece.to = work.split + 1U == work.splits.value ? 2 : __fdividef(work.split + 1, work.splits.value);
      }
      ptx::wait_for_earlier_kernels();
      if (warp_uniform(work.idle)) return;
      const int queries =
          min(work.sequence.band.rows - work.first, static_cast<int>(arguments.schedule.tile_size.value));
      const int warp = warp_index(), log2_apart = warp_uniform(log2_row_warps(params, queries));
      // The main loop has no registers to spare for the work tile.
      WorkTile& kept = shared_storage<Shared>().of_warp[warp].work;
      if (lane_index() == 0) kept = work;
      __syncwarp();
      const Forward block{{}, params, arguments, kept, warp, log2_apart};
      if (__syncthreads_or(block.attend(work, piece.from, piece.to)) != 0 && lane_index() == 0)
        kept.sequence.filler = kNanBits;
      __syncwarp();
      block.finish();
      if (arguments.shares == 0) return;
      __syncthreads();
    }
  }

  ANYATTN_DEVICE QueryRow row_at(int row) const { return packed_row(params, work, arguments.schedule.tile_size, row); }
  ANYATTN_DEVICE int warp_row() const { return (warp & ((1 << log2_apart) - 1)) * kRows; }

  // Takes the warp's part of the fractions [from, to) of its rows' keys, where anything above 1 is their end.
  ANYATTN_DEVICE rules::Range tiles_of(rules::Range keys, float from, float to) const {
    const rules::Range all = rules::tiles_touching(keys, kKeys);
    const int count = max(all.hi - all.lo, 0);
    const auto cut = [&](float fraction) { return min(__float2int_rn(fraction * count), count); };
    const auto of_warp = [&](int index) {
      return warp_uniform(all.lo + cut(from) + (((cut(to) - cut(from)) * index << log2_apart) + kWarps - 1) / kWarps);
    };
    return {of_warp(warp >> log2_apart), of_warp((warp >> log2_apart) + 1)};
  }

  // Leaves the warp's results in shared memory, and tells whether the thread has found a bad page.
  ANYATTN_DEVICE bool attend(const WorkTile& in_registers, float from, float to) const {
    const Sequence& sequence = in_registers.sequence;
    auto& own = shared_storage<Shared>().of_warp[warp];
    const auto query_at = [&](int row) {
      return packed_row(params, in_registers, arguments.schedule.tile_size, row).query;
    };
    const rules::Range queries{query_at(warp_row()),
                               min(query_at(warp_row() + kRows - 1) + 1,
                                   in_registers.first + static_cast<int>(arguments.schedule.tile_size.value))};
    const rules::Range tiles = tiles_of(rules::keys_of_any_row(sequence.band, queries), from, to);
    const rules::Range unmasked = rules::keys_of_every_row(sequence.band, queries);
    const rules::Range usable{rules::first_key_in_use(sequence.band), sequence.band.keys};
    // A tile's pages are looked up a whole step before it is fetched.
    const auto find = [&](int tile) {
      return tiles.lo < tiles.hi ? find_nearest_key(params, sequence, usable, tile * kKeys + Tile::key_to_find()).place
                                 : rules::PageRow{};
    };
    const auto places_of = [&](rules::PageRow found) {
      return typename Tile::Places(rules::listed_page(found.page, params.pages.count) * arguments.page_granules +
                                   found.row * arguments.row_granules);
    };
    const int64_t head_offset = in_registers.kv_head * arguments.head_bytes;
    const uint8_t* const k = Tile::source_of(params.k.data, head_offset);
    const uint8_t* const v = Tile::source_of(params.v.data, head_offset);
    const auto fetch = [&](Tile& into, const uint8_t* source, const typename Tile::Places& places, int tile) {
      if (tile < tiles.hi) into.template fetch<kThroughL1, kConfig.prefetch>(source, places);
      ptx::cp_async_commit();
    };

    const rules::PageRow first = find(tiles.lo);
    rules::PageRow found = find(tiles.lo + 1);
    uint32_t q[kRows / 8][Tile::kBlocks][4];
    load_queries(q);
    auto places = places_of(first);
    fetch(own.inputs.k, k, places, tiles.lo);
    fetch(own.inputs.v, v, places, tiles.lo);
    const bool bad_page = finds_bad_page(params, work, threadIdx.x, kThreads);
    float scales[Scores::kLaneRows];
    narrow_queries(q, scales);
    OnlineSoftmax<kRows, true> softmax(1);
    TransposedFragment<kRows, kDim> o{};
#pragma unroll 1
    for (int tile = tiles.lo; tile < tiles.hi; ++tile) {
      Scores s{};
      wait_for_tile();
      own.inputs.k.template add_scores<KeyElement>(s, q);
      places = places_of(found);
      found = find(tile + 2);
      __syncwarp();
      fetch(own.inputs.k, k, places, tile + 1);

      scale_scores<T>(s, params, scales);
      if (__builtin_expect(tile * kKeys < unmasked.lo || (tile + 1) * kKeys > unmasked.hi, 0))
        hide_outside_band(s, tile * kKeys);
      softmax.update(s, [&](const auto& corrections) { o.scale_rows(corrections); });
      uint32_t p[kRows / 8][Scores::kLaneColumns];
      s.each([&](float, int r, int c) {
        if (r % 2 == 0) p[r / 2][c] = ptx::movmatrix(ptx::pack<T>(s(r, c), s(r + 1, c)));
      });

      wait_for_tile();
      own.inputs.v.template add_values<T>(o, p);
      __syncwarp();
      fetch(own.inputs.v, v, places, tile + 1);
    }
    o.each([&](float value, int r, int c) { own.results.values[Scores::row_of(r)][Tile::value_column(c)] = value; });
#pragma unroll
    for (int r = 0; r < Scores::kLaneRows; ++r) {
      const SoftmaxState state = softmax.state(r);
      if (lane_row() == 0) own.results.states[Scores::row_of(r)] = state;
    }
    return bad_page;
  }

  ANYATTN_DEVICE static void wait_for_tile() {
    ptx::cp_async_wait<1>();
    __syncwarp();
  }

  ANYATTN_DEVICE void load_queries(uint32_t (&q)[kRows / 8][Tile::kBlocks][4]) const {
#pragma unroll
    for (int n = 0; n < kRows / 8; ++n) {
      const QueryRow row = row_at(warp_row() + 8 * n + lane_row());
      const Rows<uint16_t> from = query_rows<uint16_t>(params.q, work.sequence, row.head, kDim).from(row.query);
      Tile::load_queries(q[n], from.data, from.used > 0);
    }
  }

  // A power of two brings each row's largest element to 2^14 or just above, and f16 then holds all that matter exactly.
  // A lane's row r of products then counts scales[r] times.
  ANYATTN_DEVICE void narrow_queries(uint32_t (&q)[kRows / 8][Tile::kBlocks][4],
                                     float (&scales)[Scores::kLaneRows]) const {
    const float scale = scale_of_products(params, arguments.scales, work);
#pragma unroll
    for (int n = 0; n < kRows / 8; ++n) {
      scales[2 * n] = scales[2 * n + 1] = scale;
      if constexpr (!std::is_same_v<KeyElement, T>) {
        const auto each_pair = [&](const auto& visit) {
#pragma unroll
          for (int index = 0; index < 4 * Tile::kBlocks; ++index) {
            uint32_t& pair = q[n][index / 4][index % 4];
            visit(pair, ptx::unpack<T>(pair));
          }
        };
        float largest = 0;
        each_pair([&](uint32_t, float2 values) { largest = fmaxf(largest, fmaxf(fabsf(values.x), fabsf(values.y))); });
        const int power = min(127 + 14 - static_cast<int>(__float_as_uint(lanes_max<4>(largest)) >> 23U), 64);
        const float factor = __int_as_float((127 + power) << 23);
        each_pair([&](uint32_t& pair, float2 values) { pair = ptx::pack<F16>(values.x * factor, values.y * factor); });
#pragma unroll
        for (int r = 0; r < 2; ++r)
          scales[2 * n + r] *= __shfl_sync(kWholeWarp, __int_as_float((127 - power) << 23), 4 * Scores::row_of(r));
      }
    }
  }

  ANYATTN_DEVICE void hide_outside_band(Scores& s, int first_key) const {
    s.each([&](float& score, int r, int c) {
      const rules::Range seen = rules::keys_of_row(work.sequence.band, row_at(warp_row() + Scores::row_of(r)).query);
      if (!rules::contains(seen, first_key + 8 * c + lane_row())) score = -kInfinity;
    });
  }

  // Each warp in turn takes 32 columns of 16 rows, and merges what the warps that had those rows have left.
  ANYATTN_DEVICE void finish() const {
    const auto& shared = shared_storage<Shared>().of_warp;
    const int row_warps = 1 << log2_apart;
    const float scale = scale_of_values(params, arguments.scales, work);
#pragma unroll 1
    for (unsigned piece = warp; piece < kWarps * kRows / 16 * Tile::kBlocks; piece += kWarps) {
      const int first_row = piece / Tile::kBlocks * 16, column = piece % Tile::kBlocks * 32;
      if (warp_uniform(row_at(first_row).query >= work.sequence.q_span)) return;
      FinalStates states;
      Fragment<16, 32> o{};
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        const unsigned row = first_row + lane_row() + row_step(r);
        const int first_warp = row / kRows >= row_warps ? kWarps : row / kRows;
        SoftmaxState& whole = states.of_row[r];
        whole = {{-kInfinity, 0}};
        for (int from = first_warp; from < kWarps; from += row_warps)
          whole.max = fmaxf(whole.max, shared[from].results.states[row % kRows].max);
        for (int from = first_warp; from < kWarps; from += row_warps) {
          const Results& part = shared[from].results;
          const float factor = rules::rescale_factor(part.states[row % kRows].max, whole.max);
          whole.sum += factor * part.states[row % kRows].sum;
#pragma unroll
          for (int c = 0; c < 8; ++c)
            o(r, c) += factor * part.values[row % kRows][column + lane_column() + column_step(c)];
        }
      }
      o.scale(scale);
      finish_forward<T>(states, o, params, work, {column, kDim},
                        [&](const WorkTile&, int r) { return row_at(first_row + lane_row() + row_step(r)); });
    }
  }
};

}  // namespace anyattn::cuda::cache
