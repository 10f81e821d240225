// This forward pass multiplies e4m3 q, k and v on the FP8 tensor cores. Its scheduler and producer are sm90's, and one
// more warp transposes V. For each tile j of 128 keys, a consumer of 64 rows computes
//
//   (1)  S_j = Q K_j^T, and P_j = 256 exp(S_j - m_j) in e4m3, where m_j is the tile's own max
//   (2)  O  += c_j (P_j V_j), where c_j brings the tile to O's unit, and the addition is outside the tensor cores
//
// A consumer waits for each of its GEMMs, since S and the term of O share their registers. The others work meanwhile.
#pragma once

#include "cuda/fp8/softmax.cuh"
#include "cuda/sm90/forward_producer.cuh"
#include "cuda/sm90/lone_modifiers.cuh"
#include "cuda/tile/epilogue.cuh"
#include "cuda/tile/scales.cuh"

namespace anyattn::cuda::fp8 {

using namespace sm90;

// This is one row of the tuning table.
struct Config {
  int dim;
  int block_q;
  int term_columns;  // GEMM 2 makes so many columns at a time.
  int q_stages = 2, kv_stages = 3;
  // The consumers take turns at so many of the exponentials of a tile. Otherwise they would fall into step, and leave
  // the tensor cores idle together.
  int turn_keys = 0;
};

template <Config kConfig>
struct Forward : DependentLaunch {
  static constexpr int kDim = kConfig.dim, kQueries = kConfig.block_q, kKeys = kTileKeys;
  static constexpr int kQueryStages = kConfig.q_stages, kStages = kConfig.kv_stages;
  static constexpr Variant kVariant = Variant::plain;
  static constexpr int kConsumers = kQueries / kWarpgroupRows;
  static constexpr int kProducerRegisters = kConsumers == 2 ? 40 : 32;
  static constexpr bool kMayHavePieces = true, kDelaysValues = false;
  static constexpr bool kTakesTurns = kConfig.turn_keys > 0;
  static constexpr int kTransposerWarp = 3;
  static constexpr int kThreads = 128 * (kConsumers + 1);
  static constexpr int kBlocksPerSm = 1;
  // Its family takes no modifiers, but any scale.
  static constexpr Tiling kTiling{core::Format::e4m3, kDim, kDim, kQueries, kKeys, Variant::general};

  struct Shared {
    ByteTile<kQueries, kDim> q[kQueryStages];
    ByteTile<kKeys, kDim> k[kStages], v[kStages];
    ByteTile<kDim, kKeys> transposed[kStages];
    TileInfo infos[kStages];

    Pipeline<kQueryStages> q_pipeline;
    Pipeline<kStages> k_pipeline, v_pipeline, transposed_pipeline;
    TileScheduler scheduler;
    ValueNotes<kStages> filter;
  };
  static_assert(sizeof(Shared) <= 227 * 1024);

  ANYATTN_DEVICE static int first_column() { return 0; }

  // `pairs` is like `params`, but counts the columns of q, k and v in pairs.
  ANYATTN_DEVICE static void run(const Params& params, const Params& pairs, const KernelArguments& arguments,
                                 const Scales& scales) {
    const Divisor& tile_queries = arguments.scheduler.schedule.tile_size;
    Shared& shared = shared_storage<Shared>();
    zero_spare_queries<Forward>(params, tile_queries, shared);
    const auto [warp, bad_offsets] = start_block(params, [&] {
      shared.q_pipeline.init(4 * kConsumers);
      shared.k_pipeline.init(4 * kConsumers);
      shared.v_pipeline.init(32);
      shared.transposed_pipeline.init(4 * kConsumers);
      shared.scheduler.init(4 * kConsumers);
      shared.filter.init(shared.v_pipeline);
    });
    if (warp < kFirstConsumerWarp) {
      ptx::give_up_registers<kProducerRegisters>();
      if (warp == kSchedulerWarp)
        shared.scheduler.template run<Side::queries, false, true>(params, arguments.scheduler, bad_offsets);
      if (warp == kTransposerWarp) transpose_all(shared);
      if (const int64_t count = produce_for_forward<Forward>(pairs, arguments, shared, warp); count >= 0) {
        ptx::Barrier& full = shared.v_pipeline.acquire(count);
        if (ptx::elect_one()) {
          shared.filter.notes[shared.v_pipeline.stage(count)].x = kEndOfValues;
          full.arrive();
        }
      }
    } else {
      ptx::take_registers<kConsumers == 2 ? 232 : 160>();
      consume(params, scales, shared, tile_queries, warp - kFirstConsumerWarp);
    }
  }

