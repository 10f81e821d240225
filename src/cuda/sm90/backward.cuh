// Backward. A block keeps 128 rows of one side, and the other side streams past:
//
//                 kept      streamed   scores         d_weights        sums
//   keys kept     K, V      Q, dO      K Q^T          V dO^T           dk += dS Q, dv += P dO
//   queries kept  Q, dO     K, V       Q K^T          dO V^T           dq += dS K
//
// With keys kept, a block can also add its part of dq to global memory, for five products in all. Parts that each
// make only some of the gradients take seven or eight, but are deterministic and fit wider heads in registers.
#pragma once

#include "cuda/sm90/dq_adder.cuh"
#include "cuda/sm90/instances.hpp"
#include "cuda/sm90/pipeline.cuh"
#include "cuda/sm90/route.cuh"
#include "cuda/sm90/term_records.cuh"
#include "cuda/sm90/tile.cuh"
#include "cuda/tile/score_gradients.cuh"
#include "cuda/tile/store.cuh"

namespace anyattn::cuda::sm90 {

template <class T, int kDim, int kStreamed, Makes kMakes, Variant kVariant, int kStages>
struct Backward {
  static constexpr bool kGeneral = kVariant != Variant::plain;
  static constexpr bool kKeysKept = kMakes != Makes::dq;
  static constexpr bool kNeedsGradients = kMakes != Makes::dv;
  static constexpr bool kMakesDv = kKeysKept && kMakes != Makes::dk;
  static constexpr bool kAddsDq = kMakes == Makes::all;
  static constexpr bool kFoldsTerms = kKeysKept && !kGeneral;
  static constexpr bool kLanesReadTerms = kKeysKept && kGeneral;  // so each must release the stage
  static constexpr Side kKeptSide = kKeysKept ? Side::keys : Side::queries;
  static constexpr Side kStreamedSide = kKeysKept ? Side::queries : Side::keys;
  static constexpr int kGroups = 2;
  static constexpr int kKept = kGroups * kGroupRows;
  static constexpr int kThreads = 128 * (kGroups + 1);
  static constexpr Tiling kTiling{format_of(T{}), kDim, kKeysKept ? kStreamed : kKept, kKeysKept ? kKept : kStreamed,
                                  kVariant};

  using Sum = Fragment<16, kDim>;
  using Scores = Fragment<16, kStreamed>;
  using Adder = std::conditional_t<kAddsDq, DqAdder<T, kDim, kStreamed, kKept>, NoDqAdder>;

  // The terms come first because compute-sanitizer takes a product to read twice their size.
  struct Shared {
    std::conditional_t<kFoldsTerms, TermRecords<kStreamed>, SharedRowTerms<kStreamed>> terms[kKeysKept ? kStages : 1];
    Stop stops[kStages];
    DqTarget dq_targets[kStages];
    Ring<2> pooled;  // of the adder's tiles
    Ring<1> kept_ring;
    Ring<kStages> ring;
    WorkQueue queue;
    UnusedKeyFilter filter;
    // In each pair, the operand of the scores and then that of d_weights.
    SharedTile<T, kKept, kDim> kept[kNeedsGradients ? 2 : 1];
    SharedTile<T, kStreamed, kDim> streamed[kStages][2];
    [[no_unique_address]] typename Adder::Tiles dq_tiles;
  };
  static_assert(sizeof(Shared) <= 227 * 1024);

  ANYATTN_DEVICE static void run(const Params& params, const Errand& errand, const DqSums& sums) {
    const Maps& maps = errand.maps;
    Shared& shared = shared_storage<Shared>();
    const int warp = start_block([&] {
      constexpr int kReaders = kThreads / 32 - 4;
      ptx::prefetch_map(&maps.k);
      ptx::prefetch_map(&maps.v);
      ptx::prefetch_map(&maps.q);
      ptx::prefetch_map(&maps.d_out);
      shared.kept_ring.init(kReaders);
      shared.ring.init(kLanesReadTerms ? 32 * kReaders : kReaders);
      shared.queue.init(kReaders);
      shared.filter.init();
      if (kAddsDq) shared.pooled.init(kReaders, kReaders);
    });
    if (warp < 4) {
      ptx::give_up_registers<kAddsDq ? 24 : 40>();
      if (warp == 0) Producer{params, maps, shared}.run(errand.tour);
    } else {
      ptx::take_registers<kAddsDq ? 240 : 232>();
      Consumer(params, sums, shared, warp - 4).run();
    }
  }

