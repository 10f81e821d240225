// These tests show which runs a plan's graph takes, and which it leaves to be launched one by one.
#include "cuda/host/launch_graph.hpp"

#include <gtest/gtest.h>

#include <array>

#include "cuda/passes/passes.hpp"

namespace anyattn::cuda {
namespace {

using Values = std::array<unsigned, 2>;
constexpr Values kUntouched{7, 7};
constexpr Values kZeroed{};

Owned<cudaStream_t> new_stream() {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "making a stream");
  return {stream, cudaStreamDestroy};
}

class Graph : public testing::Test {
 protected:
  void SetUp() override {
    cudaDeviceProp properties{};
    if (cudaGetDeviceProperties(&properties, 0) != cudaSuccess) GTEST_SKIP() << "there is no CUDA device";
    gpu_.architecture = 10 * properties.major;
    void* memory = nullptr;
    check(cudaMalloc(&memory, sizeof(Values)), "allocating");
    memory_.reset(memory);
    check(cudaMemcpy(memory, kUntouched.data(), sizeof(Values), cudaMemcpyHostToDevice), "uploading");
    check(cudaDeviceSynchronize(), "uploading");
    stream = new_stream();
  }

  [[nodiscard]] LaunchGraph graph_of(int kernels) const {
    return {gpu_, [kernels](const LaunchGraph::Addresses& addresses, Stream on) {
              auto* counters = addresses.workspace.pointer<unsigned>();
              for (int count = 1; count <= kernels; ++count) zero_counters({counters, count}, on);
            }};
  }

  bool runs(LaunchGraph& graph, cudaStream_t on) const { return graph.run({{}, {memory_.get()}}, {gpu_, on}); }

  [[nodiscard]] Values counters() const {
    Values values{};
    check(cudaDeviceSynchronize(), "waiting");
    check(cudaMemcpy(values.data(), memory_.get(), sizeof values, cudaMemcpyDeviceToHost), "downloading");
    return values;
  }

  Owned<cudaStream_t> stream{nullptr, cudaStreamDestroy};

 private:
  Gpu gpu_{};
  Owned<void*> memory_{nullptr, cudaFree};
};

TEST_F(Graph, ServesOnlyTheFirstStream) {
  LaunchGraph graph = graph_of(2);
  EXPECT_TRUE(runs(graph, stream.get()));
  EXPECT_EQ(counters(), kZeroed);
  EXPECT_FALSE(runs(graph, new_stream().get()));
  EXPECT_FALSE(runs(graph, nullptr));
  EXPECT_TRUE(runs(graph, stream.get()));
}

TEST_F(Graph, LeavesASingleKernel) {
  LaunchGraph graph = graph_of(1);
  EXPECT_FALSE(runs(graph, stream.get()));
  EXPECT_EQ(counters(), kUntouched);
}

TEST_F(Graph, LeavesACapturedStreamAndRunsBesideIt) {
  LaunchGraph graph = graph_of(2);
  const Owned<cudaStream_t> captured = new_stream();
  check(cudaStreamBeginCapture(captured.get(), cudaStreamCaptureModeGlobal), "capturing");
  EXPECT_FALSE(runs(graph, captured.get()));
  EXPECT_TRUE(runs(graph, stream.get()));
  cudaGraph_t capture = nullptr;
  ASSERT_EQ(cudaStreamEndCapture(captured.get(), &capture), cudaSuccess);
  cudaGraphDestroy(capture);
  EXPECT_EQ(counters(), kZeroed);
}

TEST_F(Graph, LeavesAGreenContextsStream) {
#define CALL(name, ...) ASSERT_EQ(driver_function<decltype(name)>(#name, CUDA_VERSION)(__VA_ARGS__), CUDA_SUCCESS)
  CUdevResource all{};
  CUdevResource share{};
  CUdevResourceDesc description{};
  CUgreenCtx green{};
  CUstream green_stream{};
  unsigned shares = 1;
  CALL(cuDeviceGetDevResource, 0, &all, CU_DEV_RESOURCE_TYPE_SM);
  CALL(cuDevSmResourceSplitByCount, &share, &shares, &all, nullptr, 0, 8);
  CALL(cuDevResourceGenerateDesc, &description, &share, 1);
  CALL(cuGreenCtxCreate, &green, description, 0, CU_GREEN_CTX_DEFAULT_STREAM);
  CALL(cuGreenCtxStreamCreate, &green_stream, green, CU_STREAM_NON_BLOCKING, 0);
  LaunchGraph graph = graph_of(2);
  EXPECT_FALSE(runs(graph, green_stream));
  EXPECT_TRUE(runs(graph, stream.get()));
  cudaStreamDestroy(green_stream);
  CALL(cuGreenCtxDestroy, green);
#undef CALL
}

}  // namespace
}  // namespace anyattn::cuda
