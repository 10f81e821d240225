#include "cuda/sm80/gemm.cuh"
#include "cuda/sm90/tile.cuh"
#include "tests/cuda/tile_kernels.hpp"

namespace anyattn::tests {
namespace {

using namespace cuda;
using Strip = Fragment<16, kTileSide>;
constexpr int kThreads = 128;

ANYATTN_DEVICE void write(Strip& strip, float* result, int matrix) {
  float* const corner = result + (matrix * kTileSide + 16 * warp_index() + lane_row()) * kTileSide + lane_column();
  strip.each([&](float value, int r, int c) { corner[row_step(r) * kTileSide + column_step(c)] = value; });
}

__global__ void products_sm80(const __grid_constant__ Params params, int b_rows, float* result) {
  __shared__ sm80::SharedTile<BF16, kTileSide, kTileSide> a, b, s;
  a.fetch<kThreads>({static_cast<BF16*>(params.q.data), kTileSide, kTileSide, kTileSide, kTileSide});
  b.fetch<kThreads>({static_cast<BF16*>(params.k.data), kTileSide, b_rows, kTileSide, kTileSide});
  sm80::finish_fetches();
  const int first = 16 * warp_index();
  Strip strips[3]{};
  sm80::gemm<BF16>(strips[0], rows_of(a, first), rows_of(b));
  sm80::gemm<BF16>(strips[1], sm80::in_registers<BF16>(strips[0]), columns_of(b));
  s.store(strips[0], first, 0);
  __syncthreads();
  sm80::gemm<BF16>(strips[2], columns_of(s, first), columns_of(b));
  for (int matrix = 0; matrix < 3; ++matrix) write(strips[matrix], result, matrix);
}

__global__ void products_sm90(const __grid_constant__ Params params, const __grid_constant__ sm90::TensorMaps maps,
                              int b_rows, float* result) {
#if __CUDA_ARCH__ == 900
  __shared__ sm90::SharedTile<BF16, kTileSide, kTileSide> a, b, s;
  __shared__ ptx::Barrier landed;
  if (threadIdx.x == 0) {
    landed.init(1);
    ptx::fence_async();
    landed.arrive_expecting(sizeof a + sizeof b);
    a.load(maps.q, sm90::box_at(params.q, 0, 0, 0, kTileSide, kTileSide), landed);
    b.load(maps.k, sm90::box_at(params.k, 0, 0, 0, b_rows, kTileSide), landed);
  }
  __syncthreads();
  landed.wait(0);
  Strip strips[3]{};
  sm90::start_gemm<BF16>(strips[0], rows_of(a), rows_of(b));
  sm90::wait_for_gemms<0>(strips[0]);
  sm90::RegisterOperand<BF16, kTileSide> operand;
  operand.pack(strips[0]);
  s.store(operand, 16 * warp_index());
  ptx::fence_async();
  __syncthreads();
  sm90::start_gemm<BF16>(strips[1], operand, columns_of(b));
  sm90::start_gemm<BF16>(strips[2], columns_of(s), columns_of(b));
  sm90::wait_for_gemms<0>(strips[1], strips[2]);
  for (int matrix = 0; matrix < 3; ++matrix) write(strips[matrix], result, matrix);
#endif
}

}  // namespace

void multiply_sm80(const Params& params, int b_rows, float* result) {
  products_sm80<<<1, kThreads>>>(params, b_rows, result);
}

void multiply_sm90(const Params& params, const sm90::TensorMaps& maps, int b_rows, float* result) {
  products_sm90<<<1, kThreads>>>(params, maps, b_rows, result);
}

}  // namespace anyattn::tests