  struct Producer {
    const Params& params;
    const Maps& maps;
    Shared& shared;
    unsigned kept_use = 0;
    unsigned use = 0;

    // Both operands of one side.
    template <Side kSide>
    struct Pair {
      static constexpr bool kKeys = kSide == Side::keys;
      Box boxes[2];

      ANYATTN_DEVICE Pair(const Params& params, const Work& work, int q_head, int first) {
        const int head = kKeys ? work.kv_head : q_head;
        boxes[0] = box_of<kSide>(params, kKeys ? params.k : params.q, work.sequence, head, first);
        boxes[1] = box_of<kSide>(params, kKeys ? params.v : params.d_out, work.sequence, head, first);
      }

      ANYATTN_DEVICE static const CUtensorMap& map(const Maps& maps, int index) {
        return index == 0 ? (kKeys ? maps.k : maps.q) : (kKeys ? maps.v : maps.d_out);
      }

      template <class Tile, int kCount>
      ANYATTN_DEVICE void load(Tile (&tiles)[kCount], const Maps& maps, ptx::Barrier& full) const {
        full.arrive_expecting(sizeof tiles);
#pragma unroll
        for (int index = 0; index < kCount; ++index) tiles[index].load(map(maps, index), boxes[index], full);
      }

      template <class Tile, int kCount>
      ANYATTN_DEVICE void prefetch(Tile (&)[kCount], const Maps& maps) const {
#pragma unroll
        for (int index = 0; index < kCount; ++index) Tile::prefetch(map(maps, index), boxes[index]);
      }
    };

    ANYATTN_DEVICE void run(const Tour& tour) {
      shared.queue.template produce<kKeptSide, kKept>(params, tour, [&](const Work& work) {
        follow_route<kStreamedSide, kStreamed, kKept, kGeneral>(
            params, work, [&](const Stop& stop, bool is_first, int unused) { load(work, stop, is_first, unused); });
      });
    }

    // The kept tiles have one buffer, which frees late: the first streamed tile goes ahead, and they wait in the L2
    // cache.
    ANYATTN_DEVICE void load(const Work& work, const Stop& stop, bool is_first, int unused) {
      const auto kept = [&] { return Pair<kKeptSide>(params, work, work.head, work.first); };
      if (is_first && use > 0 && ptx::elect_one()) kept().prefetch(shared.kept, maps);
      Pair<kStreamedSide> streamed(params, work, stop.head, stop.first);
      int64_t first_term = row_terms_index(params, work.sequence, stop.head) + stop.first;
      int rows_left = work.sequence.band.rows - stop.first;
#pragma unroll 1
      for (int tile = 0; tile <= stop.steady; ++tile) {
        const unsigned stage = shared.ring.stage(use);
        ptx::Barrier& full = shared.ring.acquire(use++);
        if (ptx::elect_one()) {
          if (tile == 0) shared.stops[stage] = stop;
          if (tile == 0 && kAddsDq) shared.dq_targets[stage] = {static_cast<unsigned>(first_term / 16), rows_left};
          if constexpr (kFoldsTerms) {
            load_terms(shared.terms[stage].records, params.row_terms.records + first_term, rows_left, full);
          } else if constexpr (kLanesReadTerms) {
            load_terms(shared.terms[stage].lses, params.row_terms.lse + first_term, rows_left, full);
            load_terms(shared.terms[stage].deltas, params.row_terms.delta + first_term, rows_left, full);
          }
          streamed.load(shared.streamed[stage], maps, shared.filter.barrier_for(unused, full));
        }
        shared.filter.hand_on(shared.streamed[stage], 2, unused, full);
        if (tile == 0 && is_first) {
          ptx::Barrier& kept_full = shared.kept_ring.acquire(kept_use++);
          const int unused_kept = kKeysKept ? first_key_in_use(params, work.sequence) - work.first : 0;
          if (ptx::elect_one()) kept().load(shared.kept, maps, shared.filter.barrier_for(unused_kept, kept_full));
          shared.filter.hand_on(shared.kept, kNeedsGradients ? 2 : 1, unused_kept, kept_full);
        }
        streamed.boxes[1].row = streamed.boxes[0].row += kStreamed;
        first_term += kStreamed;
        rows_left -= kStreamed;
      }
    }
  };

