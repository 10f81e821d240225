// These kernels make backward's row statistics, and the sinks' gradient, which follows from them.
#include "core/problem.hpp"
#include "cuda/host/runtime.hpp"
#include "cuda/instance.cuh"
#include "cuda/passes/passes.hpp"
#include "cuda/passes/row_shifts.cuh"
#include "cuda/tile/fragment.cuh"
#include "cuda/tile/sequence.cuh"
#include "cuda/tile/store.cuh"

namespace anyattn::cuda {
namespace {

template <class T>
ANYATTN_DEVICE float dot_of_vectors(uint4 a, uint4 b) {
  const auto dot = [](uint32_t x, uint32_t y) {
    if constexpr (kIsF32<T>) {
      return __uint_as_float(x) * __uint_as_float(y);
    } else {
      const float2 first = ptx::unpack<T>(x);
      const float2 second = ptx::unpack<T>(y);
      return first.x * second.x + first.y * second.y;
    }
  };
  return dot(a.x, b.x) + dot(a.y, b.y) + dot(a.z, b.z) + dot(a.w, b.w);
}

// Three bf16 numbers hold all 24 bits of an f32.
ANYATTN_DEVICE void split(float value, uint32_t (&pairs)[2]) {
  const auto upper = [](float whole) { return __uint_as_float(__float_as_uint(whole) & 0xffff0000U); };
  const float rest = value - upper(value);
  pairs[0] = ptx::pack<BF16>(upper(value), upper(rest));
  pairs[1] = ptx::pack<BF16>(rest - upper(rest), 0);
}

ANYATTN_DEVICE StatsRecord record_of(float lse, float delta) {
  StatsRecord record;
  split(lse, record.lse);
  split(delta, record.delta);
  return record;
}

ANYATTN_DEVICE float d_lse_of(const Params& params, const Sequence& sequence, int head, int row) {
  return params.d_lse.data == nullptr
             ? 0
             : element<float>(params.d_lse, sequence.batch_index, head, sequence.q_begin + row);
}

// The first block prepares for the later kernels, and each other takes a work tile. Those do not look for bad offsets,
// since nobody would then read what they write. With a bias or ALiBi, rows may need kShifts too.
template <class T, bool kShifts>
struct PrepareRowStats : DependentLaunch {
  static constexpr int kLanesInRow = 4;
  static constexpr int kThreads = kRowPassTile * kLanesInRow;
  static constexpr int kBlocksPerSm = 8;

  ANYATTN_DEVICE static void run(const Params& params, const Schedule& schedule, const DqAccum& dq_accum,
                                 const Counters& counters) {
    if (blockIdx.x == 0) {
      ptx::wait_for_earlier_kernels();
      if (threadIdx.x < counters.count) counters.data[threadIdx.x] = 0;
      return record_bad_offsets(params);
    }
    wait_for_lengths(params);
    const WorkTile work = find_work_tile<Side::queries>(params, schedule, blockIdx.x - 1, false);
    ptx::wait_for_earlier_kernels();
    if (work.idle) return;
    if (dq_accum.sum == DqSum::direct) fill_unvisited_dq(params, work);
    const float lse = write_stats(params, work, dq_accum);
    if constexpr (kShifts) RowShifts<T, kThreads>{params, work}.write(__syncthreads_or(rules::is_coarse_lse(lse)) != 0);
  }

  // A kernel that writes dq directly skips the tiles of queries that see no key.
  ANYATTN_DEVICE static void fill_unvisited_dq(const Params& params, const WorkTile& work) {
    const Sequence& sequence = work.sequence;
    const int row = work.first + threadIdx.x / kLanesInRow;
    const rules::Range rows{row, row + 1};
    const rules::Range keys = rules::keys_of_any_row(sequence.band, rows);
    const bool is_visited =
        keys.lo < keys.hi && (tile_mask_flags(params, sequence, work.head, rows, keys) & rules::kSomeVisible) != 0;
    if (is_visited || row >= sequence.q_span) return;
    fill_row<core::kMaxHeadDim>(query_rows<T>(params.dq, sequence, work.head, params.head_dim).from(row));
  }

