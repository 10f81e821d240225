#include "cuda/host/runtime.hpp"
#include "cuda/instance.cuh"
#include "cuda/passes/passes.hpp"
#include "cuda/tile/dq_sums.cuh"
#include "cuda/tile/store.cuh"

namespace anyattn::cuda {
namespace {

// Two warps side by side take each 16 rows.
template <class T>
struct FinishDq {
  static constexpr int kThreads = 2 * 32 * kRowPassTile / 16;
  static constexpr bool kStartsEarly = true;
  static constexpr int kBlocksPerSm = 8;
  static constexpr int kColumns = DqSums::kColumnStep / 2;

  ANYATTN_DEVICE static void run(const Params& params, const Schedule& schedule, const DqSums& sums,
                                 const SumOrder& order) {
    ptx::let_next_kernel_start();
    const Work work = locate_and_await<Side::queries, kRowPassTile>(params, schedule, blockIdx.x);
    if (work.idle) return;
    const Sequence& sequence = work.sequence;
    const int row = work.first + warp_index() / 2 * 16;
    for (int column = warp_index() % 2 * kColumns; column < params.head_dim; column += 2 * kColumns) {
      Fragment<16, kColumns> dq{};
      if (row < sequence.band.rows) read(dq, dq_sums_at(sums, params, sequence, work.head, row, column), order);
      dq.scale(params.scale);
      store_rows(query_rows<T>(params.dq, sequence, work.head, params.head_dim).from(row, column), dq);
    }
  }

  ANYATTN_DEVICE static void read(Fragment<16, kColumns>& dq, const float* corner, SumOrder order) {
#pragma unroll
    for (int index = 0; index < kColumns / 2; index += 4) {
      float (&block)[4] = dq.blocks[0][index / 4];
      if (order == SumOrder::by_lane) {
        const float4 four = __ldcs(reinterpret_cast<const float4*>(corner + sum_offset<SumOrder::by_lane>(index)));
        block[0] = four.x, block[1] = four.y, block[2] = four.z, block[3] = four.w;
      } else {
#pragma unroll
        for (int n = 0; n < 4; ++n) block[n] = __ldcs(corner + sum_offset<SumOrder::by_register>(index + n));
      }
    }
  }
};

}  // namespace

void finish_dq(const Params& params, core::DType dtype, const Schedule& schedule, const DqSums& sums, SumOrder order,
               Stream stream) {
  launch(entry_for<FinishDq>(dtype), {schedule.count}, stream, params, schedule, sums, order);
}

}  // namespace anyattn::cuda
