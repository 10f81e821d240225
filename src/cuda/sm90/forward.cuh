// This is FlashAttention-3's forward pass. A work tile is kQueries rows of Q, of which each consumer takes 64. The main
// loop goes through the tiles j of K and V, with the running max m and the row sum l of the online softmax:
//
//   (1)  S_j = Q K_j^T
//        P_j = exp(S_j - m), and l += rowsum(P_j); O and l are rescaled whenever m moves
//   (2)  O  += P_j V_j
//
// The epilogue writes O / l, and lse = m + log(l).
//
// Step j starts GEMM 1 of tile j together with GEMM 2 of tile j - 1, so the softmax runs while the tensor cores work,
// for this consumer and, through the ping-pong barrier, for the others. That overlap carries on from one work tile into
// the next: a work tile's last GEMM 2, and so its epilogue, follow the next work tile's first GEMM 1.
#pragma once

#include "cuda/instance.hpp"
#include "cuda/sm90/pipeline.cuh"
#include "cuda/sm90/tile.cuh"
#include "cuda/sm90/tile_iterator.cuh"
#include "cuda/tile/softmax.cuh"

namespace anyattn::cuda::sm90 {

template <class T, int kDim, int kQueries, int kKeys, Variant kVariant, int kQueryStages, int kStages>
struct Forward : DependentLaunch {
  static constexpr bool kGeneral = kVariant != Variant::plain;
  static constexpr int kConsumers = kQueries / kWarpgroupRows;
  static constexpr int kThreads = 128 * (kConsumers + 1);
  static constexpr int kBlocksPerSm = 1;
  static constexpr Tiling kTiling{format_of(T{}), kDim, kQueries, kKeys, kVariant};

  struct Shared {
    SharedTile<T, kQueries, kDim> q[kQueryStages];
    SharedTile<T, kKeys, kDim> k[kStages], v[kStages];
    TileInfo infos[kStages];  // They travel with K.
    Pipeline<kQueryStages> q_pipeline;
    Pipeline<kStages> k_pipeline, v_pipeline;
    TileScheduler scheduler;
    UnusedKeyFilter filter;  // Only V needs it, since the scores of such keys are overwritten.
  };

  ANYATTN_DEVICE static void run(const Params& params, const KernelArguments& arguments) {
    const TensorMaps& maps = arguments.maps;
    Shared& shared = shared_storage<Shared>();
    const auto [warp, bad_offsets] = start_block(params, [&] {
      ptx::prefetch_tensor_map(&maps.q);
      ptx::prefetch_tensor_map(&maps.k);
      ptx::prefetch_tensor_map(&maps.v);
      shared.q_pipeline.init(4 * kConsumers);
      shared.k_pipeline.init(4 * kConsumers);
      shared.v_pipeline.init(4 * kConsumers);
      shared.scheduler.init(4 * kConsumers);
      shared.filter.init();
    });
    if (warp < kFirstConsumerWarp) {
      if constexpr (kConsumers > 1) ptx::give_up_registers<kConsumers == 2 ? 40 : 32>();
      if (warp == kSchedulerWarp)
        shared.scheduler.template run<Side::queries, kQueries>(params, arguments.scheduler, bad_offsets);
      if (warp != kProducerWarp) return;
      if (is_paged(params)) {
        Producer<true>{params, maps, shared}.run();
      } else {
        Producer<false>{params, maps, shared}.run();
      }
    } else {
      if constexpr (kConsumers > 1) ptx::take_registers<kConsumers == 2 ? 232 : 160>();
      Consumer(params, shared, warp - kFirstConsumerWarp).run();
    }
  }

  class Consumer {
   public:
    ANYATTN_DEVICE Consumer(const Params& params, Shared& shared, int warp)
        : params_(params), shared_(shared), warp_(warp), ping_pong_(warp / 4), softmax_(score_unit<kGeneral>(params)) {}