  class Consumer {
   public:
    ANYATTN_DEVICE Consumer(const Params& params, const DqSums& sums, Shared& shared, int warp)
        : params_(params), sums_(sums), shared_(shared), warp_(warp), turns_(warp / 4) {}

    ANYATTN_DEVICE void run() {
      for (unsigned work_use = 0; !warp_uniform(shared_.queue.await(work_use).idle); ++work_use) {
        const Work& work = shared_.queue[work_use];
        if constexpr (!kKeysKept) own_terms_ = {params_, work.sequence, work.head, work.first + 16 * warp_};
        shared_.kept_ring.await(work_use);
        sum_tiles(work);
        if constexpr (kAddsDq) {
          typename Adder::Half dq;
          adder().start(dq, use_ - 1, shared_.kept[0]);
          await_products<0>(dq);
          shared_.kept_ring.release(work_use);
          send_dq(dq);
        } else {
          shared_.kept_ring.release(work_use);
        }
        store(work);
        shared_.queue.release(work_use);
      }
      if constexpr (kAddsDq) ptx::wait_for_bulk_reads();
    }

   private:
    ANYATTN_DEVICE void sum_tiles(const Work& work) {
      Stop stop{};
      DqTarget target{};
      for (bool first = true; !stop.last(); first = false, ++use_) {
        const unsigned stage = shared_.ring.await(use_);
        if (!kGeneral && stop.steady > 0) {
          --stop.steady;
          stop.flags = 0;
          target = {target.first_block + kStreamed / 16, kStreamed};
        } else {
          stop = shared_.stops[stage].read_as_warp();
          if (kAddsDq) target = shared_.dq_targets[stage].read_as_warp();
        }
        add_tile(work, stop, stage, first);
        lagging_target_ = target;
      }
    }

    ANYATTN_DEVICE void add_tile(const Work& work, const Stop& stop, unsigned stage, bool first) {
      const int own = work.first + 16 * warp_;
      const Patch<T, kKeptSide> patch{
          params_, work.sequence, stop.head, kKeysKept ? stop.first : own, kKeysKept ? own : stop.first, stop.step()};
      Scores scores;
      Scores gradients;
      turns_.take();
      start_scores(scores, stage, 0);
      if constexpr (kNeedsGradients) start_scores(gradients, stage, 1);
      turns_.pass();
      finish_scores(scores, gradients, patch, stage);

      Packed<T, kStreamed> packed_weights;
      Packed<T, kStreamed> packed_gradients;
      if constexpr (kNeedsGradients) packed_gradients.pack(gradients);
      if constexpr (kMakesDv) {
        drop_weights<kGeneral>(scores, patch);
        packed_weights.pack(scores);
      }
      const auto add_products = [&](const auto& meanwhile) {
        const auto& streamed = shared_.streamed[stage];
        if constexpr (kMakesDv) start_adding_product<T>(dv_, packed_weights, columns_of(streamed[1]), !first);
        if constexpr (kNeedsGradients)
          start_adding_product<T>(gradient_, packed_gradients, columns_of(streamed[0]), !first);
        meanwhile();
        await_products<0>();
        if constexpr (kMakesDv) pin(dv_);
        if constexpr (kNeedsGradients) pin(gradient_);
      };
      if constexpr (kAddsDq) {
        adder().pool(use_, packed_gradients);
        if (first) {
          add_products([&] { adder().announce(use_); });
        } else {
          typename Adder::Half dq;
          adder().start(dq, use_ - 1, shared_.kept[0]);
          adder().announce(use_);
          add_products([&] {
            await_products<2>(dq);
            send_dq(dq);
            ptx::end_block(params_.batch);
          });
        }
      } else {
        add_products([] {});
      }
      if constexpr (kLanesReadTerms) {
        shared_.ring.release_as_lane(use_);
      } else {
        shared_.ring.release(use_);
      }
    }

