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
// that each make only some of the gradients take seven or eight GEMMs in all, but need no accumulator and fit wider
// heads in registers. Where even that is too wide, the consumers share a work tile of 64 rows, and each takes half of
// the columns.
#pragma once

#include "cuda/method.hpp"
#include "cuda/sm90/bias_buffer.cuh"
#include "cuda/sm90/dq_gemm.cuh"
#include "cuda/sm90/partial_scores.cuh"
#include "cuda/sm90/pipeline.cuh"
#include "cuda/sm90/stats_records.cuh"
#include "cuda/sm90/tile.cuh"
#include "cuda/sm90/tile_iterator.cuh"
#include "cuda/tile/score_gradients.cuh"
#include "cuda/tile/store.cuh"

namespace anyattn::cuda::sm90 {

// These are the gradients that one part of backward makes.
enum class Outputs : uint8_t { all, dk_dv, dk, dv, dq };

// This is the main loop of one part.
struct Loop {
  Outputs outputs;
  int inner_rows;  // It takes this many queries at a time, or keys in the part for dq.
  int stages;
};

// Each side has two operands. The first, Q or K, goes into S, and the second, dO or V, into dP.
template <class T, int kRows, int kDim, int kValueDim, bool kHasSecond = true>
struct OperandTiles {
  SharedTile<T, kRows, kDim> first;
  SharedTile<T, kRows, kValueDim> second;

  template <class Visit>
  ANYATTN_DEVICE void each(const Visit& visit) {
    visit(first, 0);
    visit(second, 1);
  }

  ANYATTN_DEVICE void zero_first_rows(int count) {
    each([&](auto& tile, int) { tile.zero_first_rows(count); });
  }
};

template <class T, int kRows, int kDim, int kValueDim>
struct OperandTiles<T, kRows, kDim, kValueDim, false> {
  SharedTile<T, kRows, kDim> first;

  template <class Visit>
  ANYATTN_DEVICE void each(const Visit& visit) {
    visit(first, 0);
  }

  ANYATTN_DEVICE void zero_first_rows(int count) { first.zero_first_rows(count); }
};

// With two outer stages the next work tile loads meanwhile, which matters where the main loop is short. kReadsStats
// does without StatsRecords, which saves a few registers.
template <class T, int kDim, int kValueDim, Variant kVariant, Loop kLoop, DqSum kDqSum, int kOuterStages,
          bool kReadsStats, bool kSharesRows>
struct Backward {
  static constexpr Outputs kOutputs = kLoop.outputs;
  static constexpr int kInnerRows = kLoop.inner_rows, kStages = kLoop.stages;
  static constexpr bool kGeneral = kVariant == Variant::general;
  static constexpr bool kHasOptions = kVariant > Variant::masked;
  static constexpr bool kHoldsKeys = kOutputs != Outputs::dq;
  static constexpr bool kNeedsDs = kOutputs != Outputs::dv;
  static constexpr bool kMakesDk = kHoldsKeys && kNeedsDs;
  static constexpr bool kMakesDv = kHoldsKeys && kOutputs != Outputs::dk;
  static constexpr bool kSumsDq = kOutputs == Outputs::all;
  static constexpr bool kGemmsAddStats =
      kHoldsKeys && kVariant < Variant::dropout && !kReadsStats && !kIsF32<T>;  // stats_records.cuh says how.
  // Each lane must then release the stage.
  static constexpr bool kLanesReadStats = kHoldsKeys && (!kGemmsAddStats || is_positional(kVariant));
  static constexpr Side kOuterSide = kHoldsKeys ? Side::keys : Side::queries;
  static constexpr Side kInnerSide = kHoldsKeys ? Side::queries : Side::keys;
  static constexpr int kConsumers = 2;
  static constexpr int kOuterRows = kSharesRows ? kWarpgroupRows : kConsumers * kWarpgroupRows;
  static constexpr int kOwnDim = kSharesRows ? kDim / kConsumers : kDim;  // A consumer takes this many columns.
  static constexpr int kOwnValueDim = kSharesRows ? kValueDim / kConsumers : kValueDim;
  static constexpr int kThreads = 128 * (kConsumers + 1);
  static constexpr Tiling kTiling{
      format_of(T{}), kDim, kValueDim, kHoldsKeys ? kInnerRows : kOuterRows, kHoldsKeys ? kOuterRows : kInnerRows,
      kVariant};
  // The consumers then need the registers that the producer would like to have.
  static constexpr bool kIsCrowded = kSumsDq || (kOutputs == Outputs::dk_dv && kDim >= 128 + (kGeneral ? 0 : 1));
  static constexpr bool kBuffersBias = kGeneral && kDim <= 128 && !kIsF32<T>;  // Wider heads leave no room for it.
  static_assert(!kSharesRows || (!kSumsDq && !kGemmsAddStats));
  static_assert(!is_positional(kVariant) || kGemmsAddStats);

