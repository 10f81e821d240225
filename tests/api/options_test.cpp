// Each option must reach the kernel through the C++ API. The conformance cases judge the values.
#include <gtest/gtest.h>

#include <map>

#include "tests/api/support.hpp"

namespace anyattn::tests {
namespace {

// The extents are equal, so that the same tensors serve either layout.
constexpr testkit::Sizes kTinySizes{1, 4, 4, 4, 8};

class EachOption : public testing::TestWithParam<std::string> {
 protected:
  // The result must differ from every earlier one.
  void expect_new(const std::string& name, const Options& options, const Operands& more = {}) {
    const Output result = Attention(device, options).forward(problem.q, problem.k, problem.v, more);
    const auto [earlier, is_new] = names_.emplace(result.out.to_host(), name);
    EXPECT_TRUE(is_new) << name << " gives the result of " << earlier->second;
  }

  Device device = Device::open(GetParam());
  Problem problem{device, {.name = "", .sizes = kTinySizes}};
  Tensor four = Tensor::from_host(device, std::vector{0.5F, 1.0F, 0.25F, 2.0F}, {4});

 private:
  std::map<std::vector<float>, std::string> names_;
};

TEST_P(EachOption, ChangesOut) {
  const Tensor two = Tensor::from_host(device, std::vector{2}, {1});
  const Tensor mask = Tensor::from_bytes(device, std::as_bytes(std::span("\1\0\1")), {4}, DType::boolean);
  const Tensor seed = Tensor::from_bytes(device, std::as_bytes(std::span("1234567")), {}, DType::i64);
  expect_new("plain", {});
  expect_new("layout", {.layout = Layout::bshd});
  expect_new("causal", {.causal = true});
  expect_new("window.left", {.window = {.left = 1}});
  expect_new("window.right", {.window = {.right = 1}});
  expect_new("q_offset", {.causal = true, .q_offset = -1});
  expect_new("scale", {.scale = 0});
  expect_new("softcap", {.softcap = 1});
  expect_new("dropout", {.dropout = 0.5});
  expect_new("seed", {.dropout = 0.5, .seed = 1});
  expect_new("device seed", {.dropout = 0.5}, {.seed = seed});
  expect_new("q_lengths", {}, {.q_lengths = two});
  expect_new("kv_lengths", {}, {.kv_lengths = two});
  expect_new("kv_starts", {}, {.kv_starts = two});
  expect_new("q_offsets", {.causal = true}, {.q_offsets = two});
  expect_new("mask", {}, {.mask = mask});
  expect_new("bias", {}, {.bias = four});
  expect_new("alibi_slopes", {}, {.alibi_slopes = four});
  expect_new("sinks", {}, {.sinks = four});
  expect_new("key_ranges", {}, {.key_ranges = Tensor::from_host(device, std::vector{1, 3}, {2})});
  const Tensor block = Tensor::from_host(device, std::vector{0}, {1});
  const Tensor pattern = Tensor::from_host(device, std::vector(128, 0b1001), {1, 64, 2});
  expect_new("block_mask", {}, {.block_mask = block, .block_patterns = pattern});
  expect_new("relative_bias", {}, {.relative_bias = View(four.data(), DType::f32, {4, 3}, {0, 1})});
}

TEST_P(EachOption, VarlenOffsetsChangeOut) {
  const View rows(problem.q.data(), DType::f32, {4, 4, 8});
  const auto attend = [&](int32_t q_split, int32_t k_split) {
    const Tensor q_offsets = Tensor::from_host(device, std::vector{0, q_split, 4}, {3});
    const Tensor k_offsets = Tensor::from_host(device, std::vector{0, k_split, 4}, {3});
    const Operands more{.cu_seqlens_q = q_offsets, .cu_seqlens_k = k_offsets};
    return Attention(device).forward(rows, rows, rows, more).out.to_host();
  };
  EXPECT_NE(attend(2, 2), attend(1, 2));
  EXPECT_NE(attend(2, 2), attend(2, 1));
}

TEST_P(EachOption, ChangesTheGradients) {
  const Attention attention(device);
  const Tensor by_distance = Tensor::from_host(device, std::vector(12, 0.5F), {4, 3});
  Operands more{.bias = four, .sinks = four, .relative_bias = by_distance};
  const Output forward = attention.forward(problem.q, problem.k, problem.v, more);
  const auto backward = [&](BiasGrad bias_grad) {
    return attention.backward(problem.d_out, problem.q, problem.k, problem.v, forward.out, forward.lse, more,
                              bias_grad);
  };
  const Gradients plain = backward(BiasGrad::compute);
  EXPECT_FALSE(backward(BiasGrad::skip).dbias);
  more.d_lse = forward.lse;
  const Gradients through_lse = backward(BiasGrad::compute);
  for (const auto gradient :
       {&Gradients::dq, &Gradients::dk, &Gradients::dbias, &Gradients::dsinks, &Gradients::d_relative_bias}) {
    EXPECT_NE((plain.*gradient).to_host(), (through_lse.*gradient).to_host());
  }
}

std::vector<std::string> present_backends() {
  std::vector<std::string> names;
  for (const Backend& backend : backends()) {
    if (!backend.devices.empty()) names.push_back(backend.name);
  }
  return names;
}

INSTANTIATE_TEST_SUITE_P(On, EachOption, testing::ValuesIn(present_backends()),
                         [](const auto& backend) { return backend.param; });

}  // namespace
}  // namespace anyattn::tests
