// This is FlashAttention-3's forward pass. A work tile is kQueries rows of Q, of which each consumer takes 64. With
// packed GQA they come from several heads, and with split-KV they meet only some of the keys. The main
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

#include "cuda/method.hpp"
#include "cuda/sm90/bias_buffer.cuh"
#include "cuda/sm90/forward_producer.cuh"
#include "cuda/sm90/lone_modifiers.cuh"
#include "cuda/sm90/pipeline.cuh"
#include "cuda/sm90/tile.cuh"
#include "cuda/sm90/tile_iterator.cuh"
#include "cuda/tile/epilogue.cuh"

namespace anyattn::cuda::sm90 {

// This is one row of the tuning table. If the values are wider than value_dim, blockIdx.y picks a slice of them.
struct ForwardConfig {
  int dim;
  int value_dim = dim;
  int block_q, block_kv;
  Variant variant = Variant::masked;
  int q_stages = 2, kv_stages = 2;
  bool buffers_bias = false;
  bool sliced = false;
  Costs costs;
};

template <class T, ForwardConfig kConfig>
struct Forward : DependentLaunch {
  static constexpr int kDim = kConfig.dim, kValueDim = kConfig.value_dim;
  static constexpr int kQueries = kConfig.block_q, kKeys = kConfig.block_kv;
  static constexpr int kQueryStages = kConfig.q_stages, kStages = kConfig.kv_stages;
  static constexpr Variant kVariant = kConfig.variant;
  static constexpr bool kHasOptions = kVariant > Variant::masked;  // They then apply to unmasked tiles too.
  static constexpr int kConsumers = kQueries / kWarpgroupRows;
  // Such a kernel takes unmasked tiles without a search for their max, which gives up the overlap with the consumer's
  // own GEMM 2.
  static constexpr bool kSkipsMax = kConsumers > 1 && !kIsF32<T> && kVariant != Variant::dropout;
  // The consumers then need the registers that the producer would like to have.
  static constexpr bool kIsCrowded = kConfig.buffers_bias && kKeys == 128;
  static constexpr int kProducerRegisters = kIsCrowded ? 24 : kConsumers <= 2 ? 40 : 32;
  // Where registers allow it, a partial tile's masks are read while its GEMMs run.
  static constexpr bool kReadsMaskLate =
      !kIsF32<T> && kConsumers <= 2 && kValueDim <= 128 && kVariant == Variant::masked;
  static constexpr bool kMayHavePieces = !kIsF32<T>;
  static constexpr bool kDelaysValues = true;
  static constexpr int kThreads = 128 * (kConsumers + 1);
  static constexpr int kBlocksPerSm = 1;
  static constexpr Tiling kTiling{format_of(T{}), kDim, kValueDim, kQueries, kKeys, kVariant, kConfig.sliced};

  struct Shared {
    SharedTile<T, kQueries, kDim> q[kQueryStages];
    SharedTile<T, kKeys, kDim> k[kStages];
    SharedTile<T, kKeys, kValueDim> v[kStages];
    std::conditional_t<kConfig.buffers_bias, BiasBuffer<T, Side::queries, kKeys>, NoBiasBuffer> biases[4 * kConsumers];
    TileInfo infos[kStages];  // They travel with K.
    Pipeline<kQueryStages> q_pipeline;
    Pipeline<kStages> k_pipeline, v_pipeline;
    TileScheduler scheduler;
    UnusedKeyFilter filter;  // Only V needs it, since the scores of such keys are overwritten.
  };
  static_assert(sizeof(Shared) <= 227 * 1024);

  ANYATTN_DEVICE static int first_column() { return kConfig.sliced ? blockIdx.y * kValueDim : 0; }

  ANYATTN_DEVICE static void run(const Params& params, const KernelArguments& arguments) {
    const TensorMaps& maps = arguments.maps;
    const Divisor& tile_queries = arguments.scheduler.schedule.tile_size;
    Shared& shared = shared_storage<Shared>();
    zero_spare_queries<Forward>(params, tile_queries, shared);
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
      if constexpr (kConsumers > 1) ptx::give_up_registers<kProducerRegisters>();
      if (warp == kSchedulerWarp)
        shared.scheduler.template run<Side::queries, false, true>(params, arguments.scheduler, bad_offsets);
      produce_for_forward<Forward>(params, arguments, shared, warp);
    } else {
      if constexpr (kConsumers > 1)
        ptx::take_registers<kIsCrowded ? 240 : kConsumers == 2 ? 232 : kConsumers == 3 ? 160 : 112>();
      Consumer(params, shared, tile_queries, warp - kFirstConsumerWarp).run();
    }
  }

