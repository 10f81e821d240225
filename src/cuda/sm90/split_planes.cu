#include "cuda/instance.cuh"
#include "cuda/ptx/sm90.cuh"
#include "cuda/sm90/arguments.hpp"
#include "cuda/sm90/planes.hpp"
#include "cuda/tile/sequence.cuh"

namespace anyattn::cuda::sm90 {
namespace {

struct SplitPlanes : DependentLaunch {
  static constexpr int kThreads = 256;
  static constexpr int kBlocksPerSm = 8;

  ANYATTN_DEVICE static void run(const Splittings& splittings) {
    const Splitting& own = splittings[blockIdx.y];
    const int thread = blockIdx.x * kThreads + threadIdx.x;
    const Quotient place = divide(thread, own.threads_in_row);
    const Quotient row = divide(place.quotient, own.rows);
    const Quotient head = divide(row.quotient, own.heads);
    const auto start_of = [&](const Matrix& matrix) {
      return head.quotient * matrix.batch + head.remainder * matrix.head + row.remainder * matrix.row;
    };
    const int column = place.remainder * kSplitColumns;
    const auto* const from =
        reinterpret_cast<const float4*>(static_cast<const float*>(own.from.data) + start_of(own.from) + column);
    BF16* const to = static_cast<BF16*>(own.to.data) + start_of(own.to) +
                     column / kPanelColumns * kPanelColumns * kF32Planes + column % kPanelColumns;
    ptx::wait_for_earlier_kernels();
    if (thread >= own.threads) return;
    float4 low = column < own.columns ? __ldcg(from) : float4{};
    float4 high = column + 4 < own.columns ? __ldcg(from + 1) : float4{};
#pragma unroll
    for (int plane = 0; plane < kF32Planes; ++plane) {
      *reinterpret_cast<uint4*>(to + plane * kPanelColumns) = {
          ptx::take_plane(low.x, low.y), ptx::take_plane(low.z, low.w), ptx::take_plane(high.x, high.y),
          ptx::take_plane(high.z, high.w)};
    }
  }
};

}  // namespace

EntryPoint split_planes_kernel() { return entry_point_of<SplitPlanes>(); }

}  // namespace anyattn::cuda::sm90
