// This forward pass is for MLA's heads of 576 and 512 columns. A block takes 64 packed GQA rows, whose O fills the
// registers of two warpgroups. For each tile j of 64 keys:
//
//   the first warpgroup    S_j = Q K_j^T, P_j = exp(S_j - m), and O += P_j V_j for the left half of the columns
//   the second             O += P_j V_j for the right half, with the P_j that the first hands over
//
// Four loader warps gather the rows into two stages. Where v is a view of k, one stage serves as both K_j and V_j, and
// the next tile arrives meanwhile. Otherwise K and V have a stage each.
#pragma once

#include "cuda/mla/arguments.hpp"
#include "cuda/sm90/pipeline.cuh"
#include "cuda/sm90/tile.cuh"
#include "cuda/tile/epilogue.cuh"
#include "cuda/tile/key_finder.cuh"

namespace anyattn::cuda::mla {

using namespace sm90;

template <class T, int kDim>
struct Forward : DependentLaunch {
  static constexpr int kValueDim = 512, kHalf = kValueDim / 2, kQueries = kWarpgroupRows, kKeys = 64;
  static constexpr int kLoaders = 4, kLoaderRows = kKeys / kLoaders;
  static constexpr int kThreads = 3 * 128;
  static constexpr int kBlocksPerSm = 1;
  static constexpr Tiling kTiling{format_of(T{}), kDim, kValueDim, kQueries, kKeys, Variant::general};

  // A thread of the second warpgroup reads what the same thread of the first has written.
  struct HandOver {
    uint4 p[kKeys / 16][128];
    float2 corrections[128];
  };

  struct Shared {
    SharedTile<T, kQueries, kDim> q;
    SharedTile<T, kKeys, kDim> stages[2];
    HandOver hand_over;
    uint16_t absent[2][kLoaders];  // A bit is set for each entry of key_indices that gives no visible key.
    Pipeline<1> q_pipeline, hand_over_pipeline;
    Pipeline<2> pipeline;
  };
  static_assert(sizeof(Shared) <= 227 * 1024);

  const Params& params;
  const Arguments& arguments;
  const WorkTile& work;
  Shared& shared;
  int warp;  // This counts within the warpgroup.

  ANYATTN_DEVICE static void run(const Params& params, const Arguments& arguments) {
    Shared& shared = shared_storage<Shared>();
    const int warp = warp_index();
    if (threadIdx.x == 0) {
      shared.q_pipeline.init(1, kLoaders);
      shared.pipeline.init(8, kLoaders);
      shared.hand_over_pipeline.init(128, 128);
    }
    wait_for_lengths(params);
    WorkTile work = find_work_tile<Side::queries, true>(params, arguments.schedule);
    ptx::wait_for_earlier_kernels();
    if (warp_uniform(work.idle)) return;
    if (__syncthreads_or(finds_bad_page(params, work, threadIdx.x, kThreads)) != 0) work.sequence.filler = kNanBits;
    const Forward block{{}, params, arguments, work, shared, warp % 4};
    if (warp < 4) {
      ptx::give_up_registers<72>();
      block.load();
    } else if (warp < 8) {
      ptx::take_registers<240>();
      block.lead();
    } else {
      ptx::take_registers<192>();
      block.follow();
    }
  }

  ANYATTN_DEVICE KeyFinder<kKeys> keys() const {
    return {params, arguments.indices, work, static_cast<int>(arguments.schedule.tile_size.value)};
  }

  ANYATTN_DEVICE QueryRow row_at(int row) const { return packed_row(params, work, arguments.schedule.tile_size, row); }

  ANYATTN_DEVICE void load() const {
    const int first_row = warp * kLoaderRows;
    const int own_row = first_row + lane_index() % kLoaderRows;
    KeyFinder<kKeys> finder = keys();
    VisibleTile tile = finder.next();
    if (!tile) return;
    FoundKey found = finder.find(tile, own_row);
    const QueryRow row = row_at(own_row);
    const Rows<uint16_t> q = query_rows<uint16_t>(params.q, work.sequence, row.head, 0).from(row.query);
    shared.q.template gather<kLoaderRows, 4, true>(first_row, q.used > 0 ? q.data : nullptr, params.head_dim);
    arrive_after_gather(shared.q_pipeline.full[0]);

    for (unsigned count = 0; tile; tile = finder.next(), found = finder.find(tile, own_row)) {
#pragma unroll 1
      for (int of_v = 0; of_v < (arguments.v_within_k ? 1 : 2); ++of_v, ++count) {
        const auto* const start = found.row_in<uint16_t>(params, of_v != 0 ? params.v : params.k, work.kv_head);
        const int columns = of_v != 0 ? params.value_dim : params.head_dim;
        const UnalignedRows& layout = of_v != 0 ? params.unaligned_v : params.unaligned_k;
        const unsigned absent = __ballot_sync(kWholeWarp, start == nullptr);
        ptx::Barrier& full = shared.pipeline.acquire(count);
        if (ptx::elect_one()) shared.absent[count % 2][warp] = absent;
        if (absent == 0 && columns == kDim && layout.columns == 0) {
          shared.stages[count % 2].template gather<kLoaderRows, 4, false>(first_row, start, kDim);
        } else {
          shared.stages[count % 2].template gather_kv<kLoaderRows, 2, true>(first_row, start, 0, columns, layout);
        }
        arrive_after_gather(full);
      }
    }
    ptx::cp_async_wait_all();
  }

