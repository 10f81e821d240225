// This forward pass gathers each row of k and v where it lies, in any format. A block holds packed GQA rows of Q, 16 to
// a warp. The next K arrives during the softmax and O += P V, and the next V during S = Q K^T. In decode a block is one
// warp, and many share a multiprocessor, so that each hides the others' loads and none waits at a barrier.
#pragma once

#include "cuda/gather/keyed_scores.cuh"
#include "cuda/gather/stored_tile.cuh"
#include "cuda/tile/epilogue.cuh"
#include "cuda/tile/key_finder.cuh"
#include "cuda/tile/scales.cuh"

namespace anyattn::cuda::gather {

// This is one row of the tuning table. If the values are wider than `dim`, blockIdx.y picks a slice of them.
// An instance with a `format` takes only k and v in it, with exactly that head dim, and no mask, bias, ALiBi, dropout
// or key_indices. It needs little over half the instructions, which are what limits these kernels.
struct Config {
  int dim;
  int warps = 1;
  int blocks_per_sm;
  Format format = Format::f32;
};

template <class T, Config kConfig>
struct Forward : DependentLaunch {
  static constexpr int kValueDim = kConfig.dim, kQueries = 16 * kConfig.warps, kKeys = kIsF32<T> ? 16 : 32;
  static constexpr int kThreads = 32 * kConfig.warps;
  static constexpr int kBlocksPerSm = kConfig.blocks_per_sm;
  static constexpr bool kIsFixed = kConfig.format != Format::f32;
  static constexpr Tiling kTiling{kConfig.format, kValueDim,        kValueDim, kQueries,
                                  kKeys,          Variant::chunked, true,      !kIsFixed};
  static_assert(!kIsFixed || kThreads == kKeys);

  // Codes become f16 in fewer instructions than bf16, so a bf16 Q is scaled into f16's range, row by row.
  static constexpr bool kNarrowsQ = kIsFixed && !kIsF16<T>;
  static constexpr FixedRows kRows{kConfig.format, kIsFixed ? kValueDim : 0};
  using KeyTile = StoredTile<std::conditional_t<kNarrowsQ, F16, T>, kKeys, kThreads, kRows>;
  using ValueTile = StoredTile<T, kKeys, kThreads, kRows>;

  ANYATTN_DEVICE static void run(const Params& params, const Arguments& arguments) {
    const Divisor& tile_queries = arguments.schedule.tile_size;
    wait_for_lengths(params);
    WorkTile work = find_work_tile<Side::queries, true>(params, arguments.schedule);
    ptx::wait_for_earlier_kernels();
    if (work.idle) return;
    const int warp_row = kConfig.warps == 1 ? 0 : 16 * warp_index();
    const auto row_of = [&](const WorkTile& own, int r) {
      return packed_row(params, own, tile_queries, warp_row + lane_row() + row_step(r));
    };
    const int first_column = kIsFixed ? 0 : blockIdx.y * kValueDim;
    KeyTile k(arguments.k, 0, 0, arguments.k.columns);
    ValueTile v(arguments.v, blockIdx.y, first_column, min(arguments.v.columns - first_column, kValueDim));
    KeyFinder<kKeys, !kIsFixed> finder(params, arguments.indices, work, tile_queries.value);
    VisibleTile next = finder.next();
    FoundKey found{};
    const auto find = [&] {
      if (next) found = finder.find(next, lane_index() % kKeys);
    };
    const auto fetch = [&](auto& to, const StoredRows& rows) {
      if (next) {
        to.fetch(kIsFixed ? found.any_row_in<uint8_t>(params, rows.matrix, work.kv_head)
                          : found.row_in<uint8_t>(params, rows.matrix, work.kv_head));
      }
      ptx::cp_async_commit();
    };
    find();
    const float own_scale = next ? fetch_queries(params, arguments, work) : 1;
    const auto scale_of_row = [&](int r) {
      return scale_of_products(params, arguments.scales, work) *
             (kNarrowsQ ? __shfl_sync(kWholeWarp, own_scale, 2 * (lane_row() + row_step(r))) : 1);
    };
    // The fixed code is short enough to have a copy of its own here. Otherwise the loop's first round only fetches.
    VisibleTile tile{-1};
    if constexpr (kIsFixed) {
      fetch(k, arguments.k);
      fetch(v, arguments.v);
      tile = next;
    }

    const bool bad_page = finds_bad_page(params, work, threadIdx.x, kThreads);
    const float scales[2] = {scale_of_row(0), scale_of_row(1)};
    const QueryRow rows[2] = {row_of(work, 0), row_of(work, 1)};
    const bool has_rows = packed_row(params, work, tile_queries, warp_row).query < work.sequence.band.rows;
    const uint32_t q = ptx::shared_address(&shared_storage<uint8_t>()) +
                       (warp_row + lane_index() % 16) * arguments.q_pitch + lane_index() / 16 * 16;
    OnlineSoftmax<16> softmax(1);
    Fragment<16, kValueDim> o{};
    for (; next; tile = next) {
      const KeyedPatch<T> patch{params, work.sequence, rows, found.key};
      if (kIsFixed || tile) {
        next = finder.next();
        find();
      }
      const bool computes = kIsFixed || (tile && (kConfig.warps == 1 || has_rows));
      Fragment<16, kKeys> s{};
      wait_for_tile();
      if (computes) k.add_scores(s, q);  // S = Q K^T
      synchronise();
      fetch(k, arguments.k);
      if (computes) {
        scale_scores<T>(s, params, scales);
        if constexpr (!kIsFixed) apply_operands(s, patch);
        if (__builtin_expect(tile.edge || finder.is_listed(), 0)) hide_outside_band(s, patch);
        softmax.update(s, [&](const auto& corrections) { o.scale_rows(corrections); });
        if constexpr (!kIsFixed) apply_dropout(s, patch);
      }
      wait_for_tile();
      if (computes) v.add_values(o, s);  // O += P V
      synchronise();
      fetch(v, arguments.v);
    }
    if (__syncthreads_or(bad_page) != 0) work.sequence.filler = kNanBits;
    o = ValueTile::unshuffle(o);
    o.scale(scale_of_values(params, arguments.scales, work));
    finish_forward<T>(softmax, o, params, work, {first_column, params.value_dim}, row_of);
  }

