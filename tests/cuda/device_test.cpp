// These tests cover contexts, pointers and scratch memory, and what long work needs of its tile scheduler.
#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <future>

#include "cuda/host/runtime.hpp"
#include "testkit/harness/buffer_layout.hpp"
#include "tests/api/support.hpp"

namespace anyattn::tests {
namespace {

class Cuda : public testing::Test {
 protected:
  void SetUp() override {
    const std::string reason = refusal([] { Device::open("cuda"); }, ANYATTN_DEVICE_UNAVAILABLE);
    if (reason.starts_with("device ")) GTEST_SKIP() << reason;
  }

  static Problem small_problem() {
    return {Device::open("cuda"), {.name = "", .sizes = {2, 4, 200, 300}, .dtype = DType::f16}};
  }

  static void on_a_new_thread(const std::function<void()>& work) { std::async(std::launch::async, work).get(); }
};

TEST_F(Cuda, APlanRunsAsTheFirstCallOfANewThread) {
  const Problem problem = small_problem();
  for (const Pass pass : {Pass::forward, Pass::backward}) {
    const Plan plan = problem.plan(pass);
    const Workspace workspace(problem.device, plan);
    on_a_new_thread([&] {
      for (int run = 0; run < 2; ++run) plan.run(problem.operands, workspace.launch());
    });
    EXPECT_EQ(problem.faults(pass), "");
  }
}

// A context that stayed current would be one that some call had made on the wrong GPU, or would redirect the caller.
TEST_F(Cuda, AThreadWithoutAContextIsLeftWithoutOne) {
  on_a_new_thread([] {
    {
      const Problem problem = small_problem();
      const Plan plan = problem.plan(Pass::backward);
      problem.run(Pass::forward);
      EXPECT_EQ(problem.faults(Pass::forward), "");
      EXPECT_EQ(cuda::current_context(), nullptr);
    }
    EXPECT_EQ(cuda::current_context(), nullptr) << "after freeing";
  });
}

TEST_F(Cuda, TheCallersContextStaysCurrent) {
  on_a_new_thread([] {
    int count = 0;
    cuda::check(cudaGetDeviceCount(&count), "counting devices");
    cuda::check(cudaSetDevice(count - 1), "choosing a device");
    auto* const callers = cuda::current_context();
    small_problem().run(Pass::forward);
    EXPECT_EQ(cuda::current_context(), callers);
  });
}

TEST_F(Cuda, HostMemoryIsRefusedAndTheDeviceSurvives) {
  int reads_host_memory = 0;
  cuda::check(cudaDeviceGetAttribute(&reads_host_memory, cudaDevAttrPageableMemoryAccess, 0), "describing a device");
  if (reads_host_memory != 0) GTEST_SKIP() << "this GPU can read any host memory";
  const Problem problem = small_problem();
  std::vector<float> on_host(problem.k.element_count());
  Operands operands = problem.operands;
  operands.k = View(on_host.data(), DType::f16, problem.k.shape());
  EXPECT_EQ(refusal([&] { Attention(problem.device).run(Pass::forward, operands); }),
            "k is not in memory that cuda:0 can reach");
  problem.run(Pass::forward);
  EXPECT_EQ(problem.faults(Pass::forward), "");
}

TEST_F(Cuda, ScratchMemoryNeedsNoPool) {
  cuda::Gpu gpu{};
  gpu.has_memory_pools = false;
  int value = 0;
  cuda::lend_scratch(gpu, sizeof value, nullptr, [&](core::Buffer scratch) {
    cuda::check(cudaMemsetAsync(scratch.handle, 1, sizeof value), "filling");
    cuda::check(cudaMemcpyAsync(&value, scratch.handle, sizeof value, cudaMemcpyDeviceToHost), "downloading");
  });
  EXPECT_EQ(value, 0x01010101);
}

TEST_F(Cuda, AForkedChildIsToldToSpawn) {
  const Problem problem = small_problem();
  const pid_t child = fork();
  if (child == 0)
    _exit(refusal([&] { problem.run(Pass::forward); }, ANYATTN_DEVICE_ERROR).ends_with("spawn it") ? 0 : 1);
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
}

// The counter is all that an even forward pass keeps in its workspace.
TEST_F(Cuda, LongWorkTakesItsTilesFromACounter) {
  const Device device = Device::open("cuda");
  if (std::ranges::count(device.kernels(), "sm90") == 0) GTEST_SKIP() << "only Hopper's kernels are persistent";
  const auto workspace_bytes = [&](int length) {
    const testkit::Case spec{.name = "", .sizes = {4, 16, length, length, 128}, .dtype = DType::bf16};
    return Plan(device, Pass::forward, {}, testkit::BufferLayout(spec).operands(nullptr)).workspace_bytes();
  };
  EXPECT_EQ(workspace_bytes(512), 0U);
  EXPECT_GT(workspace_bytes(4096), 0U);
}

}  // namespace
}  // namespace anyattn::tests
