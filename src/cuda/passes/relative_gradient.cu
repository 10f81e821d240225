// This kernel finishes the gradient of the relative bias.
#include "core/rounding.hpp"
#include "cuda/instance.cuh"
#include "cuda/passes/passes.hpp"
#include "cuda/tile/sequence.cuh"

namespace anyattn::cuda {
namespace {

// A thread sums one column of one head, in a fixed order.
struct SumRelativeGradient : DependentLaunch {
  static constexpr int kThreads = 256;
  static constexpr int kBlocksPerSm = 4;

  ANYATTN_DEVICE static void run(const Params& params, const Strided& gradient) {
    ptx::wait_for_earlier_kernels();
    bool bad = has_bad_offsets(params);
    for (int batch_index = threadIdx.x; params.has_device_lengths && batch_index < params.batch;
         batch_index += kThreads)
      bad |= sequence_of(params, batch_index, false).is_bad();
    float sum = __syncthreads_or(bad) != 0 ? __uint_as_float(kNanBits) : 0;

    const int64_t columns = 2 * params.relative_bias.radius + 1;
    const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x;
    const int64_t head = index / columns, column = index % columns;
    if (head >= params.heads) return;
    const RelativeSums& sums = params.relative_sums;
#pragma unroll 8
    for (int part = 0; part < sums.parts; ++part) sum += sums.data[(head * sums.parts + part) * columns + column];
    static_cast<float*>(gradient.data)[index_of(gradient, 0, head, 0, column)] = sum;
  }
};

}  // namespace

void sum_relative_gradient(const Params& params, const Strided& d_relative_bias, Stream stream) {
  const int64_t count = int64_t{params.heads} * (2 * params.relative_bias.radius + 1);
  launch(entry_point_of<SumRelativeGradient>(), {divide_up(count, SumRelativeGradient::kThreads)}, stream, params,
         d_relative_bias);
}

}  // namespace anyattn::cuda