  ANYATTN_DEVICE static void synchronise() {
    if constexpr (kConfig.warps == 1) {
      __syncwarp();
    } else {
      __syncthreads();
    }
  }

  ANYATTN_DEVICE static void wait_for_tile() {
    ptx::cp_async_wait<1>();
    synchronise();
  }

  // Two threads take a row. This gives the factor that undoes any scaling of it.
  ANYATTN_DEVICE static float fetch_queries(const Params& params, const Arguments& arguments, const WorkTile& work) {
    constexpr int kVector = kChunkBytes / sizeof(T);
    const QueryRow row = packed_row(params, work, arguments.schedule.tile_size, threadIdx.x / 2);
    const Rows<T> from = query_rows<T>(params.q, work.sequence, row.head, params.head_dim).from(row.query);
    uint8_t* const to = &shared_storage<uint8_t>() + threadIdx.x / 2 * arguments.q_pitch;
    if constexpr (kNarrowsQ) {
      return narrow_row(reinterpret_cast<uint4*>(to), reinterpret_cast<const uint4*>(from.data), from.used > 0);
    } else {
#pragma unroll 1
      for (int chunk = threadIdx.x % 2; chunk < arguments.q_pitch / kChunkBytes - 1; chunk += 2) {
        ptx::cp_async(ptx::shared_address(to + chunk * kChunkBytes), from.data + chunk * kVector,
                      from.used > 0 && chunk * kVector < from.columns);
      }
      return 1;
    }
  }

  // A power of two brings the row's largest element to 2^14 or just above, and f16 then holds all that matter exactly.
  ANYATTN_DEVICE static float narrow_row(uint4* to, const uint4* from, bool exists) {
    uint4 chunks[kValueDim / 16];
    float largest = 0;
#pragma unroll
    for (int index = 0; index < kValueDim / 16; ++index) {
      chunks[index] = exists ? __ldca(from + 2 * index + threadIdx.x % 2) : uint4{};
      for (const uint32_t pair : {chunks[index].x, chunks[index].y, chunks[index].z, chunks[index].w})
        largest = fmaxf(largest, fmaxf(fabsf(ptx::unpack<T>(pair).x), fabsf(ptx::unpack<T>(pair).y)));
    }
    const int power = min(127 + 14 - static_cast<int>(__float_as_uint(lanes_max<2>(largest)) >> 23U), 64);
    const float factor = __int_as_float((127 + power) << 23);
    const auto narrow = [&](uint32_t pair) {
      return ptx::pack<F16>(ptx::unpack<T>(pair).x * factor, ptx::unpack<T>(pair).y * factor);
    };
#pragma unroll
    for (int index = 0; index < kValueDim / 16; ++index) {
      const uint4& chunk = chunks[index];
      to[2 * index + threadIdx.x % 2] = {narrow(chunk.x), narrow(chunk.y), narrow(chunk.z), narrow(chunk.w)};
    }
    return __int_as_float((127 - power) << 23);
  }
};

}  // namespace anyattn::cuda::gather
