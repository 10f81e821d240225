#include "core/rounding.hpp"
#include "cuda/host/runtime.hpp"
#include "cuda/instance.cuh"
#include "cuda/passes/passes.hpp"
#include "cuda/tile/dq_accum.cuh"
#include "cuda/tile/store.cuh"

namespace anyattn::cuda {
namespace {

constexpr int kColumns = 32;

// Two warps side by side take each 16 rows.
template <class T>
struct FinishDq : DependentLaunch {
  static constexpr int kThreads = 2 * 32 * kRowPassTile / 16;
  static constexpr int kBlocksPerSm = 8;

  ANYATTN_DEVICE static void run(const Params& params, const Schedule& schedule, const DqAccum& dq_accum,
                                 const AccumOrder& order) {
    wait_for_lengths(params);
    const WorkTile work = find_work_tile<Side::queries>(params, schedule);
    ptx::wait_for_earlier_kernels();
    if (work.idle) return;
    const Sequence& sequence = work.sequence;
    const int row = work.first + warp_index() / 2 * 16;
    for (int column = (2 * blockIdx.y + warp_index() % 2) * kColumns; column < params.head_dim;
         column += 2 * gridDim.y * kColumns) {
      Fragment<16, kColumns> dq{};
      if (row < sequence.band.rows)
        read(dq, dq_accum_at(dq_accum, params, sequence, work.head, row, column), dq_accum.columns - column, order);
      dq.scale(params.scale);
      store_rows(query_rows<T>(params.dq, sequence, work.head, params.head_dim).from(row, column), dq);
    }
  }

  ANYATTN_DEVICE static void read(Fragment<16, kColumns>& dq, const float* corner, int columns, AccumOrder order) {
#pragma unroll
    for (int index = 0; index < kColumns / 2; index += 4) {
      if (2 * index >= DqAccum::kColumnStep && 2 * index >= columns) continue;
      float (&block)[4] = dq.blocks[0][index / 4];
      if (order == AccumOrder::by_lane) {
        const float4 four = __ldcs(reinterpret_cast<const float4*>(corner + accum_offset<AccumOrder::by_lane>(index)));
        block[0] = four.x, block[1] = four.y, block[2] = four.z, block[3] = four.w;
      } else {
#pragma unroll
        for (int n = 0; n < 4; ++n) block[n] = __ldcs(corner + accum_offset<AccumOrder::by_register>(index + n));
      }
    }
  }
};

}  // namespace

void finish_dq(const Params& params, core::DType compute_type, const Schedule& schedule, const DqAccum& dq_accum,
               AccumOrder order, Stream stream) {
  // Where the rows are too few to fill the GPU, a loop over the columns would only add up its loads' latencies.
  constexpr int kFewTiles = 512;
  const int slices = schedule.count <= kFewTiles ? divide_up(params.head_dim, 2 * kColumns) : 1;
  launch(entry_point_for<FinishDq>(compute_type), {schedule.count, slices}, stream, params, schedule, dq_accum, order);
}

}  // namespace anyattn::cuda