  ANYATTN_DEVICE void lead() const {
    const QueryRow rows[2] = {row_at(16 * warp + lane_row()), row_at(16 * warp + lane_row() + row_step(1))};
    const int thread = threadIdx.x % 128;
    OnlineSoftmax<16> softmax(arguments.has_plain_scores ? params.scale : 1);
    Fragment<16, kHalf> o{};
    KeyFinder<kKeys> finder = keys();
    unsigned count = 0, handed = 0;
    VisibleTile next = finder.next();
    if (next) shared.q_pipeline.wait(0);
    for (; next; ++count) {
      VisibleTile tile = next;
      const unsigned stage = shared.pipeline.wait(count);
      Fragment<16, kKeys> s;
      start_gemm<T>(s, rows_of(shared.q), rows_of(shared.stages[stage]));  // S_j = Q K_j^T
      const int2 absent = ptx::load_in_first_lane<int2>(shared.absent[stage]);
      next = finder.next();
      wait_for_gemms<0>(s);
      if (!arguments.v_within_k) shared.pipeline.release(count++);
      if (finder.is_listed()) tile.edge = false;
      const PackedGqaPatch<T> patch{params, work.sequence, rows, tile.first, tile};
      if (__builtin_expect(!arguments.has_plain_scores, 0))
        modify_scores(s, patch, NoBiasBuffer{}, [](int, int, float) {});
      if (__builtin_expect(tile.edge || tile.masked, 0)) finish_scores<Variant::masked>(s, patch);
      if (finder.is_listed()) hide_absent(s, warp_uniform(absent.x), warp_uniform(absent.y));
      float2 moved{1, 1};
      softmax.update(s, [&](const auto& corrections) {
        o.scale_rows(corrections);
        moved = {corrections[0], corrections[1]};
      });
      if (__builtin_expect(params.dropout_threshold != 0, 0)) apply_dropout<Variant::dropout>(s, patch);
      RegisterOperand<T, kKeys> p;
      p.pack(s);
      ptx::Barrier& full = shared.hand_over_pipeline.acquire(handed++);
#pragma unroll
      for (int step = 0; step < kKeys / 16; ++step)
        shared.hand_over.p[step][thread] = {p.steps[step][0], p.steps[step][1], p.steps[step][2], p.steps[step][3]};
      shared.hand_over.corrections[thread] = moved;
      full.arrive();
      start_values(o, p, count, 0);
      finish_values(o, count);
    }
    // The final states are handed over in the place of P.
    const FinalStates states{{softmax.state(0), softmax.state(1)}};
    ptx::Barrier& full = shared.hand_over_pipeline.acquire(handed);
    reinterpret_cast<FinalStates&>(shared.hand_over.p[0][thread]) = states;
    full.arrive();
    finish(states, o, 0);
  }

  ANYATTN_DEVICE void follow() const {
    const int thread = threadIdx.x % 128;
    Fragment<16, kHalf> o{};
    KeyFinder<kKeys> finder = keys();
    unsigned taken = 0;
    for (unsigned count = 0; finder.next(); ++count) {
      if (!arguments.v_within_k) {
        shared.pipeline.wait(count);
        shared.pipeline.release(count++);
      }
      shared.hand_over_pipeline.wait(taken);
      RegisterOperand<T, kKeys> p;
#pragma unroll
      for (int step = 0; step < kKeys / 16; ++step) {
        const uint4 words = shared.hand_over.p[step][thread];
        p.steps[step][0] = words.x, p.steps[step][1] = words.y, p.steps[step][2] = words.z, p.steps[step][3] = words.w;
      }
      const float2 moved = shared.hand_over.corrections[thread];
      shared.hand_over_pipeline.release_as_lane(taken++);
      if (__any_sync(kWholeWarp, moved.x != 1 || moved.y != 1)) o.scale_rows({moved.x, moved.y});
      start_values(o, p, count, kHalf);
      finish_values(o, count);
    }
    shared.hand_over_pipeline.wait(taken);
    finish(FinalStates(reinterpret_cast<const FinalStates&>(shared.hand_over.p[0][thread])), o, kHalf);
  }

  ANYATTN_DEVICE static void hide_absent(Fragment<16, kKeys>& s, unsigned low, unsigned high) {
    if (__builtin_expect((low | high) == 0, 1)) return;
    const unsigned own[2] = {low >> lane_column(), high >> lane_column()};
    s.each([&](float& score, int, int c) {
      if ((own[column_step(c) / 32] >> column_step(c) % 32 & 1U) != 0) score = -kInfinity;
    });
  }

  // O += P_j V_j
  ANYATTN_DEVICE void start_values(Fragment<16, kHalf>& o, const RegisterOperand<T, kKeys>& p, unsigned count,
                                   int column) const {
    start_accumulating_gemm<T>(o, p, columns_of(shared.stages[shared.pipeline.wait(count)], column / kPanelColumns));
  }

  ANYATTN_DEVICE void finish_values(Fragment<16, kHalf>& o, unsigned count) const {
    wait_for_gemms<0>(o);
    shared.pipeline.release(count);
  }

  ANYATTN_DEVICE void finish(const FinalStates& states, Fragment<16, kHalf>& o, int column) const {
    finish_forward<T>(states, o, params, work, {column, params.value_dim},
                      [&](const WorkTile&, int r) { return row_at(16 * warp + lane_row() + row_step(r)); });
  }
};

}  // namespace anyattn::cuda::mla
