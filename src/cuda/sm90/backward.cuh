// This is the backward pass of FlashAttention-2 and -3. Each pair of a tile of queries and a tile of keys takes these
// steps, where * multiplies element by element:
//
//   (1)  S   = Q K^T       and then P = exp(scale S - lse)
//   (2)  dP  = dO V^T      and then dS = P * (dP - delta)
//   (3)  dV += P^T dO
//   (4)  dK += dS^T Q
//   (5)  dQ += dS K
//
// The epilogue multiplies dK and dQ by the scale. A work tile is 128 rows of the outer side, 64 for each consumer, and
// the main loop goes along the inner side:
//
//   Outputs          outer   inner   GEMMs
//   all              K, V    Q, dO   1 to 5, and dQ is added up in global memory
//   dk_dv, dk, dv    K, V    Q, dO   those of 1 to 4 that they need
//   dq               Q, dO   K, V    1, 2 and 5
//
// The outer side runs down a consumer's fragments, so with K and V there it holds S, P, dP and dS transposed. Parts
// that each make only some of the gradients take seven or eight GEMMs in all, but are deterministic and fit wider heads
// in registers.
#pragma once

#include "cuda/sm90/dq_gemm.cuh"
#include "cuda/sm90/instances.hpp"
#include "cuda/sm90/pipeline.cuh"
#include "cuda/sm90/stats_records.cuh"
#include "cuda/sm90/tile.cuh"
#include "cuda/sm90/tile_iterator.cuh"
#include "cuda/tile/score_gradients.cuh"
#include "cuda/tile/store.cuh"

namespace anyattn::cuda::sm90 {

template <class T, int kDim, int kInnerRows, Outputs kOutputs, Variant kVariant, int kStages>
struct Backward {
  static constexpr bool kGeneral = kVariant != Variant::plain;
  static constexpr bool kHoldsKeys = kOutputs != Outputs::dq;
  static constexpr bool kNeedsDs = kOutputs != Outputs::dv;
  static constexpr bool kMakesDk = kHoldsKeys && kNeedsDs;
  static constexpr bool kMakesDv = kHoldsKeys && kOutputs != Outputs::dk;
  static constexpr bool kAccumulatesDq = kOutputs == Outputs::all;
  static constexpr bool kGemmsAddStats = kHoldsKeys && !kGeneral;  // stats_records.cuh says how.
  static constexpr bool kLanesReadStats = kHoldsKeys && kGeneral;  // Each lane must then release the stage.
  static constexpr Side kOuterSide = kHoldsKeys ? Side::keys : Side::queries;
  static constexpr Side kInnerSide = kHoldsKeys ? Side::queries : Side::keys;
  static constexpr int kConsumers = 2;
  static constexpr int kOuterRows = kConsumers * kWarpgroupRows;
  static constexpr int kThreads = 128 * (kConsumers + 1);
  static constexpr Tiling kTiling{format_of(T{}), kDim, kHoldsKeys ? kInnerRows : kOuterRows,
                                  kHoldsKeys ? kOuterRows : kInnerRows, kVariant};

  // Each side has two operands. The first, Q or K, goes into S, and the second, dO or V, into dP.
  static constexpr int kQ = 0, kK = 0, kDo = 1;

  using Scores = Fragment<16, kInnerRows>;
  using Dq = std::conditional_t<kAccumulatesDq, DqGemm<T, kDim, kInnerRows, kOuterRows>, NoDqGemm>;
  using Stats = std::conditional_t<kGemmsAddStats, StatsRecords<kInnerRows>, SharedRowStats<kInnerRows>>;

  // The statistics come first because compute-sanitizer takes a GEMM to read twice their size.
  struct Shared {
    Stats stats[kHoldsKeys ? kStages : 1];
    TileInfo infos[kStages];
    DqTarget dq_targets[kStages];
    Pipeline<2> ds_pipeline;
    Pipeline<1> outer_pipeline;
    Pipeline<kStages> inner_pipeline;
    TileScheduler scheduler;
    UnusedKeyFilter filter;
    SharedTile<T, kOuterRows, kDim> outer[kNeedsDs ? 2 : 1];
    SharedTile<T, kInnerRows, kDim> inner[kStages][2];
    [[no_unique_address]] typename Dq::Tiles dq_tiles;
  };
  static_assert(sizeof(Shared) <= 227 * 1024);