    // Each round takes one TileInfo: its own tile, and then the unmasked tiles after it.
    ANYATTN_DEVICE void run() {
      for (bool is_first = true;;) {
        // The prologue of a work tile waits for Q, and starts a new softmax.
        const OnlineSoftmax<16> previous_softmax = softmax_;
        bool out_of_work = false;
        if (is_first) {
          out_of_work = warp_uniform(shared_.scheduler.wait(work_count_).idle);
          if (!out_of_work) shared_.q_pipeline.wait(work_count_);
          ++work_count_;
          softmax_ = OnlineSoftmax<16>(score_unit<kGeneral>(params_));
        }

        // This step may need masking. When the work has run out, only the last GEMM 2 is left of it.
        TileInfo info{};
        if (out_of_work) {
          start_pv<false>();
          wait_for_gemms<0>(o_);
        } else {
          info = shared_.infos[shared_.k_pipeline.wait(j_)].read_as_warp();
          step<false>(info, is_first);
        }

        // A first step has completed the previous work tile's O, whose epilogue follows.
        if (is_first && work_count_ > 1) {
          const WorkTile& work = shared_.scheduler[work_count_ - 2];
          previous_softmax.template finish<T>(o_, params_, work.sequence, work.head, work.first + 16 * warp_);
          shared_.scheduler.release(work_count_ - 2);
        }
        if (out_of_work) return;

        // A plain kernel spends nearly all its time in this main loop over unmasked tiles.
        if constexpr (!kGeneral) {
#pragma unroll 1
          for (int left = info.unmasked_after; left > 0; --left) {
            shared_.k_pipeline.wait(j_);
            step<true>({}, false);
          }
        }
        is_first = info.is_last();
      }
    }

   private:
    // Makes P_j while it adds tile j - 1 to O. If tile j `is_first` in its work tile, that O is still the previous
    // one's.
    template <bool kUnmasked>
    ANYATTN_DEVICE void step(const TileInfo& info, bool is_first) {
      Fragment<16, kKeys> s;
      ping_pong_.wait_for_turn();
      // GEMM 1 is S_j = Q K_j^T.
      start_gemm<T>(s, rows_of(shared_.q[shared_.q_pipeline.stage(work_count_ - 1)], warp_ / 4 * kWarpgroupRows),
                    rows_of(shared_.k[shared_.k_pipeline.stage(j_)]));
      // GEMM 2 is O += P_(j-1) V_(j-1).
      start_pv<kUnmasked>();
      ping_pong_.pass_turn();
      wait_for_gemms<1>(s);
      shared_.k_pipeline.release(j_);
      if (info.is_last()) shared_.q_pipeline.release(work_count_ - 1);

      // While GEMM 2 runs, S_j is masked and becomes P_j = exp(S_j - m).
      const WorkTile& work = shared_.scheduler[work_count_ - 1];
      const Patch<T, Side::queries> patch{params_,    work.sequence, info.q_head, work.first + 16 * warp_,
                                          info.first, info.tile()};
      finish_scores<kGeneral>(s, patch);
      softmax_.update(s, [&](const auto& corrections) {
        if (is_first) return;
        wait_for_gemms<0>(o_);
        o_.scale_rows(corrections);
      });
      apply_dropout<kGeneral>(s, patch);

      // GEMM 2 reads p_, so it must end before P_j goes there.
      wait_for_gemms<0>(o_);
      if (kUnmasked || j_ > 0) shared_.v_pipeline.release(j_ - 1);
      p_.pack(s);
      overwrite_o_ = is_first;
      ++j_;
    }

    // Starts GEMM 2. The block's very first tile has none before it, so that GEMM is of leftovers, and is thrown away.
    template <bool kUnmasked>
    ANYATTN_DEVICE void start_pv() {
      if (kUnmasked || j_ > 0) shared_.v_pipeline.wait(j_ - 1);
      start_accumulating_gemm<T>(o_, p_, columns_of(shared_.v[shared_.v_pipeline.stage(j_ + kStages - 1)]),
                                 !overwrite_o_);
    }

    const Params& params_;
    Shared& shared_;
    const int warp_;
    const PingPongBarrier<kConsumers> ping_pong_;
    OnlineSoftmax<16> softmax_;
    Fragment<16, kDim> o_;
    RegisterOperand<T, kKeys> p_;
    unsigned j_ = 0;           // This counts the tiles of K over all of the block's work tiles.
    unsigned work_count_ = 0;  // This counts the work tiles that have begun.
    bool overwrite_o_ = true;  // The next GEMM 2 is the first of its work tile.
  };