  class Consumer {
   public:
    ANYATTN_DEVICE Consumer(const Params& params, Shared& shared, const Divisor& tile_queries, int warp)
        : params_(params),
          shared_(shared),
          tile_queries_(tile_queries),
          warp_(warp),
          ping_pong_(warp / 4),
          softmax_(score_unit<kVariant>(params)) {}

    // Each round takes one TileInfo: its own tile, and then the unmasked tiles after it.
    ANYATTN_DEVICE void run() {
      TileInfo info{};
      for (bool is_first = true;;) {
        // The prologue of a work tile waits for Q, and starts a new softmax.
        const OnlineSoftmax<16> previous_softmax = softmax_;
        bool out_of_work = false;
        if (is_first) {
          out_of_work = warp_uniform(shared_.scheduler.wait(work_count_).idle);
          if (!out_of_work) begin_work(shared_.scheduler[work_count_]);
          ++work_count_;
          softmax_ = OnlineSoftmax<16>(score_unit<kVariant>(params_));
        }

        // This step may need masking. When the work has run out, only the last GEMM 2 is left of it.
        if (out_of_work) {
          Pv pv{o_, !overwrite_o_};
          start_pv<false>(pv);
          pv.finish();
        } else {
          const unsigned stage = shared_.k_pipeline.wait(j_);
          info = info.unmasked_after > 0 ? info.next_unmasked(kKeys) : shared_.infos[stage].read_as_warp();
          step<false>(info, is_first, AnyModifiers{});
        }

        // A first step has completed the previous work tile's O, whose epilogue follows.
        if (is_first && work_count_ > 1) {
          const WorkTile& work = shared_.scheduler[work_count_ - 2];
          finish_forward<T>(previous_softmax, o_, params_, work, {first_column(), params_.value_dim},
                            [&](const WorkTile& own, int r) { return row_of(own, r); });
          shared_.scheduler.release(work_count_ - 2);
        }
        if (out_of_work) return;

        // Most time goes to the unmasked tiles. Calls with several modifiers have no loop of their own for them.
        // Those loops round differently, so a row's bits would depend on which of its tiles need masking.
        if (!params_.batch_invariant) try_unmasked_loop(info);
        is_first = info.is_last();
      }
    }

   private:
    using Pv = SumTerm<T, kValueDim>;

    ANYATTN_DEVICE void try_unmasked_loop(TileInfo& info) {
      if constexpr (!modifies_scores(kVariant)) {
        unmasked_loop(info, AnyModifiers{});
      } else if constexpr (kVariant == Variant::alibi) {
        if (warp_uniform(LoneAlibi::suits(params_, head_)))
          unmasked_loop(info, LoneAlibi(params_, head_, queries_, info.first + kKeys));
      } else if constexpr (kVariant == Variant::relative) {
        unmasked_loop(
            info, LoneRelativeBias<Fragment<16, kKeys>>(params_, head_, queries_[0] - lane_row(), info.first + kKeys));
      } else if constexpr (kConfig.buffers_bias) {
        if (info.unmasked_after > 0) try_lone_modifier(info);
      }
    }

    ANYATTN_DEVICE void try_lone_modifier(TileInfo& info) {
      const bool has_softcap = params_.softcap != 0;
      const bool has_bias = params_.bias.data != nullptr;
      const bool has_positions = params_.alibi_slopes.data != nullptr || params_.relative_bias.middle != nullptr;
      if (has_softcap == has_bias || has_positions || params_.dropout_threshold != 0) return;
      if (has_softcap) {
        if (is_moderate(params_.softcap)) unmasked_loop(info, LoneSoftcap{params_});
      } else if (params_.bias_in_vectors) {
        unmasked_loop(info, LoneBias{params_});
      }
    }

    template <class Modifier>
    ANYATTN_DEVICE void unmasked_loop(TileInfo& info, Modifier modifier) {
#pragma unroll 1
      for (int first = info.first; info.unmasked_after > 0; --info.unmasked_after) {
        shared_.k_pipeline.wait(j_);
        step<true>({first += kKeys}, false, modifier);
      }
    }

    ANYATTN_DEVICE QueryRow row_of(const WorkTile& work, int r) const {
      return packed_row(params_, work, tile_queries_, 16 * warp_ + lane_row() + row_step(r));
    }

    ANYATTN_DEVICE void begin_work(const WorkTile& work) {
      shared_.q_pipeline.wait(work_count_);
      if constexpr (kHasOptions) {
        head_ = head_of(params_, work.sequence, work.head);
        queries_[0] = row_of(work, 0).query;
        queries_[1] = row_of(work, 1).query;
      }
    }