  ANYATTN_DEVICE static void run(const Params& params, const KernelArguments& arguments, const DqAccum& dq_accum) {
    const TensorMaps& maps = arguments.maps;
    Shared& shared = shared_storage<Shared>();
    const auto [warp, bad_offsets] = start_block(params, [&] {
      constexpr int kConsumerWarps = 4 * kConsumers;
      ptx::prefetch_tensor_map(&maps.k);
      ptx::prefetch_tensor_map(&maps.v);
      ptx::prefetch_tensor_map(&maps.q);
      ptx::prefetch_tensor_map(&maps.d_out);
      shared.outer_pipeline.init(kConsumerWarps);
      shared.inner_pipeline.init(kLanesReadStats ? 32 * kConsumerWarps : kConsumerWarps);
      shared.scheduler.init(kConsumerWarps);
      shared.filter.init();
      if (kAccumulatesDq) shared.ds_pipeline.init(kConsumerWarps, kConsumerWarps);
    });
    if (warp < kFirstConsumerWarp) {
      ptx::give_up_registers<kAccumulatesDq ? 24 : 40>();
      if (warp == kSchedulerWarp)
        shared.scheduler.template run<kOuterSide, kOuterRows>(params, arguments.scheduler, bad_offsets);
      if (warp == kProducerWarp) Producer{params, maps, shared}.run();
    } else {
      ptx::take_registers<kAccumulatesDq ? 240 : 232>();
      Consumer(params, dq_accum, shared, warp - kFirstConsumerWarp).run();
    }
  }

  class Consumer {
   public:
    ANYATTN_DEVICE Consumer(const Params& params, const DqAccum& dq_accum, Shared& shared, int warp)
        : params_(params), dq_accum_(dq_accum), shared_(shared), warp_(warp), ping_pong_(warp / 4) {}

    ANYATTN_DEVICE void run() {
      if constexpr (!kHoldsKeys) ptx::wait_for_earlier_kernels();
      for (unsigned work_count = 0; !warp_uniform(shared_.scheduler.wait(work_count).idle); ++work_count) {
        // The prologue waits for the outer tiles. If they are queries, it also reads their lse and delta.
        const WorkTile& work = shared_.scheduler[work_count];
        if constexpr (!kHoldsKeys) lane_stats_ = {params_, work.sequence, work.head, work.first + 16 * warp_};
        shared_.outer_pipeline.wait(work_count);
        main_loop(work);
        if constexpr (kAccumulatesDq) {
          // GEMM 5 lags, so the last tile's is still to do.
          typename Dq::Half dq;
          dq_gemm().start(dq, i_ - 1, shared_.outer[kK]);
          wait_for_gemms<0>(dq);
          shared_.outer_pipeline.release(work_count);
          accumulate_previous_dq(dq);
        } else {
          shared_.outer_pipeline.release(work_count);
        }
        epilogue(work);
        shared_.scheduler.release(work_count);
      }
      if constexpr (kAccumulatesDq) ptx::tma_wait_for_reads();
    }

   private:
    ANYATTN_DEVICE void main_loop(const WorkTile& work) {
      TileInfo info{};
      DqTarget target{};
      for (bool is_first = true; !info.is_last(); is_first = false, ++i_) {
        const unsigned stage = shared_.inner_pipeline.wait(i_);
        if (!kGeneral && info.unmasked_after > 0) {
          --info.unmasked_after;
          info.flags = 0;
          target = {target.first_block + kInnerRows / 16, kInnerRows};
        } else {
          info = shared_.infos[stage].read_as_warp();
          if (kAccumulatesDq) target = shared_.dq_targets[stage].read_as_warp();
        }
        step(work, info, stage, is_first);
        previous_target_ = target;
      }
    }

