#include <algorithm>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "core/error.hpp"
#include "cuda/backend.hpp"
#include "cuda/host/binding.hpp"
#include "cuda/host/compatibility.hpp"
#include "cuda/host/family.hpp"
#include "cuda/host/runtime.hpp"
#include "cuda/passes/passes.hpp"

namespace anyattn::cuda {
namespace {

template <class Handle, class Create>
Owned<Handle> owned(cudaError_t (*destroy)(Handle), const Create& create) {
  Handle handle = nullptr;
  check(create(&handle), "preparing to time a kernel");
  return {handle, destroy};
}

Owned<cudaGraph_t> captured(cudaStream_t stream, const std::function<void(void*)>& work) {
  const auto end = [&](cudaGraph_t* graph) { return cudaStreamEndCapture(stream, graph); };
  check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal), "capturing a graph");
  try {
    work(stream);
  } catch (...) {
    owned(cudaGraphDestroy, end);
    throw;
  }
  return owned(cudaGraphDestroy, end);
}

Strided bound(const core::BoundTensor& tensor) { return strided(tensor.buffer.pointer(), tensor.layout); }

// A launch takes only so many parts; `running` carries the earlier ones' result into the next.
void merge_in_rounds(const core::Merge& merge, const MergePart& running, Stream stream) {
  const core::Axes& extent = merge.whole.out.layout.extent;
  MergeParts parts{};
  for (const core::MergePart& part : merge.parts) {
    if (parts.count == MergeParts::kMost) {
      merge_parts(parts, running, extent, stream);
      parts = {{running}, 1};
    }
    parts.at[parts.count++] = {bound(part.out), bound(part.lse)};
  }
  merge_parts(parts, {bound(merge.whole.out), bound(merge.whole.lse)}, extent, stream);
}

class Device final : public core::Device {
 public:
  Device(const Gpu& gpu, const cudaDeviceProp& properties) : gpu_(gpu) {
    name = fmt::format("cuda:{}", gpu.ordinal);
    int driver = 0;
    check(cudaDriverGetVersion(&driver), "reading the driver's version");
    description = fmt::format("{}, compute capability {}.{}, {} SMs, {} MiB, driver for CUDA {}.{}", properties.name,
                              properties.major, properties.minor, gpu.multiprocessors, properties.totalGlobalMem >> 20U,
                              driver / 1000, driver % 1000 / 10);
    kernels = make_kernels(gpu);
    takes_every_dtype = gpu.architecture != kTuring;
  }

  void* allocate(uint64_t bytes) override {
    const CurrentGpu current(gpu_);
    void* data = nullptr;
    check(cudaMalloc(&data, bytes), fmt::format("allocating {} bytes", bytes).c_str());
    return data;
  }

  void free(void* handle) noexcept override {
    const CurrentGpu current(gpu_, std::nothrow);
    cudaFree(handle);
  }

  void upload(core::Buffer to, const void* host, uint64_t bytes) override {
    const CurrentGpu current(gpu_);
    check(cudaMemcpy(to.pointer(), host, bytes, cudaMemcpyHostToDevice), "copying to the device");
    synchronize(nullptr);  // A copy from pageable memory may still be in flight.
  }

  void download(core::Buffer from, void* host, uint64_t bytes) override {
    const CurrentGpu current(gpu_);
    check(cudaMemcpy(host, from.pointer(), bytes, cudaMemcpyDeviceToHost), "copying from the device");
  }

  void synchronize(void* stream) override {
    const CurrentGpu current(gpu_);
    check(cudaStreamSynchronize(static_cast<cudaStream_t>(stream)), "waiting for a stream");
  }

  void with_scratch(uint64_t bytes, void* stream, const std::function<void(core::Buffer)>& work) override {
    lend_scratch(gpu_, bytes, static_cast<cudaStream_t>(stream), work);
  }

  // The work is replayed from a graph, so that the host's launch rate does not count.
  double time(void* stream, const std::function<void(void*)>& work) override {
    const CurrentGpu current(gpu_);
    synchronize(stream);
    const auto own =
        owned(cudaStreamDestroy, [](auto* made) { return cudaStreamCreateWithFlags(made, cudaStreamNonBlocking); });
    const auto start = owned(cudaEventDestroy, [](auto* made) { return cudaEventCreate(made); });
    const auto stop = owned(cudaEventDestroy, [](auto* made) { return cudaEventCreate(made); });
    const auto graph = captured(own.get(), [&](void* capturing) {
      check(cudaEventRecordWithFlags(start.get(), own.get(), cudaEventRecordExternal), "starting a timer");
      work(capturing);
      check(cudaEventRecordWithFlags(stop.get(), own.get(), cudaEventRecordExternal), "stopping a timer");
    });
    const auto replay =
        owned(cudaGraphExecDestroy, [&](auto* made) { return cudaGraphInstantiateWithFlags(made, graph.get(), 0); });
    // A graph's first launch costs some microseconds more for each kernel.
    for (int launch = 0; launch < 2; ++launch) check(cudaGraphLaunch(replay.get(), own.get()), "replaying a graph");
    synchronize(own.get());
    float milliseconds = 0;
    check(cudaEventElapsedTime(&milliseconds, start.get(), stop.get()), "reading a timer");
    return milliseconds * 1e-3;
  }

