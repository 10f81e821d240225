#include "cuda/host/launch_graph.hpp"

#include <algorithm>
#include <utility>

#include "cuda/host/capture.hpp"

namespace anyattn::cuda {
namespace {

constexpr const char* kPreparing = "preparing a plan's graph";

// A plan may be made or destroyed while the caller captures a graph of their own, which that would otherwise spoil.
class BesideCapture {
 public:
  BesideCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  BesideCapture(const BesideCapture&) = delete;
  BesideCapture& operator=(const BesideCapture&) = delete;
  ~BesideCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

void add_edge(cudaGraph_t graph, cudaGraphNode_t from, cudaGraphNode_t to, bool dependent_launch) {
  cudaGraphEdgeData edge{};
  if (dependent_launch) {
    edge.from_port = cudaGraphKernelNodePortProgrammatic;
    edge.type = cudaGraphDependencyTypeProgrammatic;
  }
#if CUDART_VERSION >= 13000
  check(cudaGraphAddDependencies(graph, &from, &to, &edge, 1), kPreparing);
#else
  check(cudaGraphAddDependencies_v2(graph, &from, &to, &edge, 1), kPreparing);
#endif
}

bool belongs_to(cudaStream_t stream, CUcontext context) {
  static const auto get = driver_function<decltype(cuStreamGetCtx)>("cuStreamGetCtx");
  CUcontext own = nullptr;
  return get(stream, &own) == CUDA_SUCCESS && own == context;
}

bool are_same(const LaunchGraph::Addresses& one, const LaunchGraph::Addresses& other) {
  const auto address = [](const core::Buffer& buffer) { return buffer.pointer(); };
  return address(one.workspace) == address(other.workspace) &&
         std::ranges::equal(one.buffers.values, other.buffers.values, {}, address, address);
}

}  // namespace

LaunchGraph::LaunchGraph(const Gpu& gpu, Launches launches) : gpu_(gpu), launches_(std::move(launches)) {
  if (!driver_has_typed_edges()) return;
  const BesideCapture beside;
  cudaGraph_t graph = nullptr;
  check(cudaGraphCreate(&graph, 0), kPreparing);
  graph_.reset(graph);
  const Stream::Taker add_node = [&](const cudaKernelNodeParams& kernel, bool dependent_launch) {
    cudaGraphNode_t node = nullptr;
    check(cudaGraphAddKernelNode(&node, graph, nullptr, 0, &kernel), kPreparing);
    if (!nodes_.empty()) add_edge(graph, nodes_.back(), node, dependent_launch);
    nodes_.push_back(node);
  };
  launches_({}, Stream(gpu, nullptr, &add_node));
  if (nodes_.size() < 2) return;  // A graph begins a microsecond later on the GPU, which one launch does not repay.
  cudaGraphExec_t executable = nullptr;
  check(cudaGraphInstantiateWithFlags(&executable, graph, 0), kPreparing);
  executable_.reset(executable);
  context_ = current_context();
}

LaunchGraph::~LaunchGraph() {
  const CurrentGpu current(gpu_, std::nothrow);
  const BesideCapture beside;
  executable_.reset();  // The driver keeps it until its runs have ended.
  graph_.reset();
}

bool LaunchGraph::run(const Addresses& addresses, Stream stream) {
  const std::unique_lock lock(mutex_, std::try_to_lock);
  if (!lock || !executable_ || !serves(stream.handle)) return false;
  if (!addresses_ || !are_same(*addresses_, addresses)) point_at(addresses, stream);
  check(cudaGraphLaunch(executable_.get(), stream.handle), "launching a plan's graph");
  return true;
}

// Each run of a graph waits for the one before, which would tie streams together. So it serves only the first to ask.
bool LaunchGraph::serves(cudaStream_t stream) {
  if (is_captured(stream)) return false;
  unsigned long long id = 0;
  check(cudaStreamGetId(stream, &id), "identifying a stream");
  // On a green context's stream, the kernels would stray from its share of the GPU.
  if (!stream_id_ && belongs_to(stream, context_)) stream_id_ = id;
  return stream_id_ == id;
}

// Runs that are already queued keep their own arguments.
void LaunchGraph::point_at(const Addresses& addresses, Stream stream) {
  addresses_.reset();
  size_t next = 0;
  const Stream::Taker update_node = [&](const cudaKernelNodeParams& kernel, bool /*dependent_launch*/) {
    check(cudaGraphExecKernelNodeSetParams(executable_.get(), nodes_.at(next++), &kernel), "updating a plan's graph");
  };
  launches_(addresses, Stream(gpu_, stream.handle, &update_node));
  addresses_ = addresses;
}

}  // namespace anyattn::cuda