    // Adds inner tile i to the gradients. The first tile overwrites them, which spares zeroing them.
    ANYATTN_DEVICE void step(const WorkTile& work, const TileInfo& info, unsigned stage, bool is_first) {
      const int row = work.first + 16 * warp_;
      const Patch<T, kOuterSide> patch{
          params_,    work.sequence, info.q_head, kHoldsKeys ? info.first : row, kHoldsKeys ? row : info.first,
          info.tile()};

      // GEMM 1 is S = Q K^T, and GEMM 2 is dP = dO V^T. Their results become P and dS in place.
      Scores s;
      Scores dp;
      ping_pong_.wait_for_turn();
      start_score_gemm(s, stage, kQ);
      if constexpr (kNeedsDs) start_score_gemm(dp, stage, kDo);
      ping_pong_.pass_turn();
      make_p_and_ds(s, dp, patch, stage);
      RegisterOperand<T, kInnerRows> p;
      RegisterOperand<T, kInnerRows> ds;
      if constexpr (kNeedsDs) ds.pack(dp);
      if constexpr (kMakesDv) {
        apply_dropout<kGeneral>(s, patch);
        p.pack(s);
      }

      const auto add_to_gradients = [&](const auto& meanwhile) {
        const auto& inner = shared_.inner[stage];
        // GEMM 3 is dV += P^T dO.
        if constexpr (kMakesDv) start_accumulating_gemm<T>(dv_, p, columns_of(inner[kDo]), !is_first);
        // GEMM 4 is dK += dS^T Q.
        if constexpr (kMakesDk) start_accumulating_gemm<T>(dk_, ds, columns_of(inner[kQ]), !is_first);
        // GEMM 5 is dQ += dS K, which stays in registers if the block holds the queries.
        if constexpr (!kHoldsKeys) start_accumulating_gemm<T>(dq_, ds, columns_of(inner[kK]), !is_first);
        meanwhile();
        wait_for_gemms<0>();
        if constexpr (kMakesDv) pin(dv_);
        if constexpr (kMakesDk) pin(dk_);
        if constexpr (!kHoldsKeys) pin(dq_);
      };
      if constexpr (kAccumulatesDq) {
        // Here GEMM 5 is that of tile i - 1. It goes first, so that its result can leave while GEMMs 3 and 4 run.
        dq_gemm().store_ds(i_, ds);
        if (is_first) {
          add_to_gradients([&] { dq_gemm().publish_ds(i_); });
        } else {
          typename Dq::Half dq;
          dq_gemm().start(dq, i_ - 1, shared_.outer[kK]);
          dq_gemm().publish_ds(i_);
          add_to_gradients([&] {
            wait_for_gemms<2>(dq);
            accumulate_previous_dq(dq);
            ptx::end_basic_block(params_.batch);
          });
        }
      } else {
        add_to_gradients([] {});
      }
      if constexpr (kLanesReadStats) {
        shared_.inner_pipeline.release_as_lane(i_);
      } else {
        shared_.inner_pipeline.release(i_);
      }
    }

    // Starts GEMM 1 on both sides' first operands, or GEMM 2 on their second.
    ANYATTN_DEVICE void start_score_gemm(Scores& result, unsigned stage, int operand) const {
      ptx::wgmma_fence();
      issue_gemm<T>(result, rows_of(shared_.outer[operand], warp_ / 4 * kWarpgroupRows),
                    rows_of(shared_.inner[stage][operand]), false);
      if constexpr (kGemmsAddStats) shared_.stats[stage].issue_addition(result, selectors_[operand]);
      ptx::wgmma_commit();
    }

    // Turns `s` into P = exp(scale S - lse), and `dp` into dS = P * (dP - delta). A plain kernel takes the exponentials
    // while GEMM 2 runs.
    ANYATTN_DEVICE void make_p_and_ds(Scores& s, Scores& dp, const Patch<T, kOuterSide>& patch, unsigned stage) const {
      const auto& stats = [&]() -> const auto& {
        if constexpr (kGemmsAddStats) {
          return added_stats_;
        } else if constexpr (kHoldsKeys) {
          return shared_.stats[stage];
        } else {
          return lane_stats_;
        }
      }();
      if constexpr (kGeneral) {
        wait_for_gemms<0>(s);
        if constexpr (kNeedsDs) {
          pin(dp);
        } else {
          dp.fill(0);
        }
        score_gradients<true>(s, dp, patch, stats);
      } else {
        wait_for_gemms<kNeedsDs ? 1 : 0>(s);
        plain_probabilities(s, patch, stats.lse());
        if constexpr (kNeedsDs) {
          pin(s);
          ptx::end_basic_block(params_.batch);
          wait_for_gemms<0>(dp);
          plain_gradients(s, dp, stats.delta());
        }
      }
    }

    ANYATTN_DEVICE Dq dq_gemm() const { return {shared_.dq_tiles, shared_.ds_pipeline, warp_}; }

    template <class Half>
    ANYATTN_DEVICE void accumulate_previous_dq(const Half& dq) const {
      dq_gemm().accumulate(dq, i_ - 1, dq_accum_, previous_target_);
    }

    ANYATTN_DEVICE void epilogue(const WorkTile& work) {
      if (kNeedsDs) (kHoldsKeys ? dk_ : dq_).scale(params_.scale);
      if (kGeneral && kMakesDv) dv_.scale(params_.dropout_accum_scale);
      if constexpr (!kHoldsKeys) {
        store_rows(query_rows<T>(params_.dq, work.sequence, work.head, params_.head_dim).from(work.first + 16 * warp_),
                   dq_);
      }
      if constexpr (kMakesDk) store_key_gradient<T>(params_, params_.dk, params_.head_dim, work, 16 * warp_, 0, dk_);
      if constexpr (kMakesDv) store_key_gradient<T>(params_, params_.dv, params_.value_dim, work, 16 * warp_, 0, dv_);
    }