  void merge(const core::Merge& merge, void* stream) override {
    const CurrentGpu current(gpu_);
    for (const core::MergePart& part : merge.parts) require_reachable({{"outs", part.out}, {"lses", part.lse}}, stream);
    require_reachable({{"out", merge.whole.out}, {"lse", merge.whole.lse}}, stream);
    if (merge.parts.size() <= MergeParts::kMost) {
      merge_in_rounds(merge, {}, {gpu_, stream});
      return;
    }
    const core::Axes& extent = merge.whole.out.layout.extent;
    const core::TensorLayout out = core::dense_layout(core::DType::f32, extent);
    const core::TensorLayout lse = core::dense_layout(core::DType::f32, {extent.batch, extent.head, extent.row, 1});
    with_scratch((out.element_count() + lse.element_count()) * sizeof(float), stream, [&](core::Buffer scratch) {
      auto* const values = scratch.pointer<float>();
      merge_in_rounds(merge, {strided(values, out), strided(values + out.element_count(), lse)}, {gpu_, stream});
    });
  }

  void append(const core::Append& append, void* stream) override {
    const CurrentGpu current(gpu_);
    const core::AppendPart& keys = append.parts.front();
    const core::AppendPart& values = append.parts.back();
    require_reachable({{"k_cache", keys.cache},
                       {"v_cache", values.cache},
                       {"k", keys.fresh},
                       {"v", values.fresh},
                       {"slots", append.slots},
                       {"k_scales", keys.scales},
                       {"v_scales", values.scales}},
                      stream);
    for (const core::AppendPart& part : append.parts) {
      append_rows(bound(part.fresh), part.fresh.layout.extent,
                  {bound(append.slots), append.slot_count, append.page_size},
                  {bound(part.cache), part.format, bound(part.scales), part.scale}, {gpu_, stream});
    }
  }

 private:
  void require_reachable(std::initializer_list<std::pair<const char*, const core::BoundTensor&>> tensors,
                         void* stream) const {
    for (const auto& [role, tensor] : tensors) {
      if (tensor.layout && tensor.layout.element_count() > 0)
        cuda::require_reachable(gpu_, role, tensor.buffer.pointer(), {gpu_, stream});
    }
  }

  Gpu gpu_;
};

}  // namespace

core::Devices devices() {
  int driver = 0;
  if (cudaDriverGetVersion(&driver) != cudaSuccess || driver == 0)
    throw core::Error(ANYATTN_DEVICE_UNAVAILABLE, "no NVIDIA driver is installed");
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status == cudaErrorInsufficientDriver)
    throw core::Error(ANYATTN_DEVICE_UNAVAILABLE, old_driver_text(driver, CUDART_VERSION));
  check(status, "looking for devices");

  const Build build{{ANYATTN_BINARIES}, {ANYATTN_PTX}, CUDART_VERSION};
  core::Devices found;
  std::vector<std::string> objections;
  for (int ordinal = 0; ordinal < count; ++ordinal) {
    cudaDeviceProp properties{};
    check(cudaGetDeviceProperties(&properties, ordinal), "describing a device");
    const int capability = (10 * properties.major) + properties.minor;
    const Code code = code_for(capability, build);
    // Code for one architecture lacks the kernels that need more shared memory than that has.
    const Gpu gpu{.ordinal = ordinal,
                  .architecture = code.architecture,
                  .has_wgmma = code.architecture == kHopper && !code.is_ptx,
                  .multiprocessors = properties.multiProcessorCount,
                  .shared_bytes = std::min(static_cast<int>(properties.sharedMemPerBlockOptin),
                                           limits_of(code.architecture).shared_bytes),
                  .has_memory_pools = properties.memoryPoolsSupported != 0,
                  .reads_any_host_memory = properties.pageableMemoryAccess != 0};
    const std::string objection = objection_to_gpu(capability, driver, build);
    if (objection.empty()) {
      found.push_back(std::make_shared<Device>(gpu, properties));
    } else {
      objections.push_back(fmt::format("{}: {}", properties.name, objection));
    }
  }
  if (found.empty()) throw core::Error(ANYATTN_DEVICE_UNAVAILABLE, core::listed(objections, "; "));
  return found;
}

}  // namespace anyattn::cuda
