// These tests run the Vulkan driver under faults and small limits.
#include <anyattn/vulkan.h>
#include <gmock/gmock.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <cmath>
#include <future>
#include <optional>
#include <semaphore>
#include <thread>
#include <utility>

#include "testkit/conformance.hpp"
#include "tests/sample.hpp"
#include "tests/shader/vulkan_fixture.hpp"

namespace anyattn::tests {
namespace {

TEST_F(Vulkan, SplitsTensorsThatAreLargerThanABinding) {
  adapter.capabilities.binding_bytes = 64 << 10;  // This holds one head of these cases, or in decode one GQA group.
  const std::vector<testkit::Case> cases = {
      {.name = "grouped", .sizes = {3, 4, 70, 150, 64, 2}, .options = {.causal = true}},
      {.name = "bshd", .sizes = {2, 3, 140}, .options = {.layout = Layout::bshd}},
      {.name = "reversed",
       .sizes = {2, 3, 140},
       .storage_of = {{"k", {.negative = testkit::kBatch | testkit::kHeads}}}},
      {.name = "bias", .sizes = {1, 2, 200, 150}, .bias = testkit::Bias{}, .forward_only = true},
      {.name = "masks",
       .sizes = {3, 2, 70, 150},
       .mask = testkit::Mask{},
       .ranges = testkit::KeyRanges{},
       .block_mask = testkit::BlockMask{},
       .relative = testkit::RelativeBias{}},
      {.name = "decode", .sizes = {3, 8, 1, 200, 64, 2}},
      {.name = "listed", .sizes = {1, 32, 20, 100, 64, 2}, .top_k = testkit::TopK{}}};
  const Tally tally = conformance_of(start(), cases);
  for (const std::string& fault : tally.faults) ADD_FAILURE() << fault;
  EXPECT_EQ(tally.passed, 13);  // Each portable pass counts, and the last two cases in decode.
}

TEST_F(Vulkan, WalksATileMaskOfSeveralWords) { expect_conformance(start(), {mask_cases().front()}); }

// Runs backward with the gradients filled with ones, and expects all of them to become `expected`.
void expect_gradients(const Device& device, const core::Axes& q_extent, int64_t keys, const Shape& bias_shape,
                      const View& q_lengths = {}, float expected = 0) {
  const auto ones = [&](const Shape& shape) {
    const int64_t count = View(nullptr, DType::f32, shape).element_count();
    return Tensor::from_host(device, std::vector<float>(count, 1), shape);
  };
  const auto [batch, heads, queries, dim] = q_extent;
  const Tensor q = ones({batch, heads, queries, dim});
  const Tensor k = ones({batch, heads == 0 ? 0 : 1, keys, dim});
  const Tensor lse = ones({batch, heads, queries});
  const Tensor sinks = ones({heads});
  const Tensor bias = ones(bias_shape);
  const std::array gradients = {ones(k.shape()), ones(k.shape()), ones({heads}), ones(bias_shape)};
  Operands operands;
  operands.q = operands.out = operands.d_out = operands.dq = q;
  operands.k = operands.v = k;
  operands.lse = lse;
  operands.sinks = sinks;
  operands.bias = bias;
  operands.q_lengths = q_lengths;
  operands.dk = gradients[0];
  operands.dv = gradients[1];
  operands.dsinks = gradients[2];
  operands.dbias = gradients[3];
  Attention(device, {}).run(Pass::backward, operands);
  for (const Tensor& gradient : gradients) {
    EXPECT_THAT(gradient.to_host(), testing::Each(testing::NanSensitiveFloatEq(expected)));
  }
}

// Walking the batch and the heads of these calls would take hours.
TEST_F(Vulkan, GivesZeroGradientsAtOnceWithoutQueries) {
  constexpr int64_t kHuge = 1 << 29;
  constexpr int64_t kMany = 1 << 16;
  const Device device = start();
  expect_gradients(device, {kHuge, 1 << 20, 0, 16}, 0, {1});
  expect_gradients(device, {kHuge, kMany, 0, 16}, 0, {kHuge, kMany, 0, 1});
  expect_gradients(device, {kMany, kMany, 0, 1}, 2, {kMany, 1, 2});
  expect_gradients(device, {kHuge, 0, 1000, 16}, 1000, {1000, 1});
  expect_gradients(device, {0, kMany, kHuge, 16}, 0, {kMany, kHuge, 0});
}

TEST_F(Vulkan, ChecksLengthsEvenWithoutQueries) {
  const Device device = start();
  for (const int32_t length : {0, 1}) {
    const Tensor q_lengths = Tensor::from_host(device, std::array{length}, {1});
    expect_gradients(device, {1, 1 << 12, 0, 16}, 2, {2}, q_lengths, length == 0 ? 0 : NAN);
  }
}

TEST_F(Vulkan, ALostDeviceIsAnErrorFromThenOn) {
  const Problem problem(start(), small);
  {
    const Replaced lost(&Api::vkQueueSubmit,
                        [](VkQueue, uint32_t, const VkSubmitInfo*, VkFence) { return VK_ERROR_DEVICE_LOST; });
    EXPECT_EQ(refusal([&] { problem.run(Pass::forward); }, ANYATTN_DEVICE_ERROR),
              "Vulkan failed in submitting work: the device is lost");
  }
  EXPECT_TRUE(refusal([&] { problem.device.synchronize(); }, ANYATTN_DEVICE_ERROR).ends_with("is lost"));
  EXPECT_TRUE(refusal([&] { (void)problem.q.to_host(); }, ANYATTN_DEVICE_ERROR).ends_with("is lost"));
  EXPECT_TRUE(refusal([&] { Buffer(problem.device, 16); }, ANYATTN_DEVICE_ERROR).ends_with("is lost"));
}

TEST_F(Vulkan, RunningOutOfMemoryLeavesTheDeviceUsable) {
  const Problem problem(start(), small);
  EXPECT_TRUE(refusal([&] { Buffer(problem.device, size_t{1} << 60); }, ANYATTN_OUT_OF_MEMORY)
                  .starts_with("vulkan:test cannot"));
  {
    const Replaced full(&Api::vkAllocateMemory, [](VkDevice, const VkMemoryAllocateInfo*, const VkAllocationCallbacks*,
                                                   VkDeviceMemory*) { return VK_ERROR_OUT_OF_DEVICE_MEMORY; });
    EXPECT_EQ(refusal([&] { problem.run(Pass::forward); }, ANYATTN_OUT_OF_MEMORY),
              "Vulkan failed in allocating a buffer: the device is out of memory");
  }
  problem.run(Pass::forward);
  EXPECT_EQ(problem.faults(Pass::forward), "");
}

TEST_F(Vulkan, SmallCallsShareASubmissionExceptOnAnEnginesQueue) {
  static int submissions = 0;
  for (const auto& [submission, expected] :
       {std::pair{shader::Submission::at_once, 3}, {shader::Submission::saved_up, 1}}) {
    const Problem problem(start(submission), small);
    submissions = 0;
    const Replaced counted(&Api::vkQueueSubmit,
                           [](VkQueue queue, uint32_t count, const VkSubmitInfo* info, VkFence fence) {
                             ++submissions;
                             return Replaced<PFN_vkQueueSubmit>::real(queue, count, info, fence);
                           });
    for (int call = 0; call < 3; ++call) problem.run(Pass::forward);
    problem.device.synchronize();
    EXPECT_EQ(submissions, expected);
    EXPECT_EQ(problem.faults(Pass::forward), "");
  }
}

TEST_F(Vulkan, OneThreadRunsWhileAnotherCompiles) {
  static std::counting_semaphore<> is_compiling(0);
  static std::binary_semaphore has_run(0);
  const Problem problem(start(), small);
  const Plan forward = problem.plan(Pass::forward);
  const Replaced stalled(&Api::vkCreateComputePipelines, [](auto...) {
    is_compiling.release();
    if (!has_run.try_acquire_for(std::chrono::minutes(2))) return VK_ERROR_UNKNOWN;
    has_run.release();
    return VK_ERROR_OUT_OF_HOST_MEMORY;
  });
  auto other = std::async(std::launch::async,
                          [&] { return refusal([&] { (void)problem.plan(Pass::backward); }, ANYATTN_OUT_OF_MEMORY); });
  ASSERT_TRUE(is_compiling.try_acquire_for(std::chrono::minutes(2)));
  forward.run(problem.operands);
  EXPECT_EQ(problem.faults(Pass::forward), "");
  has_run.release();
  EXPECT_EQ(other.get(), "Vulkan failed in compiling a shader: the host is out of memory");
}

// The fork comes while work is in flight, and while another thread holds the device's lock.
TEST_F(Vulkan, AForkedChildIsToldToSpawnAndFreesNothing) {
#ifdef __SANITIZE_THREAD__
  GTEST_SKIP() << "ThreadSanitizer cannot follow a fork of several threads";
#endif
  static std::binary_semaphore is_locked(0);
  static std::binary_semaphore has_forked(0);
  std::optional<Problem> problem(std::in_place, start(), small);
  std::optional<Plan> plan = problem->plan(Pass::forward);
  plan->run(problem->operands);
  const std::jthread holder([core = problem->device.c()->device.get()] {
    core->with_scratch(0, nullptr, [](core::Buffer) {
      is_locked.release();
      has_forked.acquire();
    });
  });
  is_locked.acquire();
  const pid_t child = fork();
  if (child == 0) {
    alarm(120);
    const auto is_refused = [](const std::function<void()>& call) {
      return refusal(call, ANYATTN_DEVICE_UNAVAILABLE).ends_with("start method \"spawn\"");
    };
    const bool all_are =
        is_refused([&] { plan->run(problem->operands); }) && is_refused([&] { problem->run(Pass::backward); }) &&
        is_refused([&] { std::ignore = problem->q.to_host(); }) && is_refused([&] { problem->device.synchronize(); }) &&
        is_refused([&] { Buffer(problem->device, 16); });
    plan.reset();
    problem.reset();
    _exit(all_are ? 0 : 1);
  }
  has_forked.release();
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
  EXPECT_EQ(problem->faults(Pass::forward), "");
}

TEST_F(Vulkan, TheValidationLayerIsHeard) {
  if (!drivers::vulkan::is_validating()) GTEST_SKIP() << "ANYATTN_VULKAN_VALIDATION is not set";
  const Device device = start();
  const Buffer started(device, 16);
  const Replaced wrong(&Api::vkCreateBuffer, [](VkDevice owner, const VkBufferCreateInfo* info,
                                                const VkAllocationCallbacks* allocator, VkBuffer* buffer) {
    VkBufferCreateInfo useless = *info;
    useless.usage = 0;
    return Replaced<PFN_vkCreateBuffer>::real(owner, &useless, allocator, buffer);
  });
  const std::string message = refusal([&] { Buffer(device, 16); }, ANYATTN_INTERNAL_ERROR);
  EXPECT_TRUE(message.starts_with("Vulkan's validation layer says: ")) << message;
}

TEST_F(Vulkan, AFindingDuringACompilationFailsItsCase) {
  if (!drivers::vulkan::is_validating()) GTEST_SKIP() << "ANYATTN_VULKAN_VALIDATION is not set";
  static std::atomic<bool> has_erred = false;
  const Replaced wrong_once(&Api::vkCreateShaderModule,
                            [](VkDevice owner, const VkShaderModuleCreateInfo* info,
                               const VkAllocationCallbacks* allocator, VkShaderModule* module) {
                              VkShaderModuleCreateInfo flagged = *info;
                              flagged.flags = has_erred.exchange(true) ? 0 : 1;
                              return Replaced<PFN_vkCreateShaderModule>::real(owner, &flagged, allocator, module);
                            });
  small.forward_only = true;
  EXPECT_EQ(conformance_of(start(), {small}, "portable").faults.size(), 1U);
}

TEST_F(Vulkan, RefusesMemoryAndStreamsThatAreNotItsOwn) {
  Problem problem(start(), small);
  const Plan plan = problem.plan(Pass::forward);
  EXPECT_EQ(refusal([&] { plan.run(problem.operands, {.stream = this}); }), "stream is not one of vulkan:test's");
  const Buffer short_buffer(problem.device, 256);
  problem.operands.k = View(short_buffer.data(), DType::f32, problem.k.shape());
  EXPECT_EQ(refusal([&] { plan.run(problem.operands); }), "k reaches outside its buffer of 256 bytes");
  const Tensor on_host(Device::open("cpu"), problem.k.shape(), DType::f32);
  problem.operands.k = on_host;
  EXPECT_EQ(refusal([&] { plan.run(problem.operands); }), "k is not in a buffer of vulkan:test");
}

TEST(VulkanInterop, RefusesWhatIsMissing) {
  const anyattn_vulkan_engine nothing{.size = sizeof nothing};
  anyattn_device* device = nullptr;
  EXPECT_EQ(refusal([&] { check(anyattn_vulkan_device_adopt(&nothing, &device)); }), "engine.instance is null");
  void* handle = nullptr;
  EXPECT_EQ(refusal([&] { check(anyattn_vulkan_buffer_adopt(Device::open("cpu").c(), nullptr, 16, &handle)); }),
            "device is cpu, but must be a vulkan:engine device");
}

}  // namespace
}  // namespace anyattn::tests
