// Forward: each consumer keeps 64 queries. The softmax of one tile of keys runs while the tensor cores multiply the
// tile before it by V, and while they work for the other consumers. That overlap carries on from one piece of work
// into the next.
#pragma once

#include "cuda/instance.hpp"
#include "cuda/sm90/pipeline.cuh"
#include "cuda/sm90/route.cuh"
#include "cuda/sm90/tile.cuh"
#include "cuda/tile/softmax.cuh"

namespace anyattn::cuda::sm90 {

template <class T, int kDim, int kQueries, int kKeys, Variant kVariant, int kQueryStages, int kStages>
struct Forward {
  static constexpr bool kGeneral = kVariant != Variant::plain;
  static constexpr int kGroups = kQueries / kGroupRows;
  static constexpr int kThreads = 128 * (kGroups + 1);
  static constexpr bool kStartsEarly = true;
  static constexpr int kBlocksPerSm = 1;
  static constexpr Tiling kTiling{format_of(T{}), kDim, kQueries, kKeys, kVariant};

  struct Shared {
    SharedTile<T, kQueries, kDim> q[kQueryStages];
    SharedTile<T, kKeys, kDim> k[kStages], v[kStages];
    Stop stops[kStages];  // they travel with K
    Ring<kQueryStages> q_ring;
    Ring<kStages> k_ring, v_ring;
    WorkQueue queue;
    UnusedKeyFilter filter;  // for V alone, since the scores of such keys are overwritten
  };

  ANYATTN_DEVICE static void run(const Params& params, const Errand& errand) {
    const Maps& maps = errand.maps;
    Shared& shared = shared_storage<Shared>();
    const int warp = start_block([&] {
      ptx::prefetch_map(&maps.q);
      ptx::prefetch_map(&maps.k);
      ptx::prefetch_map(&maps.v);
      shared.q_ring.init(4 * kGroups);
      shared.k_ring.init(4 * kGroups);
      shared.v_ring.init(4 * kGroups);
      shared.queue.init(4 * kGroups);
      shared.filter.init();
    });
    if (warp < 4) {
      if constexpr (kGroups > 1) ptx::give_up_registers<kGroups == 2 ? 40 : 32>();
      if (warp != 0) return;
      if (is_paged(params)) {
        Producer<true>{params, maps, shared}.run(errand.tour);
      } else {
        Producer<false>{params, maps, shared}.run(errand.tour);
      }
    } else {
      if constexpr (kGroups > 1) ptx::take_registers<kGroups == 2 ? 232 : 160>();
      Consumer(params, shared, warp - 4).run();
    }
  }

  // V runs one tile behind K, as it does in the consumers. With kPaged, each lane loads a piece of their tiles.
  template <bool kPaged>
  struct Producer {
    const Params& params;
    const Maps& maps;
    Shared& shared;
    unsigned q_use = 0;
    unsigned use = 0;
    Box values{};
    int unused_values = 0;

    ANYATTN_DEVICE void run(const Tour& tour) {
      shared.queue.template produce<Side::queries, kQueries>(params, tour, [&](const Work& work) {
        follow_route<Side::keys, kKeys, kQueries, kGeneral>(
            params, work, [&](const Stop& stop, bool is_first, int unused) { load(work, stop, is_first, unused); });
      });
      if (use > 0) load_values(unused_values);
    }

    ANYATTN_DEVICE void load(const Work& work, const Stop& stop, bool is_first, int unused) {
      // A single buffer for Q frees late: K goes ahead, and Q waits in the L2 cache.
      if (is_first && kQueryStages == 1 && ptx::elect_one()) shared.q[0].prefetch(maps.q, queries_of(work));
      if (is_first && kQueryStages > 1) load_queries(work);
      Box keys = keys_of(params.k, work, stop.first);
      load_keys(shared.k, shared.k_ring, use, maps.k, keys, 0, &stop);
      if (use > 0) load_values(unused_values);
      if (is_first && kQueryStages == 1) load_queries(work);
      values = keys_of(params.v, work, stop.first);
      unused_values = unused;
      ++use;
#pragma unroll 1
      for (int tile = 1; tile <= stop.steady; ++tile, ++use) {
        keys = kPaged ? keys_of(params.k, work, stop.first + tile * kKeys) : keys.below(kKeys);
        load_keys(shared.k, shared.k_ring, use, maps.k, keys, 0);
        load_values(0);
        values = kPaged ? keys_of(params.v, work, stop.first + tile * kKeys) : values.below(kKeys);
      }
    }

    ANYATTN_DEVICE Box queries_of(const Work& work) const {
      return box_of<Side::queries>(params, params.q, work.sequence, work.head, work.first);
    }

    ANYATTN_DEVICE Box keys_of(const Matrix& matrix, const Work& work, int first) const {
      return kPaged ? paged_box_of(params, matrix, work.sequence, work.kv_head,
                                   first + min(own_piece(), kKeys - maps.page_piece))
                    : box_of<Side::keys>(params, matrix, work.sequence, work.kv_head, first);
    }

    ANYATTN_DEVICE int own_piece() const { return lane_index() * maps.page_piece; }