    // Product 0 is the scores, and product 1 d_weights.
    ANYATTN_DEVICE void start_scores(Scores& result, unsigned stage, int product) const {
      ptx::wgmma_fence();
      queue_product<T>(result, rows_of(shared_.kept[product], warp_ / 4 * kGroupRows),
                       rows_of(shared_.streamed[stage][product]), false);
      if constexpr (kFoldsTerms) shared_.terms[stage].queue_addition(result, pickers_[product]);
      ptx::wgmma_commit();
    }

    // A plain kernel takes its exponentials while the second product runs.
    ANYATTN_DEVICE void finish_scores(Scores& scores, Scores& gradients, const Patch<T, kKeptSide>& patch,
                                      unsigned stage) const {
      const auto& terms = [&]() -> const auto& {
        if constexpr (kFoldsTerms) {
          return folded_terms_;
        } else if constexpr (kKeysKept) {
          return shared_.terms[stage];
        } else {
          return own_terms_;
        }
      }();
      if constexpr (kGeneral) {
        await_products<0>(scores);
        if constexpr (kNeedsGradients) {
          pin(gradients);
        } else {
          gradients.fill(0);
        }
        score_gradients<true>(scores, gradients, patch, terms);
      } else {
        await_products<kNeedsGradients ? 1 : 0>(scores);
        plain_probabilities(scores, patch, terms.lse());
        if constexpr (kNeedsGradients) {
          pin(scores);
          ptx::end_block(params_.batch);
          await_products<0>(gradients);
          plain_gradients(scores, gradients, terms.delta());
        }
      }
    }

    ANYATTN_DEVICE Adder adder() const { return {shared_.dq_tiles, shared_.pooled, warp_}; }

    // That of the tile before use_.
    template <class Half>
    ANYATTN_DEVICE void send_dq(const Half& dq) const {
      adder().send(dq, use_ - 1, sums_, lagging_target_);
    }

    ANYATTN_DEVICE void store(const Work& work) {
      if (kNeedsGradients) gradient_.scale(params_.scale);
      if (kGeneral && kMakesDv) dv_.scale(params_.dropout_sum_scale);
      if constexpr (!kKeysKept) {
        store_rows(query_rows<T>(params_.dq, work.sequence, work.head, params_.head_dim).from(work.first + 16 * warp_),
                   gradient_);
      } else if constexpr (kNeedsGradients) {
        store_key_gradient<T>(params_, params_.dk, params_.head_dim, work, 16 * warp_, 0, gradient_);
      }
      if constexpr (kMakesDv) store_key_gradient<T>(params_, params_.dv, params_.value_dim, work, 16 * warp_, 0, dv_);
    }

    const Params& params_;
    const DqSums& sums_;
    Shared& shared_;
    const int warp_;
    const Turns<kAddsDq ? 1 : kGroups> turns_;  // pooling the gradients already staggers the consumers
    const TermPicker pickers_[2] = {TermPicker(0), TermPicker(1)};
    Sum gradient_;  // dk or dq
    Sum dv_;
    FoldedTerms folded_terms_;
    LaneRowTerms own_terms_;
    DqTarget lagging_target_;
    unsigned use_ = 0;
  };
};

}  // namespace anyattn::cuda::sm90