    ANYATTN_DEVICE PackedPatch<T> patch_of(const TileInfo& info) const {
      const WorkTile& work = shared_.scheduler[work_count_ - 1];
      if constexpr (kHasOptions) {
        return {{params_, work.sequence, head_, queries_[0] - lane_row(), info.first, info.tile()},
                {queries_[0], queries_[1]}};
      } else {
        return {
            {params_, work.sequence, head_of<false>(params_, work.sequence, info.q_head), 0, info.first, info.tile()},
            {row_of(work, 0).query, row_of(work, 1).query}};
      }
    }

    // Makes P_j while it adds tile j - 1 to O. If tile j `is_first` in its work tile, that O is still the previous
    // one's.
    template <bool kUnmasked, class Modifier>
    ANYATTN_DEVICE void step(const TileInfo& info, bool is_first, Modifier&& modifier) {
      constexpr bool kIsLone = !std::is_same_v<std::decay_t<Modifier>, AnyModifiers>;
      const bool has_bias = kIsLone ? std::is_same_v<std::decay_t<Modifier>, LoneBias> : params_.bias_in_vectors;
      auto mask = read_mask_bytes<Fragment<16, kKeys>>(patch_of(info));
      if (!kReadsMaskLate) keep_visible_pieces(mask, patch_of(info));
      auto& bias = shared_.biases[warp_];
      if (has_bias && !kIsLone && info.first != next_bias_key_) bias.fetch(patch_of(info));
      Fragment<16, kKeys> s;
      ping_pong_.wait_for_turn();
      // GEMM 1 is S_j = Q K_j^T.
      start_gemm<T>(s, rows_of(shared_.q[shared_.q_pipeline.stage(work_count_ - 1)], warp_ / 4 * kWarpgroupRows),
                    rows_of(shared_.k[shared_.k_pipeline.stage(j_)]));
      // GEMM 2 is O += P_(j-1) V_(j-1).
      Pv pv{o_, !overwrite_o_};
      start_pv<kUnmasked>(pv);
      ping_pong_.pass_turn();
      if (kReadsMaskLate) keep_visible_pieces(mask, patch_of(info));
      wait_for_gemms<1>(s);
      shared_.k_pipeline.release(j_);
      if (info.is_last()) shared_.q_pipeline.release(work_count_ - 1);

      // While GEMM 2 runs, S_j is masked and becomes P_j = exp(S_j - m).
      const PackedPatch<T> patch = patch_of(info);
      const auto pending = [&] {
        if constexpr (kIsLone) {
          return modifier(s, bias);
        } else {
          finish_scores<kVariant>(s, patch, mask, bias);
          return NothingPending{};
        }
      }();
      if (kConfig.buffers_bias && has_bias) {
        // The next tile is most likely the neighbour, and its bias takes a step to arrive.
        next_bias_key_ = info.is_last() ? -1 : info.first + kKeys;
        if (!info.is_last()) bias.fetch(patch_of({info.first + kKeys}));
      }
      if constexpr (kUnmasked && kSkipsMax) {
        pv.finish();
        shared_.v_pipeline.release(j_ - 1);
        if (!softmax_.template try_update<T>(s, p_.steps, pending)) {
          softmax_.update(s, [&](const auto& corrections) { o_.scale_rows(corrections); }, pending);
          p_.pack(s);
        }
      } else {
        softmax_.update(
            s,
            [&](const auto& corrections) {
              if (!is_first) pv.scale_rows(corrections);
            },
            pending);
        if constexpr (!kIsLone) apply_dropout<kVariant>(s, patch);
        // GEMM 2 reads p_, so it must end before P_j goes there.
        pv.finish();
        if (kUnmasked || j_ > 0) shared_.v_pipeline.release(j_ - 1);
        p_.pack(s);
      }
      overwrite_o_ = is_first;
      ++j_;
    }

    // Starts GEMM 2. The block's very first tile has none before it, so that GEMM is of leftovers, and is thrown away.
    template <bool kUnmasked>
    ANYATTN_DEVICE void start_pv(Pv& pv) {
      if (kUnmasked || j_ > 0) shared_.v_pipeline.wait(j_ - 1);
      pv.start(p_, columns_of(shared_.v[shared_.v_pipeline.stage(j_ + kStages - 1)]));
    }

    const Params& params_;
    Shared& shared_;
    const Divisor& tile_queries_;
    const int warp_;
    const PingPongBarrier<kConsumers> ping_pong_;
    OnlineSoftmax<16> softmax_;
    Head head_;  // Only a kernel with options keeps these two.
    int queries_[2];
    int next_bias_key_ = -1;  // The bias of the tile that begins here is on its way.
    Fragment<16, kValueDim> o_;
    RegisterOperand<T, kKeys> p_;
    unsigned j_ = 0;           // This counts the tiles of K over all of the block's work tiles.
    unsigned work_count_ = 0;  // This counts the work tiles that have begun.
    bool overwrite_o_ = true;  // The next GEMM 2 is the first of its work tile.
  };
};

}  // namespace anyattn::cuda::sm90