    const Params& params_;
    const DqAccum& dq_accum_;
    Shared& shared_;
    const int warp_;
    const PingPongBarrier<kAccumulatesDq ? 1 : kConsumers> ping_pong_;  // Exchanging dS already staggers them.
    const StatsSelector selectors_[2] = {StatsSelector(0), StatsSelector(1)};
    Fragment<16, kDim> dq_, dk_, dv_;  // Those that the part does not make take no registers.
    AddedStats added_stats_;
    LaneRowStats lane_stats_;
    DqTarget previous_target_;
    unsigned i_ = 0;  // This counts the inner tiles over all of the block's work tiles.
  };

  struct Producer {
    const Params& params;
    const TensorMaps& maps;
    Shared& shared;
    unsigned work_count = 0;
    unsigned i = 0;

    // These are the boxes of one side's two operands: K and V, or Q and dO.
    template <Side kSide>
    struct Operands {
      static constexpr bool kKeys = kSide == Side::keys;
      Box boxes[2];

      ANYATTN_DEVICE Operands(const Params& params, const WorkTile& work, int q_head, int first) {
        const int head = kKeys ? work.kv_head : q_head;
        boxes[0] = box_of<kSide>(params, kKeys ? params.k : params.q, work.sequence, head, first);
        boxes[1] = box_of<kSide>(params, kKeys ? params.v : params.d_out, work.sequence, head, first);
      }

      ANYATTN_DEVICE static const CUtensorMap& map(const TensorMaps& maps, int index) {
        return index == 0 ? (kKeys ? maps.k : maps.q) : (kKeys ? maps.v : maps.d_out);
      }

      template <class Tile, int kCount>
      ANYATTN_DEVICE void load(Tile (&tiles)[kCount], const TensorMaps& maps, ptx::Barrier& full) const {
        full.arrive_expecting(sizeof tiles);
#pragma unroll
        for (int index = 0; index < kCount; ++index) tiles[index].load(map(maps, index), boxes[index], full);
      }

      template <class Tile, int kCount>
      ANYATTN_DEVICE void prefetch(Tile (&)[kCount], const TensorMaps& maps) const {
#pragma unroll
        for (int index = 0; index < kCount; ++index) Tile::prefetch(map(maps, index), boxes[index]);
      }
    };

    ANYATTN_DEVICE void run() {
      shared.scheduler.template produce<kInnerSide, kInnerRows, kOuterRows, kGeneral>(
          params, [&](const auto&... each) { load(each...); });
    }

    // The outer tiles have one stage, which empties late. So the first inner tile goes ahead, and they wait in the L2
    // cache.
    ANYATTN_DEVICE void load(const WorkTile& work, const TileInfo& info, bool is_first, int unused) {
      const auto outer = [&] { return Operands<kOuterSide>(params, work, work.head, work.first); };
      if (is_first && i > 0 && ptx::elect_one()) outer().prefetch(shared.outer, maps);
      Operands<kInnerSide> inner(params, work, info.q_head, info.first);
      int64_t first_stat = row_stats_index(params, work.sequence, info.q_head) + info.first;
      int rows_left = work.sequence.band.rows - info.first;
#pragma unroll 1
      for (int tile = 0; tile <= info.unmasked_after; ++tile) {
        const unsigned stage = shared.inner_pipeline.stage(i);
        ptx::Barrier& full = shared.inner_pipeline.acquire(i++);
        if (ptx::elect_one()) {
          if (tile == 0) shared.infos[stage] = info;
          if (tile == 0 && kAccumulatesDq)
            shared.dq_targets[stage] = {static_cast<unsigned>(first_stat / 16), rows_left};
          if constexpr (kGemmsAddStats) {
            load_stats(shared.stats[stage].records, params.row_stats.records + first_stat, rows_left, full);
          } else if constexpr (kLanesReadStats) {
            load_stats(shared.stats[stage].lses, params.row_stats.lse + first_stat, rows_left, full);
            load_stats(shared.stats[stage].deltas, params.row_stats.delta + first_stat, rows_left, full);
          }
          inner.load(shared.inner[stage], maps, shared.filter.barrier_for(unused, full));
        }
        shared.filter.hand_on(shared.inner[stage], 2, unused, full);
        if (tile == 0 && is_first) {
          ptx::Barrier& outer_full = shared.outer_pipeline.acquire(work_count++);
          const int outer_unused = kHoldsKeys ? first_key_in_use(params, work.sequence) - work.first : 0;
          if (ptx::elect_one()) outer().load(shared.outer, maps, shared.filter.barrier_for(outer_unused, outer_full));
          shared.filter.hand_on(shared.outer, kNeedsDs ? 2 : 1, outer_unused, outer_full);
        }
        inner.boxes[1].row = inner.boxes[0].row += kInnerRows;
        first_stat += kInnerRows;
        rows_left -= kInnerRows;
      }
    }
  };
};

}  // namespace anyattn::cuda::sm90
