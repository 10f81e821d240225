// These tests run a plan's self-test, on a device that passes for hardware and whose compiler can be made to err.
#include <gmock/gmock.h>

#include <atomic>
#include <condition_variable>
#include <future>
#include <mutex>

#include "api/self_test.hpp"
#include "shader/params.h"
#include "shader/programs.hpp"
#include "tests/sample.hpp"
#include "tests/shader/vulkan_fixture.hpp"

namespace anyattn::tests {
namespace {

using testing::HasSubstr;

const testkit::Case kFewRows{.name = "few", .sizes = {1, 2, 3, 90}, .dtype = DType::f16};
std::atomic<int> tests_run = 0;

Device tested(drivers::Adapter adapter, drivers::Kind kind = drivers::Kind::integrated) {
  adapter.capabilities.kind = kind;
  tests_run = 0;
  const auto counted = [](const std::shared_ptr<core::Device>& device, const std::string& kernel,
                          const shader::Variant& variant) {
    ++tests_run;
    return api::self_test_fault(device, kernel, variant);
  };
  return Device(new anyattn_device{shader::device("vulkan:test", std::move(adapter), counted)});
}

TEST_F(Vulkan, APlanTestsOnlyWhatItNeedsAndOnlyOnce) {
  Problem problem(tested(adapter), kFewRows);
  EXPECT_EQ(tests_run, 0);
  for (int call = 0; call < 2; ++call) EXPECT_EQ(problem.plan(Pass::forward).kernel(), "decode");
  EXPECT_EQ(tests_run, 1);
  problem.inputs.options.kernel = "portable";
  EXPECT_EQ(problem.plan(Pass::forward).kernel(), "portable");
  EXPECT_EQ(tests_run, 2);

  std::ignore = Problem(tested(adapter, drivers::Kind::software), kFewRows).plan(Pass::forward);
  EXPECT_EQ(tests_run, 0);
}

TEST_F(Vulkan, ThreadsShareOneTest) {
  const Problem problem(tested(adapter), kFewRows);
  const auto plan = [&] { return std::string(problem.plan(Pass::forward).kernel()); };
  auto other = std::async(std::launch::async, plan);
  EXPECT_EQ(plan(), "decode");
  EXPECT_EQ(other.get(), "decode");
  EXPECT_EQ(tests_run, 1);
}

#ifdef __GLIBC__
// Returns once `count` threads have called it, and says whether they did so in time.
template <int count>
bool meet() {
  static std::mutex mutex;
  static std::condition_variable changed;
  static int arrived = 0;
  std::unique_lock lock(mutex);
  ++arrived;
  changed.notify_all();
  return changed.wait_for(lock, std::chrono::minutes(1), [] { return arrived >= count; });
}

TEST_F(Vulkan, APlansPipelinesCompileSideBySide) {
  adapter.capabilities.kind = drivers::Kind::integrated;  // A software device compiles one at a time.
  const Problem problem(start(), small);
  // The first try settles the kernel's test, beside which its pipelines would otherwise compile.
  const auto plan = [&] { return refusal([&] { std::ignore = problem.plan(Pass::backward); }, ANYATTN_OUT_OF_MEMORY); };
  {
    const Replaced full(&Api::vkCreateComputePipelines, [](auto...) { return VK_ERROR_OUT_OF_HOST_MEMORY; });
    EXPECT_THAT(plan(), HasSubstr("compiling"));
  }
  static std::atomic<bool> was_alone = false;
  const Replaced stalled(&Api::vkCreateComputePipelines, [](auto...) {
    if (!meet<2>()) was_alone = true;
    return VK_ERROR_OUT_OF_HOST_MEMORY;
  });
  EXPECT_THAT(plan(), HasSubstr("compiling"));
  EXPECT_FALSE(was_alone);
}

// Backward has three pipelines, and the test is the fourth to arrive.
TEST_F(Vulkan, APlansPipelinesCompileBesideItsTest) {
  adapter.capabilities.kind = drivers::Kind::integrated;
  const auto waiting = [](const std::shared_ptr<core::Device>&, const std::string&, const shader::Variant&) {
    return std::string(meet<4>() ? "" : "waited in vain");
  };
  const Problem problem(Device(new anyattn_device{shader::device("vulkan:test", adapter, waiting)}), small);
  const Replaced stalled(&Api::vkCreateComputePipelines,
                         [](auto...) { return meet<4>() ? VK_ERROR_OUT_OF_HOST_MEMORY : VK_ERROR_UNKNOWN; });
  EXPECT_THAT(refusal([&] { std::ignore = problem.plan(Pass::backward); }, ANYATTN_OUT_OF_MEMORY),
              HasSubstr("compiling"));
}
#endif

TEST_F(Vulkan, TheProgramsForQuantisedCachesHaveATestOfTheirOwn) {
  const Device device = tested(adapter);
  EXPECT_EQ(Problem(device, kFewRows).plan(Pass::forward).kernel(), "decode");
  const Tally tally = conformance_of(device, {testkit::quantised(kFewRows, Format::q8_0, Format::q4_0)}, "decode");
  EXPECT_THAT(tally.faults, testing::IsEmpty());
  EXPECT_EQ(tally.passed, 1);
  EXPECT_EQ(tests_run, 2);
}

TEST_F(Vulkan, AKernelThatMiscomputesIsDroppedAndTheDeviceKept) {
  thread_local bool is_decode = false;
  const Replaced watched(
      &Api::vkCreateShaderModule, [](VkDevice owner, const VkShaderModuleCreateInfo* info,
                                     const VkAllocationCallbacks* allocator, VkShaderModule* module) {
        // The driver adds only to the start of a module.
        const std::span tail = shader::programs::kDecode.spirv.subspan(shader::programs::kDecode.spirv.size() / 2);
        const std::span code(info->pCode, info->codeSize / sizeof(uint32_t));
        is_decode = code.size() >= tail.size() && std::ranges::equal(code.last(tail.size()), tail);
        return Replaced<PFN_vkCreateShaderModule>::real(owner, info, allocator, module);
      });
  const Replaced wrong_decode(
      &Api::vkCreateComputePipelines,
      [](VkDevice owner, VkPipelineCache cache, uint32_t count, const VkComputePipelineCreateInfo* info,
         const VkAllocationCallbacks* allocator, VkPipeline* pipeline) {
        VkSpecializationInfo constants = *info->stage.pSpecializationInfo;
        std::array<uint32_t, drivers::kConstants> misread{};
        misread[shader::kKeyFormat] = misread[shader::kValueFormat] = shader::kBf16;
        if (is_decode) constants.pData = misread.data();
        VkComputePipelineCreateInfo edited = *info;
        edited.stage.pSpecializationInfo = &constants;
        return Replaced<PFN_vkCreateComputePipelines>::real(owner, cache, count, &edited, allocator, pipeline);
      });
  Problem problem(tested(adapter), kFewRows);
  EXPECT_EQ(problem.plan(Pass::forward).kernel(), "portable");
  problem.run(Pass::forward);
  EXPECT_EQ(problem.faults(Pass::forward), "");
  problem.inputs.options.kernel = "decode";
  // Any other status would have the conformance list skip the kernel's cases.
  EXPECT_THAT(refusal([&] { problem.run(Pass::forward); }, ANYATTN_DEVICE_ERROR),
              AllOf(testing::StartsWith("on vulkan:test, kernel decode failed its self-test in f16 at head dim 64"),
                    HasSubstr(" of out is "), HasSubstr("please report")));
}

TEST_F(Vulkan, LackOfMemoryOrALostDeviceIsNoVerdict) {
  const Problem problem(tested(adapter), kFewRows);
  const auto plan = [&] { std::ignore = problem.plan(Pass::forward); };
  {
    const Replaced full(&Api::vkCreateComputePipelines, [](auto...) { return VK_ERROR_OUT_OF_HOST_MEMORY; });
    EXPECT_EQ(refusal(plan, ANYATTN_OUT_OF_MEMORY), "Vulkan failed in compiling a shader: the host is out of memory");
  }
  const Replaced lost(&Api::vkQueueSubmit, [](auto...) { return VK_ERROR_DEVICE_LOST; });
  EXPECT_EQ(refusal(plan, ANYATTN_DEVICE_ERROR), "Vulkan failed in submitting work: the device is lost");
  EXPECT_EQ(tests_run, 2);
}

TEST_F(Vulkan, TheSelfTestLeavesAnEnginesQueueAlone) {
  static VkQueue used = VK_NULL_HANDLE;
  static std::set<VkQueue> all_used;
  const Replaced watched(&Api::vkQueueSubmit,
                         [](VkQueue queue, uint32_t count, const VkSubmitInfo* info, VkFence fence) {
                           all_used.insert(used = queue);
                           return Replaced<PFN_vkQueueSubmit>::real(queue, count, info, fence);
                         });
  adapter.open_another = adapter.open;
  const Problem problem(tested(adapter), kFewRows);
  VkQueue engines = used;
  all_used.clear();
  EXPECT_EQ(problem.plan(Pass::forward).kernel(), "decode");
  EXPECT_THAT(all_used, testing::ElementsAre(testing::Ne(engines)));
}

// A false alarm would cost a user the fastest kernel. This takes many pipelines, so it is slow on lavapipe.
TEST_F(Vulkan, DISABLED_EveryKernelPassesItsSelfTestInEveryVariant) {
  adapter.capabilities = offered;
  const Device device = start();
  for (const std::string& kernel : device.kernels()) {
    for (const DType dtype : {DType::f16, DType::bf16, DType::f32}) {
      for (const int dim : {32, 64, 128, 256}) {
        Problem problem(device, {.name = "few", .sizes = {1, 1, 3, 9, dim}, .dtype = dtype});
        problem.inputs.options.kernel = kernel;
        for (const Pass pass : {Pass::forward, Pass::backward}) {
          if (refusal([&] { std::ignore = problem.plan(pass); }, ANYATTN_UNSUPPORTED).starts_with("on ")) continue;
          const shader::Variant variant{static_cast<core::Pass>(pass), static_cast<core::DType>(dtype), dim, dim};
          EXPECT_EQ(api::self_test_fault(device.c()->device, kernel, variant), "") << kernel;
        }
      }
    }
  }
}

}  // namespace
}  // namespace anyattn::tests
