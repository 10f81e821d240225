// These tests run the tile operations alone. Elements are -1, 0 and 1, so every product is exact.
#include <cuda_runtime_api.h>
#include <gtest/gtest.h>

#include <anyattn/anyattn.hpp>
#include <limits>
#include <random>

#include "cuda/instance.hpp"
#include "cuda/sm90/arguments.hpp"
#include "tests/cuda/tile_kernels.hpp"

namespace anyattn::tests {
namespace {

using Square = std::vector<float>;
constexpr size_t kSide = kTileSide;

Square random_square(unsigned seed) {
  std::minstd_rand engine(seed);
  Square square(kSide * kSide);
  for (float& element : square) element = static_cast<float>(engine() % 3) - 1;
  return square;
}

Square transposed(const Square& square) {
  Square result(square.size());
  for (size_t index = 0; index < square.size(); ++index)
    result[index] = square[(index % kSide * kSide) + (index / kSide)];
  return result;
}

Square product(const Square& left, const Square& right) {
  Square result(left.size());
  for (size_t index = 0; index < result.size(); ++index) {
    for (size_t inner = 0; inner < kSide; ++inner)
      result[index] += left[(index / kSide * kSide) + inner] * right[(inner * kSide) + (index % kSide)];
  }
  return result;
}

template <class Multiply>
void expect_exact_products(const Multiply& multiply) {
  const Device device = Device::open("cuda");
  for (const int b_rows : {kTileSide, 41, 1}) {
    const Square a = random_square(1);
    Square b = random_square(2);
    std::ranges::fill(std::span(b).subspan(b_rows * kSide), std::numeric_limits<float>::quiet_NaN());
    const Tensor stored_a = Tensor::from_host(device, a, {kTileSide, kTileSide}, DType::bf16);
    const Tensor stored_b = Tensor::from_host(device, b, {kTileSide, kTileSide}, DType::bf16);
    const Tensor result(device, {3, kTileSide, kTileSide}, DType::f32);
    cuda::Params params{};
    params.q = {stored_a.data(), 0, 0, kTileSide};
    params.k = {stored_b.data(), 0, 0, kTileSide};
    params.q_len = params.kv_len = params.head_dim = kTileSide;
    params.packed_heads.value = 1;
    multiply(params, b_rows, static_cast<float*>(result.data()));
    ASSERT_EQ(cudaDeviceSynchronize(), cudaSuccess);

    std::ranges::fill(std::span(b).subspan(b_rows * kSide), 0.0F);
    const Square s = product(a, transposed(b));
    Square expected;
    for (const Square& each : {s, product(s, b), product(transposed(s), b)})
      expected.insert(expected.end(), each.begin(), each.end());
    EXPECT_EQ(result.to_host(), expected) << b_rows << " rows";
  }
}

int compute_capability_major() {
  int major = 0;
  return cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, 0) == cudaSuccess ? major : 0;
}

TEST(Tiles, Sm80LoadsStoresAndMultiplies) {
  if (compute_capability_major() < 8) GTEST_SKIP() << "no CUDA device";
  expect_exact_products(multiply_sm80);
}

TEST(Tiles, Sm90LoadsStoresAndMultiplies) {
  if (compute_capability_major() != 9) GTEST_SKIP() << "no Hopper device";
  expect_exact_products([](const cuda::Params& params, int b_rows, float* result) {
    const cuda::Tiling tiling{core::Format::bf16, kTileSide, kTileSide, kTileSide, kTileSide, cuda::Variant::plain};
    multiply_sm90(params, cuda::sm90::make_tensor_maps(params, tiling), b_rows, result);
  });
}

}  // namespace
}  // namespace anyattn::tests