  using Scores = Fragment<16, kInnerRows>;
  using Dq = std::conditional_t<kSumsDq, DqGemm<T, kDim, kInnerRows, kOuterRows, kDqSum>, NoDqGemm>;
  using Stats = std::conditional_t<kGemmsAddStats, StatsRecords<kInnerRows>, SharedRowStats<kInnerRows>>;
  // Consumers that share rows trade their terms of S and dP, through two buffers if shared memory has room for them.
  static constexpr int kTraded = kNeedsDs ? 2 : 1;
  static constexpr bool kHasRoomForTwo = !kIsF32<T> && kTraded * kInnerRows <= 32;
  using TradedScores = PartialScores<kInnerRows, kTraded, kHasRoomForTwo ? 2 : 1>;

  struct DqPipelines {
    Pipeline<2> ds;
    Pipeline<1> terms[kConsumers];
  };

  // The statistics come first because compute-sanitizer takes a GEMM to read twice their size.
  struct Shared {
    Stats stats[kHoldsKeys ? kStages : 1];
    TileInfo infos[kStages];
    DqTarget dq_targets[kStages];
    [[no_unique_address]] std::conditional_t<kSumsDq, DqPipelines, NoDqGemm> dq_pipelines;
    Pipeline<kOuterStages> outer_pipeline;
    Pipeline<kStages> inner_pipeline;
    TileScheduler scheduler;
    UnusedKeyFilter filter;
    [[no_unique_address]] typename Dq::Terms dq_terms;
    [[no_unique_address]] std::conditional_t<kSharesRows, TradedScores, WholeScores> partial_scores;
    std::conditional_t<kBuffersBias, BiasBuffer<T, kOuterSide, kInnerRows>, NoBiasBuffer> biases[4 * kConsumers];
    OperandTiles<T, kOuterRows, kDim, kValueDim, kNeedsDs> outer[kOuterStages];
    OperandTiles<T, kInnerRows, kDim, kValueDim> inner[kStages];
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
      shared.scheduler.init(kConsumerWarps + (kDqSum == DqSum::ordered ? kConsumers : 0));
      shared.filter.init();
      if constexpr (kSumsDq) shared.dq_pipelines.ds.init(Dq::kReadingWarps, kConsumerWarps);
      if constexpr (kDqSum == DqSum::ordered) {
        for (Pipeline<1>& pipeline : shared.dq_pipelines.terms) pipeline.init(1, 4);
      }
    });
    if (warp < kFirstConsumerWarp) {
      ptx::give_up_registers<kIsCrowded ? 24 : 40>();
      if (warp == kSchedulerWarp)
        shared.scheduler.template run<kOuterSide, kDqSum == DqSum::ordered>(params, arguments.scheduler, bad_offsets);
      if (warp == kProducerWarp) Producer{params, maps, shared, arguments.scheduler}.run();
      if constexpr (kDqSum == DqSum::ordered) {
        if (warp >= kFirstWriterWarp) run_writer(params, dq_accum, shared, warp - kFirstWriterWarp);
      }
    } else {
      ptx::take_registers<kIsCrowded ? 240 : 232>();
      Consumer(params, dq_accum, shared, warp - kFirstConsumerWarp).run();
    }
  }

  ANYATTN_DEVICE static Dq dq_gemm_of(Shared& shared, int warp) {
    return {shared.dq_tiles, shared.dq_terms, shared.dq_pipelines.ds, shared.dq_pipelines.terms, warp};
  }

  ANYATTN_DEVICE static void run_writer(const Params& params, const DqAccum& dq_accum, Shared& shared, int consumer) {
    ptx::wait_for_earlier_kernels();
    for (unsigned work_count = 0, i = 0; !warp_uniform(shared.scheduler.wait(work_count).idle); ++work_count) {
      dq_gemm_of(shared, 4 * consumer).add_in_order(params, shared.scheduler[work_count], dq_accum, i);
      shared.scheduler.release(work_count);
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
        first_outer_ = warp_uniform(work.first);
        if constexpr (!kHoldsKeys) lane_stats_ = {params_, work.sequence, work.head, work.first + warp_row()};
        const Outer& outer = shared_.outer[shared_.outer_pipeline.wait(work_count)];
        main_loop(work, outer);
        if (takes_previous_dq()) {
          if constexpr (kSumsDq) {
            // GEMM 5 lags, so the last tile's is still to do.
            typename Dq::Term dq;
            dq_gemm().start(dq, i_ - 1, outer.first);
            wait_for_gemms<0>(dq);
            shared_.outer_pipeline.release(work_count);
            send_previous_dq(dq, work);
          }
        } else {
          shared_.outer_pipeline.release(work_count);
        }
        epilogue(work);
        shared_.scheduler.release(work_count);
      }
      if constexpr (kDqSum == DqSum::atomic) ptx::tma_wait_for_reads();
    }

   private:
    using Outer = std::remove_extent_t<decltype(Shared::outer)>;

    ANYATTN_DEVICE int warp_row() const { return 16 * (kSharesRows ? warp_ % 4 : warp_); }
    ANYATTN_DEVICE int half() const { return kSharesRows ? warp_ / 4 : 0; }

    // These give the consumer's columns of a side's operands.
    template <class Tiles>
    ANYATTN_DEVICE const auto& first_of(const Tiles& tiles) const {
      return tiles.first.template columns<kOwnDim>(half());
    }
    template <class Tiles>
    ANYATTN_DEVICE const auto& second_of(const Tiles& tiles) const {
      return tiles.second.template columns<kOwnValueDim>(half());
    }

    ANYATTN_DEVICE void main_loop(const WorkTile& work, const Outer& outer) {
      TileInfo info{};
      DqTarget target{};
      for (bool is_first = true; !info.is_last(); is_first = false, ++i_) {
        const unsigned stage = shared_.inner_pipeline.wait(i_);
        if (info.unmasked_after > 0) {
          info = info.next_unmasked(kInnerRows);
          target = {target.first_block + kInnerRows / 16, kInnerRows};
        } else {
          info = shared_.infos[stage].read_as_warp();
          if (kDqSum == DqSum::atomic) target = shared_.dq_targets[stage].read_as_warp();
          if (kHasOptions) head_ = head_of(params_, work.sequence, info.q_head);
        }
        step(work, outer, info, stage, is_first);
        previous_ = info;
        previous_target_ = target;
      }
    }

    // Adds inner tile i to the gradients. The first tile overwrites them, which spares zeroing them.
    ANYATTN_DEVICE void step(const WorkTile& work, const Outer& outer, const TileInfo& info, unsigned stage,
                             bool is_first) {
      const auto patch = [&](int ahead = 0) {
        const Head head = kHasOptions ? head_ : head_of<false>(params_, work.sequence, info.q_head);
        return Patch<T, kOuterSide>{params_,    work.sequence, head, first_outer_ + warp_row(), info.first + ahead,
                                    info.tile()};
      };
      const auto mask = read_mask<Scores>(patch());
      const bool has_bias = kBuffersBias && params_.bias_in_vectors;
      if (has_bias && (is_first || info.first != previous_.first + kInnerRows || info.q_head != previous_.q_head))
        shared_.biases[warp_].fetch(patch());
      const auto& inner = shared_.inner[stage];

      // GEMM 1 is S = Q K^T, and GEMM 2 is dP = dO V^T. Their results become P and dS in place.
      Scores s;
      Scores dp;
      ping_pong_.wait_for_turn();
      start_score_gemm(s, first_of(outer), first_of(inner), stage, 0);
      if constexpr (kNeedsDs) start_score_gemm(dp, second_of(outer), second_of(inner), stage, 1);
      ping_pong_.pass_turn();
      make_p_and_ds(s, dp, patch(), mask, stage);
      if constexpr (kMakesDk && (kGeneral || kVariant == Variant::relative)) {
        if (half() == 0) add_relative_gradient(dp, patch());
      }
      if (has_bias && !info.is_last()) shared_.biases[warp_].fetch(patch(kInnerRows));
      if constexpr (kIsF32<T>) {
        // The registers hold the planes of one of these GEMMs at a time.
        if constexpr (kMakesDv) add_product(dv_, s, second_of(inner), is_first);
        if constexpr (kNeedsDs) add_product(kHoldsKeys ? dk_ : dq_, dp, first_of(inner), is_first);
      } else {
        add_products(s, dp, work, outer, inner, is_first);
      }
      if constexpr (kLanesReadStats) {
        shared_.inner_pipeline.release_as_lane(i_);
      } else {
        shared_.inner_pipeline.release(i_);
      }
    }

    template <int kColumns, class Tile>
    ANYATTN_DEVICE static void add_product(Fragment<16, kColumns>& sum, const Scores& left, const Tile& right,
                                           bool is_first) {
      RegisterOperand<T, kInnerRows> operand;
      operand.pack(left);
      SumTerm<T, kColumns> term{sum, !is_first};
      term.start(operand, columns_of(right));
      term.finish();
    }

    // Runs GEMMs 3 to 5 together, on the P in `s` and the dS in `dp`.
    template <class Inner>
    ANYATTN_DEVICE void add_products(const Scores& s, const Scores& dp, const WorkTile& work, const Outer& outer,
                                     const Inner& inner, bool is_first) {
      RegisterOperand<T, kInnerRows> p;
      RegisterOperand<T, kInnerRows> ds;
      if constexpr (kNeedsDs) ds.pack(dp);
      if constexpr (kMakesDv) p.pack(s);

      const auto add_to_gradients = [&](const auto& meanwhile) {
        // GEMM 3 is dV += P^T dO.
        if constexpr (kMakesDv) start_accumulating_gemm<T>(dv_, p, columns_of(second_of(inner)), !is_first);
        // GEMM 4 is dK += dS^T Q.
        if constexpr (kMakesDk) start_accumulating_gemm<T>(dk_, ds, columns_of(first_of(inner)), !is_first);
        // GEMM 5 is dQ += dS K, which stays in registers if the block holds the queries.
        if constexpr (!kHoldsKeys) start_accumulating_gemm<T>(dq_, ds, columns_of(first_of(inner)), !is_first);
        meanwhile();
        wait_for_gemms<0>();
        if constexpr (kMakesDv) pin(dv_);
        if constexpr (kMakesDk) pin(dk_);
        if constexpr (!kHoldsKeys) pin(dq_);
      };
      if constexpr (kSumsDq) {
        // Here GEMM 5 is that of tile i - 1. It goes first, so that its result can leave while GEMMs 3 and 4 run.
        dq_gemm().store_ds(i_, ds);
        if (is_first || !takes_previous_dq()) {
          add_to_gradients([&] { dq_gemm().publish_ds(i_); });
        } else {
          typename Dq::Term dq;
          dq_gemm().start(dq, i_ - 1, outer.first);
          dq_gemm().publish_ds(i_);
          add_to_gradients([&] {
            wait_for_gemms<2>(dq);
            send_previous_dq(dq, work);
            ptx::end_basic_block(params_.batch);
          });
        }
      } else {
        add_to_gradients([] {});
      }
    }

    // Starts GEMM 1 on both sides' operand 0, or GEMM 2 on their operand 1.
    template <class OuterTile, class InnerTile>
    ANYATTN_DEVICE void start_score_gemm(Scores& result, const OuterTile& outer, const InnerTile& inner, unsigned stage,
                                         int operand) const {
      ptx::wgmma_fence();
      issue_gemm<T>(result, rows_of(outer, kSharesRows ? 0 : warp_ / 4 * kWarpgroupRows), rows_of(inner), false);
      if constexpr (kGemmsAddStats) shared_.stats[stage].issue_addition(result, selectors_[operand]);
      ptx::wgmma_commit();
    }

    // Turns `s` into P = exp(scale S - lse) after dropout, and `dp` into dS = P * (dP - delta). Except in a
    // general kernel, the exponentials are taken while GEMM 2 runs.
    ANYATTN_DEVICE void make_p_and_ds(Scores& s, Scores& dp, const Patch<T, kOuterSide>& patch,
                                      const ElementBits<Scores>& mask, unsigned stage) const {
      const auto& stats = [&]() -> const auto& {
        if constexpr (kGemmsAddStats) {
          return added_stats_;
        } else if constexpr (kHoldsKeys) {
          return shared_.stats[stage];
        } else {
          return lane_stats_;
        }
      }();
      if constexpr (kGeneral || kSharesRows) {
        wait_for_gemms<0>(s);
        if constexpr (kNeedsDs) {
          pin(dp);
          if constexpr (kSharesRows) shared_.partial_scores.add_up(i_, s, dp);
        } else {
          dp.fill(0);
          if constexpr (kSharesRows) shared_.partial_scores.add_up(i_, s);
        }
        score_gradients<kVariant>(s, dp, patch, mask, stats, 0, shared_.biases[warp_]);
      } else {
        static_assert(kNeedsDs || !kHasOptions);
        if constexpr (kVariant == Variant::alibi) {
          const bool has_shifted_row = shared_.stats[stage].has_shifted_row();
          wait_for_gemms<1>(s);
          scale_and_add_alibi(s, patch);
          positional_probabilities(s, patch, mask, has_shifted_row);
        } else if constexpr (kVariant == Variant::relative) {
          const RelativeTile<Scores, false> bias(patch);
          const bool has_shifted_row = shared_.stats[stage].has_shifted_row();
          wait_for_gemms<1>(s);
          bias.add(s, params_, params_.scale);
          positional_probabilities(s, patch, mask, has_shifted_row);
        } else {
          wait_for_gemms<kNeedsDs ? 1 : 0>(s);
          plain_probabilities(s, patch, mask, stats.lse());
        }
        if constexpr (kNeedsDs) {
          pin(s);
          ptx::end_basic_block(params_.batch);
          wait_for_gemms<0>(dp);
          plain_gradients<kVariant>(s, dp, patch, stats.delta());
        }
      }
    }

    ANYATTN_DEVICE Dq dq_gemm() const { return dq_gemm_of(shared_, warp_); }

    ANYATTN_DEVICE bool takes_previous_dq() const {
      if constexpr (kSumsDq) return dq_gemm().takes(i_ - 1);
      return false;
    }

    template <class Term>
    ANYATTN_DEVICE void send_previous_dq(Term& dq, const WorkTile& work) {
      if constexpr (kDqSum == DqSum::direct) {
        dq_gemm().write(dq, i_ - 1, params_, work, previous_);
      } else if constexpr (kDqSum == DqSum::atomic) {
        dq_gemm().accumulate(dq, i_ - 1, dq_accum_, previous_target_);
      } else {
        dq_gemm().hand_to_writer(dq, i_ - 1);
      }
    }

    ANYATTN_DEVICE void epilogue(const WorkTile& work) {
      if (kNeedsDs) (kHoldsKeys ? dk_ : dq_).scale(params_.scale);
      if (kHasOptions && kMakesDv) dv_.scale(params_.dropout_accum_scale);
      if constexpr (!kHoldsKeys) store_query_gradient<T>(params_, work, warp_row(), half() * kOwnDim, dq_);
      if constexpr (kMakesDk)
        store_key_gradient<T>(params_, params_.dk, params_.head_dim, work, warp_row(), half() * kOwnDim, dk_);
      if constexpr (kMakesDv)
        store_key_gradient<T>(params_, params_.dv, params_.value_dim, work, warp_row(), half() * kOwnValueDim, dv_);
    }

    const Params& params_;
    const DqAccum& dq_accum_;
    Shared& shared_;
    const int warp_;
    // Exchanging dS already staggers the consumers, and those that share rows must keep in step.
    const PingPongBarrier<kSumsDq || kSharesRows ? 1 : kConsumers> ping_pong_;
    const StatsSelector selectors_[2] = {StatsSelector(0), StatsSelector(1)};
    Fragment<16, kOwnDim> dq_, dk_;  // What the part does not use takes no registers.
    Fragment<16, kOwnValueDim> dv_;
    AddedStats added_stats_;
    LaneRowStats lane_stats_;
    Head head_;
    int first_outer_;  // The work tile lies in shared memory, which is slow to read behind the tensor cores.
    TileInfo previous_;
    DqTarget previous_target_;
    unsigned i_ = 0;  // This counts the inner tiles over all of the block's work tiles.
  };

  struct Producer {
    const Params& params;
    const TensorMaps& maps;
    Shared& shared;
    const SchedulerArguments& scheduling;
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

      template <class Tiles>
      ANYATTN_DEVICE void load(Tiles& tiles, const TensorMaps& maps, ptx::Barrier& full) const {
        full.arrive_expecting(sizeof tiles);
        tiles.each([&](auto& tile, int index) { tile.load(map(maps, index), boxes[index], full); });
      }

      template <class Tiles>
      ANYATTN_DEVICE void prefetch(Tiles& tiles, const TensorMaps& maps) const {
        tiles.each([&](auto& tile, int index) { tile.prefetch(map(maps, index), boxes[index]); });
      }
    };

    ANYATTN_DEVICE void run() {
      shared.scheduler.template produce<kInnerSide, kInnerRows>(params, scheduling,
                                                                [&](const auto&... each) { load(each...); });
    }

    // The outer tiles' stage empties late. So the first inner tile goes ahead, and they wait in the L2 cache.
    ANYATTN_DEVICE void load(const WorkTile& work, const TileInfo& info, bool is_first, int unused) {
      const auto outer = [&] { return Operands<kOuterSide>(params, work, work.head, work.first); };
      if (is_first && i > 0 && ptx::elect_one()) outer().prefetch(shared.outer[0], maps);
      Operands<kInnerSide> inner(params, work, info.q_head, info.first);
      int64_t first_stat = row_stats_index(params, work.sequence, info.q_head) + info.first;
      int rows_left = work.sequence.band.rows - info.first;
#pragma unroll 1
      for (int tile = 0; tile <= info.unmasked_after; ++tile) {
        const unsigned stage = shared.inner_pipeline.stage(i);
        ptx::Barrier& full = shared.inner_pipeline.acquire(i++);
        if (ptx::elect_one()) {
          if (tile == 0) shared.infos[stage] = info;
          if (tile == 0 && kDqSum == DqSum::atomic)
            shared.dq_targets[stage] = {static_cast<unsigned>(first_stat / 16), rows_left};
          if constexpr (kGemmsAddStats) {
            load_stats(shared.stats[stage].records, params.row_stats.records + first_stat, rows_left, full);
          } else if constexpr (kLanesReadStats) {
            load_stats(shared.stats[stage].lses, params.row_stats.lse + first_stat, rows_left, full);
            load_stats(shared.stats[stage].deltas, params.row_stats.delta + first_stat, rows_left, full);
          }
          inner.load(shared.inner[stage], maps, shared.filter.barrier_for(unused, full));
        }
        shared.filter.hand_on(shared.inner[stage], unused, full);
        if (tile == 0 && is_first) {
          auto& tiles = shared.outer[shared.outer_pipeline.stage(work_count)];
          ptx::Barrier& outer_full = shared.outer_pipeline.acquire(work_count++);
          const int outer_unused = kHoldsKeys ? first_key_in_use(params, work.sequence) - work.first : 0;
          if (ptx::elect_one()) outer().load(tiles, maps, shared.filter.barrier_for(outer_unused, outer_full));
          shared.filter.hand_on(tiles, outer_unused, outer_full);
        }
        inner.boxes[1].row = inner.boxes[0].row += kInnerRows;
        first_stat += kInnerRows;
        rows_left -= kInnerRows;
      }
    }
  };
};

}  // namespace anyattn::cuda::sm90