  // The producer loads K_j and then V_(j-1), in the order in which the consumers need them. With kPaged, each lane
  // loads one piece of those tiles.
  template <bool kPaged>
  struct Producer {
    const Params& params;
    const TensorMaps& maps;
    Shared& shared;
    unsigned q_count = 0;
    unsigned j = 0;
    Box v_box{};  // These two describe V_(j-1), which is still to be loaded.
    int v_unused = 0;

    ANYATTN_DEVICE void run() {
      shared.scheduler.template produce<Side::keys, kKeys, kQueries, kGeneral>(
          params, [&](const auto&... each) { load(each...); });
      if (j > 0) load_v(v_unused);
    }

    ANYATTN_DEVICE void load(const WorkTile& work, const TileInfo& info, bool is_first, int unused) {
      // A single stage of Q empties late, so K goes ahead, and Q waits in the L2 cache.
      if (is_first && kQueryStages == 1 && ptx::elect_one()) shared.q[0].prefetch(maps.q, q_box(work));
      if (is_first && kQueryStages > 1) load_q(work);
      Box k_box = kv_box(params.k, work, info.first);
      load_kv(shared.k, shared.k_pipeline, j, maps.k, k_box, 0, &info);
      if (j > 0) load_v(v_unused);
      if (is_first && kQueryStages == 1) load_q(work);
      v_box = kv_box(params.v, work, info.first);
      v_unused = unused;
      ++j;
#pragma unroll 1
      for (int tile = 1; tile <= info.unmasked_after; ++tile, ++j) {
        k_box = kPaged ? kv_box(params.k, work, info.first + tile * kKeys) : k_box.below(kKeys);
        load_kv(shared.k, shared.k_pipeline, j, maps.k, k_box, 0);
        load_v(0);
        v_box = kPaged ? kv_box(params.v, work, info.first + tile * kKeys) : v_box.below(kKeys);
      }
    }

    ANYATTN_DEVICE Box q_box(const WorkTile& work) const {
      return box_of<Side::queries>(params, params.q, work.sequence, work.head, work.first);
    }

    ANYATTN_DEVICE Box kv_box(const Matrix& matrix, const WorkTile& work, int first) const {
      return kPaged ? paged_box_of(params, matrix, work.sequence, work.kv_head,
                                   first + min(lane_piece(), kKeys - maps.page_piece))
                    : box_of<Side::keys>(params, matrix, work.sequence, work.kv_head, first);
    }

    // Gives the row of the tile at which this lane's piece of a page begins.
    ANYATTN_DEVICE int lane_piece() const { return lane_index() * maps.page_piece; }

    ANYATTN_DEVICE void load_q(const WorkTile& work) {
      ptx::Barrier& full = shared.q_pipeline.acquire(q_count);
      if (ptx::elect_one()) {
        full.arrive_expecting(sizeof shared.q[0]);
        shared.q[shared.q_pipeline.stage(q_count)].load(maps.q, q_box(work), full);
      }
      ++q_count;
    }

    ANYATTN_DEVICE void load_v(int unused) const { load_kv(shared.v, shared.v_pipeline, j - 1, maps.v, v_box, unused); }

    // Every tile of K and of V is loaded here.
    ANYATTN_DEVICE void load_kv(SharedTile<T, kKeys, kDim>* tiles, Pipeline<kStages>& pipeline, unsigned count,
                                const CUtensorMap& map, const Box& box, int unused,
                                const TileInfo* info = nullptr) const {
      ptx::Barrier& full = pipeline.acquire(count);
      ptx::Barrier& landed = shared.filter.barrier_for(unused, full);
      const unsigned stage = pipeline.stage(count);
      if (ptx::elect_one()) {
        if (info != nullptr) shared.infos[stage] = *info;
        landed.arrive_expecting(sizeof tiles[0]);
        if (!kPaged) tiles[stage].load(map, box, landed);
      }
      if constexpr (kPaged) {
        __syncwarp();
        if (lane_piece() < kKeys) tiles[stage].load(map, box, landed, lane_piece());
        __syncwarp();
      }
      shared.filter.hand_on(tiles + stage, 1, unused, full);
    }
  };
};

}  // namespace anyattn::cuda::sm90
