// Calls must run on the caller's stream without waiting for it, and survive capture in a graph.
#include <cuda_runtime_api.h>
#include <gtest/gtest.h>

#include <chrono>
#include <future>
#include <memory>
#include <stdexcept>

#include "testkit/random.hpp"
#include "tests/api/growing_cache.hpp"
#include "tests/api/support.hpp"

namespace anyattn::tests {
namespace {

void cuda_check(cudaError_t error) {
  if (error != cudaSuccess) throw std::runtime_error(cudaGetErrorString(error));
}

template <class Handle>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, cudaError_t (*)(Handle)>;

// Holds a stream back until it is opened, or gives up after a while so that a failure does not hang.
class Gate {
 public:
  explicit Gate(cudaStream_t stream) : stream_(stream) { cuda_check(cudaLaunchHostFunc(stream, wait, this)); }
  Gate(const Gate&) = delete;
  Gate& operator=(const Gate&) = delete;
  ~Gate() { cudaStreamSynchronize(stream_); }

  // Returns whether the stream was still held.
  bool open() {
    opening_.set_value();
    cuda_check(cudaStreamSynchronize(stream_));
    return held_;
  }

 private:
  static void wait(void* pointer) {
    Gate& gate = *static_cast<Gate*>(pointer);
    gate.held_ = gate.opened_.wait_for(std::chrono::seconds(3)) == std::future_status::ready;
  }

  cudaStream_t stream_;
  std::promise<void> opening_;
  std::future<void> opened_ = opening_.get_future();
  bool held_ = false;
};

class Streams : public testing::Test {
 protected:
  void SetUp() override {
    const std::string reason = refusal([] { Device::open("cuda"); }, ANYATTN_DEVICE_UNAVAILABLE);
    if (reason.starts_with("device ")) GTEST_SKIP() << reason;
    cudaStream_t created = nullptr;
    cuda_check(cudaStreamCreateWithFlags(&created, cudaStreamNonBlocking));
    stream.reset(created);
  }

  static Problem problem_with(const Options& options, DType dtype = DType::bf16) {
    return {Device::open("cuda"), {.name = "", .sizes = {2, 4, 200, 300, 64, 2}, .dtype = dtype, .options = options}};
  }

  // Queues both passes, which take their scratch memory from the device.
  void enqueue(const Problem& problem) const {
    const Attention attention(problem.device, problem.inputs.options);
    attention.run(Pass::forward, problem.operands, {.stream = stream.get()});
    attention.run(Pass::backward, problem.operands, {.stream = stream.get()});
  }

  Owned<cudaGraphExec_t> captured(const std::function<void()>& work) const {
    cudaGraph_t graph = nullptr;
    cudaGraphExec_t executable = nullptr;
    cuda_check(cudaStreamBeginCapture(stream.get(), cudaStreamCaptureModeGlobal));
    EXPECT_NO_THROW(work());
    cuda_check(cudaStreamEndCapture(stream.get(), &graph));
    const Owned<cudaGraph_t> owned(graph, cudaGraphDestroy);
    cuda_check(cudaGraphInstantiateWithFlags(&executable, graph, 0));
    return {executable, cudaGraphExecDestroy};
  }

  void expect_right_replay(const Owned<cudaGraphExec_t>& graph, const Problem& problem) const {
    problem.clear(Pass::forward);
    problem.clear(Pass::backward);
    cuda_check(cudaGraphLaunch(graph.get(), stream.get()));
    problem.device.synchronize(stream.get());
    EXPECT_EQ(problem.faults(Pass::forward) + problem.faults(Pass::backward), "");
  }

  // Gives the problem a new q on the host, and returns a copy on the device.
  static Tensor redraw_q(Problem& problem, uint64_t seed) {
    problem.inputs.q = testkit::normal_array(problem.inputs.q.extents(), problem.inputs.dtype, seed);
    return problem.tensor(problem.inputs.q);
  }

  void enqueue_copy(const Tensor& to, const Tensor& from) const {
    cuda_check(cudaMemcpyAsync(to.data(), from.data(), to.buffer().size(), cudaMemcpyDeviceToDevice, stream.get()));
  }