  ANYATTN_DEVICE static void transpose_all(Shared& shared) {
    for (unsigned j = 0;; ++j) {
      const unsigned stage = shared.v_pipeline.wait(j);
      int& note = shared.filter.notes[stage].x;
      const int unused = warp_uniform(ptx::load_in_first_lane<int2>(&note).x);
      if (unused == kEndOfValues) return;
      if (__builtin_expect(unused > 0, 0)) {
        shared.v[stage].zero_first_rows(unused);
        if (lane_index() == 0) note = 0;
        __syncwarp();
      }
      ptx::Barrier& full = shared.transposed_pipeline.acquire(j);
      transpose<kDim>(shared.transposed[stage], shared.v[stage]);
      ptx::fence_async();
      __syncwarp();
      shared.v_pipeline.release_as_lane(j);
      full.arrive_as_warp();
    }
  }

  ANYATTN_DEVICE static void consume(const Params& params, const Scales& scales, Shared& shared,
                                     const Divisor& tile_queries, int warp) {
    const auto row_of = [&](const WorkTile& work, int r) {
      return packed_row(params, work, tile_queries, 16 * warp + lane_row() + row_step(r));
    };
    const PingPongBarrier<kTakesTurns ? kConsumers : 1> ping_pong(warp / 4);
    for (unsigned count = 0, j = 0; !warp_uniform(shared.scheduler.wait(count).idle); ++count) {
      const WorkTile& work = shared.scheduler[count];
      const auto q = rows_of(shared.q[shared.q_pipeline.wait(count)], warp / 4 * kWarpgroupRows);
      const float scale = __shfl_sync(kWholeWarp, params.scale * scale_of_products(params, scales, work), 0);
      TileSoftmax softmax;
      Fragment<16, kDim> o{};
      for (TileInfo info{}; !info.is_last(); ++j) {
        const unsigned stage = shared.k_pipeline.wait(j);
        TileSoftmax::Scores s;
        start_gemm<E4M3>(s, q, rows_of(shared.k[stage]));  // GEMM 1 is S_j = Q K_j^T.
        info = info.unmasked_after > 0 ? info.next_unmasked(kKeys) : shared.infos[stage].read_as_warp();
        wait_for_gemms<0>(s);
        shared.k_pipeline.release(j);
        if (info.is_last()) shared.q_pipeline.release(count);
        if (__builtin_expect(!is_moderate(scale), 0)) s.scale(scale);
        if (__builtin_expect(info.tile().edge, 0)) {
          const PackedPatch<BF16> patch{{params, work.sequence, {}, 0, info.first, info.tile()},
                                        {row_of(work, 0).query, row_of(work, 1).query}};
          hide(s, patch, {{~0U, ~0U}});
        }
        TileSoftmax::Weights p;
        const auto after_keys = [&](int keys) {
          if (kTakesTurns && keys == 0) ping_pong.wait_for_turn();
          if (!kTakesTurns || keys != kConfig.turn_keys) return;
          ptx::end_basic_block(warp);
          ping_pong.pass_turn();
        };
        const float2 counts = softmax.update<kTakesTurns>(
            s, (is_moderate(scale) ? scale : 1) * kLog2E, p,
            [&](const auto& corrections) { o.scale_rows(corrections); }, after_keys);
        add_values(o, p, counts, shared.transposed[shared.transposed_pipeline.wait(j)]);
        shared.transposed_pipeline.release(j);
      }
      // The scheduler marks a bad page after it has published the work tile, and before it publishes the next.
      shared.scheduler.wait(count + 1);
      o.scale(scale_of_values(params, scales, work));
      finish_forward<BF16>(softmax, o, params, work, {0, params.value_dim}, row_of);
      shared.scheduler.release(count);
    }
  }

  // GEMM 2 is O += c_j (P_j V_j).
  ANYATTN_DEVICE static void add_values(Fragment<16, kDim>& o, const TileSoftmax::Weights& p, float2 counts,
                                        const ByteTile<kDim, kKeys>& values) {
#pragma unroll
    for (int column = 0; column < kDim; column += kConfig.term_columns) {
      Fragment<16, kConfig.term_columns> term;
      start_gemm<E4M3>(term, p, rows_of(values, column));
      wait_for_gemms<0>(term);
      term.each([&](float value, int r, int c) {
        o(r, column / 4 + c) = fmaf(value, r == 0 ? counts.x : counts.y, o(r, column / 4 + c));
      });
    }
  }
};

}  // namespace anyattn::cuda::fp8