    ANYATTN_DEVICE void load_queries(const Work& work) {
      ptx::Barrier& full = shared.q_ring.acquire(q_use);
      if (ptx::elect_one()) {
        full.arrive_expecting(sizeof shared.q[0]);
        shared.q[shared.q_ring.stage(q_use)].load(maps.q, queries_of(work), full);
      }
      ++q_use;
    }

    ANYATTN_DEVICE void load_values(int unused) const {
      load_keys(shared.v, shared.v_ring, use - 1, maps.v, values, unused);
    }

    ANYATTN_DEVICE void load_keys(SharedTile<T, kKeys, kDim>* tiles, Ring<kStages>& ring, unsigned number,
                                  const CUtensorMap& map, const Box& box, int unused,
                                  const Stop* stop = nullptr) const {
      ptx::Barrier& full = ring.acquire(number);
      ptx::Barrier& landed = shared.filter.barrier_for(unused, full);
      const unsigned stage = ring.stage(number);
      if (ptx::elect_one()) {
        if (stop != nullptr) shared.stops[stage] = *stop;
        landed.arrive_expecting(sizeof tiles[0]);
        if (!kPaged) tiles[stage].load(map, box, landed);
      }
      if constexpr (kPaged) {
        __syncwarp();
        if (own_piece() < kKeys) tiles[stage].load(map, box, landed, own_piece());
        __syncwarp();
      }
      shared.filter.hand_on(tiles + stage, 1, unused, full);
    }
  };

  class Consumer {
   public:
    ANYATTN_DEVICE Consumer(const Params& params, Shared& shared, int warp)
        : params_(params), shared_(shared), warp_(warp), turns_(warp / 4), softmax_(score_unit<kGeneral>(params)) {}

    ANYATTN_DEVICE void run() {
      for (bool begins = true;;) {
        const Softmax<16> ended = softmax_;
        bool over = false;
        if (begins) {
          over = warp_uniform(shared_.queue.await(works_begun_).idle);
          if (!over) shared_.q_ring.await(works_begun_);
          ++works_begun_;
          softmax_ = Softmax<16>(score_unit<kGeneral>(params_));
        }
        Stop stop{};
        if (over) {
          start_values<false>();
          await_products<0>(out_);
        } else {
          stop = shared_.stops[shared_.k_ring.await(use_)].read_as_warp();
          attend<false>(stop, begins);
        }
        if (begins && works_begun_ > 1) {
          const Work& work = shared_.queue[works_begun_ - 2];
          ended.template finish<T>(out_, params_, work.sequence, work.head, work.first + 16 * warp_);
          shared_.queue.release(works_begun_ - 2);
        }
        if (over) return;
        if constexpr (!kGeneral) {
#pragma unroll 1
          for (int left = stop.steady; left > 0; --left) {
            shared_.k_ring.await(use_);
            attend<true>({}, false);
          }
        }
        begins = stop.last();
      }
    }

   private:
    // The very first tile has none before it. Its product is of leftovers, and is thrown away.
    template <bool kSteady>
    ANYATTN_DEVICE void start_values() {
      if (kSteady || use_ > 0) shared_.v_ring.await(use_ - 1);
      start_adding_product<T>(out_, weights_, columns_of(shared_.v[shared_.v_ring.stage(use_ + kStages - 1)]),
                              !out_is_stale_);
    }

    // Weighs one tile, while adding the one before to out_: which, if this one `begins`, is still the earlier work's.
    template <bool kSteady>
    ANYATTN_DEVICE void attend(const Stop& stop, bool begins) {
      Fragment<16, kKeys> scores;
      turns_.take();
      start_product<T>(scores, rows_of(shared_.q[shared_.q_ring.stage(works_begun_ - 1)], warp_ / 4 * kGroupRows),
                       rows_of(shared_.k[shared_.k_ring.stage(use_)]));
      start_values<kSteady>();
      turns_.pass();
      await_products<1>(scores);
      shared_.k_ring.release(use_);
      if (stop.last()) shared_.q_ring.release(works_begun_ - 1);

      const Work& work = shared_.queue[works_begun_ - 1];
      const Patch<T, Side::queries> patch{params_,    work.sequence, stop.head, work.first + 16 * warp_,
                                          stop.first, stop.step()};
      finish_scores<kGeneral>(scores, patch);
      softmax_.weigh(scores, [&](const auto& corrections) {
        if (begins) return;
        await_products<0>(out_);
        out_.scale_rows(corrections);
      });
      drop_weights<kGeneral>(scores, patch);
      await_products<0>(out_);
      if (kSteady || use_ > 0) shared_.v_ring.release(use_ - 1);
      weights_.pack(scores);
      out_is_stale_ = begins;
      ++use_;
    }

    const Params& params_;
    Shared& shared_;
    const int warp_;
    const Turns<kGroups> turns_;
    Softmax<16> softmax_;
    Fragment<16, kDim> out_;
    Packed<T, kKeys> weights_;
    unsigned use_ = 0;
    unsigned works_begun_ = 0;
    bool out_is_stale_ = true;
  };
};

}  // namespace anyattn::cuda::sm90