  Owned<cudaStream_t> stream{nullptr, cudaStreamDestroy};
};

TEST_F(Streams, ACallQueuesBehindEarlierWorkAndDoesNotWait) {
  for (const DType dtype : {DType::bf16, DType::f32}) {
    Problem problem = problem_with({.causal = true}, dtype);
    enqueue(problem);  // Loading a kernel for the first time may wait.
    problem.device.synchronize(stream.get());
    const Tensor new_q = redraw_q(problem, 1);
    Gate gate(stream.get());
    enqueue_copy(problem.q, new_q);
    enqueue(problem);
    cuda_check(cudaStreamSynchronize(nullptr));  // Whatever strayed to the default stream has now used the old q.
    EXPECT_TRUE(gate.open()) << "the call waited for the stream";
    EXPECT_EQ(problem.faults(Pass::forward) + problem.faults(Pass::backward), "");
  }
}

TEST_F(Streams, ReplayedPlansReadTheNewQ) {
  Problem problem = problem_with({.causal = true});
  const Plan forward = problem.plan(Pass::forward);
  const Plan backward = problem.plan(Pass::backward);
  const Workspace forward_workspace(problem.device, forward);
  const Workspace backward_workspace(problem.device, backward);
  const auto graph = captured([&] {
    forward.run(problem.operands, forward_workspace.launch(stream.get()));
    backward.run(problem.operands, backward_workspace.launch(stream.get()));
  });
  for (const uint64_t seed : {1, 2}) {
    const Tensor new_q = redraw_q(problem, seed);
    enqueue_copy(problem.q, new_q);
    expect_right_replay(graph, problem);
  }
}

TEST_F(Streams, ASmallCapturedCallBeginsBesideTheKernelBeforeIt) {
  cudaDeviceProp properties{};
  cuda_check(cudaGetDeviceProperties(&properties, 0));
  if (properties.major != 9) GTEST_SKIP() << "this needs Hopper";
  const Problem problem{Device::open("cuda"), {.name = "", .sizes = {1, 2, 40, 40, 64}, .dtype = DType::bf16}};
  const Plan plan = problem.plan(Pass::forward);
  const Workspace workspace(problem.device, plan);
  cudaGraph_t graph = nullptr;
  cuda_check(cudaStreamBeginCapture(stream.get(), cudaStreamCaptureModeGlobal));
  plan.run(problem.operands, workspace.launch(stream.get()));
  plan.run(problem.operands, workspace.launch(stream.get()));
  cuda_check(cudaStreamEndCapture(stream.get(), &graph));
  const Owned<cudaGraph_t> owned(graph, cudaGraphDestroy);
  cudaGraphNode_t from = nullptr;
  cudaGraphNode_t to = nullptr;
  cudaGraphEdgeData edge{};
  size_t count = 1;
#if CUDART_VERSION >= 13000
  cuda_check(cudaGraphGetEdges(graph, &from, &to, &edge, &count));
#else
  cuda_check(cudaGraphGetEdges_v2(graph, &from, &to, &edge, &count));
#endif
  EXPECT_EQ(edge.type, cudaGraphDependencyTypeProgrammatic);
  EXPECT_EQ(edge.from_port, cudaGraphKernelNodePortLaunchCompletion);
}

TEST_F(Streams, QueuedRunsOfOnePlanKeepTheirOwnAddresses) {
  std::array problems{problem_with({.causal = true}), problem_with({.causal = true}), problem_with({.causal = true})};
  const std::array plans{problems[0].plan(Pass::forward), problems[0].plan(Pass::backward)};
  const std::array workspaces{Workspace(problems[0].device, plans[0]), Workspace(problems[0].device, plans[1])};
  std::vector<Tensor> new_qs;
  new_qs.reserve(problems.size());
  for (Problem& problem : problems) {
    problem.operands.q = new_qs.emplace_back(redraw_q(problem, 1 + new_qs.size()));
  }
  Gate gate(stream.get());
  for (const Problem& problem : problems) {
    for (const size_t pass : {0, 0, 1, 1}) plans[pass].run(problem.operands, workspaces[pass].launch(stream.get()));
  }
  EXPECT_TRUE(gate.open()) << "a run waited for the stream";
  for (const Problem& problem : problems) EXPECT_EQ(problem.faults(Pass::forward) + problem.faults(Pass::backward), "");
}

TEST_F(Streams, APlanDoesNotTieItsStreamsTogether) {
  const Problem held = problem_with({});
  const Problem unheld = problem_with({});
  for (const Problem* problem : {&held, &unheld}) problem->run(Pass::forward);
  held.device.synchronize();
  const Plan plan = held.plan(Pass::backward);  // It has several kernels, and so a graph.
  const std::array workspaces{Workspace(held.device, plan), Workspace(held.device, plan)};
  Gate gate(stream.get());
  plan.run(held.operands, workspaces[0].launch(stream.get()));
  plan.run(unheld.operands, workspaces[1].launch(nullptr));
  cuda_check(cudaStreamSynchronize(nullptr));
  EXPECT_TRUE(gate.open()) << "one stream waited for the other";
  EXPECT_EQ(held.faults(Pass::backward) + unheld.faults(Pass::backward), "");
}

TEST_F(Streams, APlanMayComeAndGoDuringACapture) {
  const Problem problem = problem_with({.causal = true});
  std::vector<Plan> earlier{problem.plan(Pass::forward), problem.plan(Pass::backward)};
  const std::array workspaces{Workspace(problem.device, earlier[0]), Workspace(problem.device, earlier[1])};
  earlier[0].run(problem.operands, workspaces[0].launch(stream.get()));
  const auto graph = captured([&] {
    earlier[0].run(problem.operands, workspaces[0].launch(stream.get()));
    earlier.clear();
    problem.plan(Pass::backward).run(problem.operands, workspaces[1].launch(stream.get()));
  });
  problem.device.synchronize(stream.get());
  expect_right_replay(graph, problem);
}

TEST_F(Streams, APlanMayGoBeforeItsRunBegins) {
  const Problem problem = problem_with({});
  problem.run(Pass::forward);
  problem.device.synchronize();
  const Workspace workspace(problem.device, problem.plan(Pass::backward));
  Gate gate(stream.get());
  problem.plan(Pass::backward).run(problem.operands, workspace.launch(stream.get()));
  EXPECT_TRUE(gate.open()) << "making or destroying the plan waited for the stream";
  EXPECT_EQ(problem.faults(Pass::backward), "");
}

TEST_F(Streams, AReplayDrawsFromTheSeedOnTheDevice) {
  Problem problem = problem_with({.dropout = 0.3});
  const Tensor seed(problem.device, {}, DType::i64);
  problem.operands.seed = seed;
  const auto graph = captured([&] { enqueue(problem); });
  for (const uint64_t value : {uint64_t{5}, uint64_t{5} << 40U}) {
    problem.inputs.options.seed = value;
    seed.buffer().upload(&value, sizeof value);
    expect_right_replay(graph, problem);
  }
}

TEST_F(Streams, AReplayFollowsTheLengthsOnTheDevice) {
  Problem problem = problem_with({.causal = true});
  const Tensor q_lengths = Tensor::from_host(problem.device, std::vector{1, 1}, {2});
  const Tensor kv_lengths = Tensor::from_host(problem.device, std::vector{1, 1}, {2});
  problem.operands.q_lengths = q_lengths;
  problem.operands.kv_lengths = kv_lengths;
  const auto graph = captured([&] { enqueue(problem); });
  for (const testkit::Lengths& lengths : {testkit::Lengths{{200, 7}, {300, 129}}, {{0, 130}, {5, 257}}}) {
    problem.inputs.lengths = lengths;
    q_lengths.buffer().upload(lengths.q_lengths.data(), q_lengths.buffer().size());
    kv_lengths.buffer().upload(lengths.kv_lengths.data(), kv_lengths.buffer().size());
    expect_right_replay(graph, problem);
  }
}

TEST_F(Streams, OneGraphServesACacheAsItGrows) {
  const Device device = Device::open("cuda");
  for (const int page_size : {0, 16}) {
    GrowingCache cache(device, page_size);
    const auto graph = captured([&] { cache.step(stream.get()); });
    for (const std::vector<int32_t>& lengths : GrowingCache::stages()) {
      cache.grow_to(lengths);
      cuda_check(cudaGraphLaunch(graph.get(), stream.get()));
      device.synchronize(stream.get());
      EXPECT_EQ(cache.faults(), "") << "pages of " << page_size << ", lengths " << testing::PrintToString(lengths);
    }
  }
}

TEST_F(Streams, MergeCanBeCaptured) {
  const Problem part = problem_with({});
  const Problem whole = problem_with({});
  const std::array parts = {Part{part.results.out, part.results.lse}};
  const auto graph = captured([&] {
    enqueue(part);
    merge(whole.device, parts, {whole.results.out, whole.results.lse}, Layout::bhsd, stream.get());
  });
  expect_right_replay(graph, part);
  EXPECT_EQ(whole.faults(Pass::forward), "");
}

}  // namespace
}  // namespace anyattn::tests
