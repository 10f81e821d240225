#include "cuda/host/capture.hpp"

#include <cuda.h>

#include "core/error.hpp"
#include "cuda/host/runtime.hpp"

namespace anyattn::cuda {
namespace {

constexpr int kFirstWithTypedEdges = 12030;

template <class Function>
Function* graph_function(const char* name) {
  return driver_function<Function>(name, kFirstWithTypedEdges);
}

void check_editing(CUresult status) {
  if (status != CUDA_SUCCESS) {
    throw core::Error(ANYATTN_DEVICE_ERROR,
                      fmt::format("CUDA failed with error {} while adding to a graph", static_cast<int>(status)));
  }
}

bool is_kernel(CUgraphNode node) {
  cudaGraphNodeType type{};
  check(cudaGraphNodeGetType(node, &type), "asking for the type of a graph's node");
  return type == cudaGraphNodeTypeKernel;
}

int priority_of(CUgraphNode kernel) {
  cudaKernelNodeAttrValue value{};
  check(cudaGraphKernelNodeGetAttribute(kernel, cudaLaunchAttributePriority, &value), "asking for a kernel's priority");
  return value.priority;
}

}  // namespace

bool is_captured(cudaStream_t stream) {
  cudaStreamCaptureStatus capture{};
  check(cudaStreamIsCapturing(stream, &capture), "asking whether a stream is captured");
  return capture != cudaStreamCaptureStatusNone;
}

bool driver_has_typed_edges() {
  int version = 0;
  return cudaDriverGetVersion(&version) == cudaSuccess && version >= kFirstWithTypedEdges;
}

// Only an edge that the driver has itself found fit for dependent launch is changed.
void begin_beside_earlier_kernel(cudaStream_t stream) {
  if (!driver_has_typed_edges()) return;
  static const auto get_capture = graph_function<decltype(cuStreamGetCaptureInfo_v3)>("cuStreamGetCaptureInfo");
  static const auto get_edges = graph_function<decltype(cuGraphNodeGetDependencies_v2)>("cuGraphNodeGetDependencies");
  static const auto remove_edges = graph_function<decltype(cuGraphRemoveDependencies_v2)>("cuGraphRemoveDependencies");
  static const auto add_edges = graph_function<decltype(cuGraphAddDependencies_v2)>("cuGraphAddDependencies");

  CUstreamCaptureStatus status{};
  CUgraph graph = nullptr;
  const CUgraphNode* last = nullptr;
  const CUgraphEdgeData* onward = nullptr;
  size_t count = 0;
  check_editing(get_capture(stream, &status, nullptr, &graph, &last, &onward, &count));
  if (status != CU_STREAM_CAPTURE_STATUS_ACTIVE || count != 1) return;
  CUgraphNode own = *last;
  check_editing(get_edges(own, nullptr, nullptr, &count));
  if (count != 1) return;
  CUgraphNode earlier = nullptr;
  CUgraphEdgeData edge{};
  check_editing(get_edges(own, &earlier, &edge, &count));
  if (edge.from_port != CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC || !is_kernel(earlier)) return;
  // A kernel of a higher priority could overtake the earlier one's blocks, and then wait for them in their place.
  if (priority_of(own) != priority_of(earlier)) return;
  const CUresult removal = remove_edges(graph, &earlier, &own, &edge, 1);
  if (removal == CUDA_ERROR_NOT_SUPPORTED) return;  // A graph that allocates memory keeps its edges.
  check_editing(removal);
  edge.from_port = CU_GRAPH_KERNEL_NODE_PORT_LAUNCH_ORDER;
  check_editing(add_edges(graph, &earlier, &own, &edge, 1));
}

}  // namespace anyattn::cuda