  // Gives the lse of the thread's row, or -inf if that is not in use.
  ANYATTN_DEVICE static float write_stats(const Params& params, const WorkTile& work, const DqAccum& dq_accum) {
    constexpr int kVector = 16 / sizeof(T);
    const Sequence& sequence = work.sequence;
    const int row = work.first + threadIdx.x / kLanesInRow;
    const int lane = threadIdx.x % kLanesInRow;

    float lse = -kInfinity;
    float delta = 0;
    if (row < sequence.band.rows) {
      lse = element<float>(params.lse, sequence.batch_index, work.head, sequence.q_begin + row);
      if (lane == 0) delta = -d_lse_of(params, sequence, work.head, row);
      const T* const out = query_rows<T>(params.out, sequence, work.head, 0).from(row).data;
      const T* const d_out = query_rows<T>(params.d_out, sequence, work.head, 0).from(row).data;
      // Each round has the loads of four vectors of each operand in flight.
      constexpr int kStep = kLanesInRow * kVector;
#pragma unroll 1
      for (int first = lane * kVector; first < params.value_dim; first += 4 * kStep) {
        uint4 left[4]{};
        uint4 right[4]{};
#pragma unroll
        for (int n = 0; n < 4; ++n) {
          if (first + n * kStep >= params.value_dim) continue;
          left[n] = __ldcg(reinterpret_cast<const uint4*>(out + first + n * kStep));
          right[n] = __ldcg(reinterpret_cast<const uint4*>(d_out + first + n * kStep));
        }
#pragma unroll
        for (int n = 0; n < 4 && first + n * kStep < params.value_dim; ++n)
          delta += dot_of_vectors<T>(left[n], right[n]);
      }
    }
    delta = lanes_sum<kLanesInRow>(delta);
    const int first_of_tile = row >> params.row_stats.log2_tile << params.row_stats.log2_tile;
    if (first_of_tile >= sequence.band.rows) return -kInfinity;

    const int64_t index = row_stats_index(params, sequence, work.head) + row;
    if (lane == 0) {
      const bool hidden = lse == -kInfinity;
      const RowStats& stats = params.row_stats;
      stats.lse[index] = hidden ? kInfinity : lse;
      stats.delta[index] = hidden ? 0 : delta;
      // A record must be finite. The rows that it cannot hide that way lie outside the band, which does.
      if (stats.records != nullptr)
        stats.records[index] = hidden ? StatsRecord{} : record_of(-lse / params.scale, -delta);
    }
    if (dq_accum.turns != nullptr && row % 16 == 0 && lane < DqAccum::kTurnsInBlock)
      dq_accum.turns[index / 16 * DqAccum::kTurnsInBlock + lane] = 0;
#pragma unroll 4
    for (int column = 4 * lane; column < dq_accum.columns; column += 4 * kLanesInRow) {
      *reinterpret_cast<float4*>(dq_accum.data + index * dq_accum.columns + column) = {};
    }
    return lse;
  }
};

// A block sums one head, in a fixed order.
struct SumSinkGradients {
  static constexpr int kThreads = 1024;
  static constexpr int kBlocksPerSm = 1;

  ANYATTN_DEVICE static void run(const Params& params) {
    const int head = blockIdx.x;
    const float sink = element<float>(params.sinks, 0, head);
    const int teams = params.batch >= 32 ? 32 : 1;  // Each team takes its own sequences.
    const int team_size = kThreads / teams;
    const RowStats& stats = params.row_stats;
    const bool bad_offsets = has_bad_offsets(params);
    float sum = 0;
    for (int batch_index = threadIdx.x / team_size; batch_index < params.batch; batch_index += teams) {
      const Sequence sequence = sequence_of(params, batch_index, bad_offsets);
      const int64_t first = row_stats_index(params, sequence, head);
      sum += __uint_as_float(sequence.filler);
      for (int row = threadIdx.x % team_size; row < sequence.q_span && sink != -kInfinity; row += team_size) {
        if (row < sequence.band.rows) {
          const RowShift shift = stats.shifts == nullptr ? RowShift{} : stats.shifts[first + row];
          sum -= expf(sink - shift.lse - shift.log_sum - stats.lse[first + row]) * stats.delta[first + row];
        } else {
          sum += d_lse_of(params, sequence, head, row);  // A padded row's lse is the sink itself.
        }
      }
    }
    __shared__ float warp_sums[kThreads / 32];
    sum = lanes_sum<32>(sum);
    if (lane_index() == 0) warp_sums[threadIdx.x / 32] = sum;
    __syncthreads();
    sum = lanes_sum<32>(warp_sums[lane_index()]);
    if (threadIdx.x == 0) element<float>(params.dsinks, 0, head) = sum;
  }
};

}  // namespace

void prepare_row_stats(const Params& params, core::DType compute_type, bool renormalises, const Schedule& schedule,
                       const DqAccum& dq_accum, const Counters& counters, Stream stream) {
  const EntryPoint kernel = with_element(compute_type, [&]<class T>(T) {
    return renormalises ? entry_point_of<PrepareRowStats<T, true>>() : entry_point_of<PrepareRowStats<T, false>>();
  });
  launch(kernel, {int64_t{1} + schedule.count}, stream, params, schedule, dq_accum, counters);
}

void sum_sink_gradients(const Params& params, Stream stream) {
  launch(entry_point_of<SumSinkGradients>(), {params.heads}, stream, params);
}

}  // namespace anyattn::cuda
