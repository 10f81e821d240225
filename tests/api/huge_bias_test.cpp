// Tests backward beside a huge bias, in the ways of calling that the conformance cases do not have.
#include <gtest/gtest.h>

#include "tests/api/support.hpp"

namespace anyattn::tests {
namespace {

// One query of zeros gives its keys equal probability, so with d_out = 1 each element of dv is 1 over the number of all
// its keys.
std::vector<float> dv_of_shard(const Device& device, float bias, int64_t keys, int64_t shard_keys) {
  const auto filled = [&](const Shape& shape, float value) {
    return Tensor::from_host(device, std::vector<float>(View(nullptr, DType::f32, shape).element_count(), value), shape,
                             DType::f32);
  };
  const Tensor q = filled({1, 1, 1, 8}, 0);
  const Tensor kv = filled({1, 1, keys, 8}, 1);
  const Tensor shard = filled({1, 1, shard_keys, 8}, 1);
  const Tensor biases = filled({1}, bias);
  const Attention attention(device);
  const Output whole = attention.forward(q, kv, kv, {.bias = biases});
  return attention.backward(filled({1, 1, 1, 8}, 1), q, shard, shard, whole.out, whole.lse, {.bias = biases})
      .dv.to_host();
}

TEST(HugeBias, ARowThatItWhollyMasksSharesItsGradientEvenly) {
  for (const Device& device : Device::all()) {
    for (const float dv : dv_of_shard(device, -1e9F, 4, 4)) ASSERT_NEAR(dv, 0.25, 1e-6) << device.name();
  }
}

TEST(HugeBias, AShardWithTheGlobalLseKeepsItsShare) {
  for (const Device& device : Device::all()) {
    for (const float dv : dv_of_shard(device, -1e4F, 8, 7)) ASSERT_NEAR(dv, 0.125, 2e-4) << device.name();
  }
}

TEST(HugeBias, TheCallersThreadsNeedNothingOfTheWorkspace) {
  Problem problem(
      Device::open("cpu"),
      {.name = "",
       .sizes = {1, 2, 100, 300},
       .options = {.threads = 3},
       .bias = testkit::Bias{.value_at = [](const testkit::Index& pair) { return pair[2] % 2 == 0 ? -1e9F : 0; }}});
  const Tensor bias = problem.tensor(problem.inputs.bias);
  problem.operands.bias = bias;
  problem.run(Pass::forward);
  const Plan plan = problem.plan(Pass::backward);
  const Workspace workspace(problem.device, plan);
  const std::vector<uint8_t> leftovers(plan.workspace_bytes(), 0x3c);
  Launch launch = workspace.launch();
  launch.thread_count = 3;
  for (launch.thread_index = 0; launch.thread_index < launch.thread_count; ++launch.thread_index) {
    workspace.buffer.upload(leftovers.data(), leftovers.size());
    plan.run(problem.operands, launch);
  }
  EXPECT_EQ(problem.faults(Pass::backward), "");
}

}  // namespace
}  // namespace anyattn::tests
