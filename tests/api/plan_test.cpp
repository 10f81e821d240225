#include <fmt/format.h>
#include <gtest/gtest.h>

#include "testkit/harness/block_sizes.hpp"
#include "tests/api/support.hpp"

namespace anyattn::tests {
namespace {

constexpr testkit::Sizes kSizes{1, 2, 70, 90};

TEST(Plans, RunOnOtherMemoryAndOutliveWhatMadeThem) {
  for (const Device& device : Device::all()) {
    const Problem problem(device, {.name = "second", .sizes = kSizes});
    for (const Pass pass : {Pass::forward, Pass::backward}) {
      const Plan plan = Problem(Device::open(device.name()), {.name = "first", .sizes = kSizes}).plan(pass);
      const Workspace workspace(device, plan);
      plan.run(problem.operands, workspace.launch());
      EXPECT_EQ(problem.faults(pass), "");
    }
  }
}

TEST(Plans, ReportTheKernelAndBlockSizesThatWereForced) {
  for (const Device& device : Device::all()) {
    // With so few queries every kernel takes it. AMX has only bf16, and some GPUs' matrix units only f16.
    const DType dtype = device.name() == "cpu" ? DType::bf16 : DType::f16;
    const Problem problem(device, {.name = "", .sizes = {1, 2, 16, 90}, .dtype = dtype});
    for (const std::string& kernel : device.kernels()) {
      for (const Options& options :
           testkit::with_every_block_size(device, Pass::forward, {.kernel = kernel}, problem.operands)) {
        const Plan plan(device, Pass::forward, options, problem.operands);
        EXPECT_EQ(plan.kernel(), kernel);
        EXPECT_TRUE(options.block_q == 0 ? plan.block_q() > 0 : plan.block_q() == options.block_q);
        EXPECT_TRUE(options.block_kv == 0 ? plan.block_kv() > 0 : plan.block_kv() == options.block_kv);
      }
    }
  }
}

TEST(Plans, RefuseABlockSizeWithThoseOnOffer) {
  for (const Device& device : Device::all()) {
    const Problem problem(device, {.name = "", .sizes = kSizes, .options = {.block_kv = 17}});
    const std::string message = refusal([&] { (void)problem.plan(Pass::forward); }, ANYATTN_UNSUPPORTED);
    EXPECT_TRUE(message.starts_with(fmt::format("on {}, kernel ", device.name()))) << message;
    EXPECT_NE(message.find("has no block_kv of 17; it has "), std::string::npos) << message;
  }
}

TEST(Plans, OnAGpuKeepTheAlignmentAndTheThreadsToThemselves) {
  const Device device = Device::open("best");
  if (device.name() == "cpu") GTEST_SKIP() << "there is no GPU";
  Problem problem(device, {.name = "", .sizes = kSizes});
  const Plan plan = problem.plan(Pass::forward);
  const Workspace workspace(device, plan);
  Launch launch = workspace.launch();
  launch.thread_count = 2;
  EXPECT_EQ(refusal([&] { plan.run(problem.operands, launch); }),
            fmt::format("thread_count is 2, but the caller's threads cannot do {}'s work", device.name()));
  problem.operands.q = View(problem.k.data(), DType::f32, problem.q.shape(), problem.q.strides(), 4);
  EXPECT_EQ(refusal([&] { plan.run(problem.operands, workspace.launch()); }),
            "q's address is not a multiple of 16 bytes, but in the plan it is");
}

class CpuPlan : public testing::Test {
 protected:
  std::string refused_run() {
    const std::vector<std::byte> before = problem.bytes(Pass::forward);
    std::string message = refusal([&] { plan.run(problem.operands, launch); });
    EXPECT_TRUE(problem.bytes(Pass::forward) == before);
    return message;
  }

  Problem problem{Device::open("cpu"), {.name = "", .sizes = {1, 2, 3, 4, 4}}};
  Plan plan = problem.plan(Pass::forward);
  Workspace workspace{problem.device, plan};
  Launch launch = workspace.launch();
};

TEST_F(CpuPlan, RefusesOperandsThatDifferBeyondTheirAddresses) {
  const std::string planned = ", but in the plan it is f32 (1, 2, 4, 4) with strides (32, 16, 4, 1)";
  problem.operands.k = problem.k.transposed(2, 3);
  EXPECT_EQ(refused_run(), "k is f32 (1, 2, 4, 4) with strides (32, 16, 1, 4)" + planned);
  problem.operands.k = problem.k.sliced(2, 0, 3);
  EXPECT_EQ(refused_run(), "k is f32 (1, 2, 3, 4) with strides (32, 16, 4, 1)" + planned);
  problem.operands.k = View(problem.k.data(), DType::f16, problem.k.shape());
  EXPECT_EQ(refused_run(), "k is f16 (1, 2, 4, 4) with strides (32, 16, 4, 1)" + planned);
  problem.operands.k = {};
  EXPECT_EQ(refused_run(), "k is absent" + planned);
  problem.operands.k = problem.k;
  problem.operands.sinks = View(problem.q.data(), DType::f32, {2});
  EXPECT_EQ(refused_run(), "sinks is f32 (2) with strides (1), but in the plan it is absent");
}

TEST_F(CpuPlan, IgnoresTheOtherPassAndTheStrideOfAUnitAxis) {
  problem.operands.dq = {};
  problem.operands.k = View(problem.k.data(), DType::f32, problem.k.shape(), {999, 16, 4, 1});
  plan.run(problem.operands, launch);
  EXPECT_EQ(problem.faults(Pass::forward), "");
}

TEST_F(CpuPlan, RefusesAShortOrMisalignedWorkspace) {
  const uint64_t needed = plan.workspace_bytes();
  launch.workspace_offset = 8;
  EXPECT_EQ(refused_run(), "workspace's address is not a multiple of 16 bytes");
  launch.workspace_bytes = needed - 1;
  EXPECT_EQ(refused_run(), fmt::format("workspace has {} bytes, but the plan needs {}", needed - 1, needed));
  launch = {.workspace_bytes = needed};
  EXPECT_EQ(refused_run(), fmt::format("workspace has 0 bytes, but the plan needs {}", needed));
}

TEST_F(CpuPlan, RefusesAThreadIndexOutsideTheCount) {
  launch.thread_index = 2;
  EXPECT_EQ(refused_run(), "thread_index is 2, but must be from 0 to below thread_count, 0");
  launch.thread_count = 2;
  EXPECT_EQ(refused_run(), "thread_index is 2, but must be from 0 to below thread_count, 2");
  launch.thread_index = -1;
  EXPECT_EQ(refused_run(), "thread_index is -1, but must be from 0 to below thread_count, 2");
}

TEST_F(CpuPlan, DoesTheWorkThatItTimes) {
  EXPECT_GT(plan.time(problem.operands, launch, 2), 0);
  EXPECT_EQ(problem.faults(Pass::forward), "");
  EXPECT_EQ(refusal([&] { (void)plan.time(problem.operands, launch, 0); }), "repeats is 0, but must be at least 1");
}

}  // namespace
}  // namespace anyattn::tests
