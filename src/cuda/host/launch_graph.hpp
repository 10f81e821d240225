// A plan keeps its launches as a CUDA graph. The driver queues a whole graph in half the time that it takes for one
// kernel, and changes a node's arguments in about as long again.
#pragma once

#include <cuda.h>

#include <functional>
#include <mutex>
#include <optional>
#include <vector>

#include "core/operand.hpp"
#include "cuda/host/runtime.hpp"

namespace anyattn::cuda {

class LaunchGraph {
 public:
  // The kernels' arguments depend on nothing else.
  struct Addresses {
    core::Buffers buffers;
    core::Buffer workspace;
  };

  // Which kernels it launches must not depend on the addresses.
  using Launches = std::function<void(const Addresses&, Stream)>;

  // The GPU must be current, for run() too.
  LaunchGraph(const Gpu& gpu, Launches launches);
  LaunchGraph(const LaunchGraph&) = delete;
  LaunchGraph& operator=(const LaunchGraph&) = delete;
  ~LaunchGraph();

  // Returns false, with nothing queued, where the kernels must be launched one by one.
  bool run(const Addresses& addresses, Stream stream);

 private:
  bool serves(cudaStream_t stream);
  void point_at(const Addresses& addresses, Stream stream);

  Gpu gpu_;
  Launches launches_;
  Owned<cudaGraph_t> graph_{nullptr, cudaGraphDestroy};
  Owned<cudaGraphExec_t> executable_{nullptr, cudaGraphExecDestroy};
  std::vector<cudaGraphNode_t> nodes_;
  CUcontext context_ = nullptr;
  std::mutex mutex_;  // It guards running, and the members that follow.
  std::optional<unsigned long long> stream_id_;
  std::optional<Addresses> addresses_;
};

}  // namespace anyattn::cuda
