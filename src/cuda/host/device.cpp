#include <functional>
#include <memory>

#include "core/error.hpp"
#include "cuda/backend.hpp"
#include "cuda/decode/family.hpp"
#include "cuda/host/binding.hpp"
#include "cuda/host/merge.hpp"
#include "cuda/host/runtime.hpp"
#include "cuda/passes/passes.hpp"
#include "cuda/sm80/family.hpp"
#include "cuda/sm90/family.hpp"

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

class Device final : public core::Device {
 public:
  Device(const Gpu& gpu, const cudaDeviceProp& properties) : gpu_(gpu) {
    name = core::text("cuda:", gpu.ordinal);
    description = core::text(properties.name, ", compute capability ", properties.major, ".", properties.minor, ", ",
                             gpu.multiprocessors, " SMs, ", properties.totalGlobalMem >> 20U, " MiB");
    kernels.push_back(decode::make_family(gpu));
    if (gpu.compute_capability == 90) kernels.push_back(sm90::make_family(gpu));
    kernels.push_back(sm80::make_family(gpu));
  }

  void* allocate(uint64_t bytes) override {
    const CurrentGpu current(gpu_);
    void* data = nullptr;
    check(cudaMalloc(&data, bytes), core::text("allocating ", bytes, " bytes").c_str());
    return data;
  }

  void free(void* handle) noexcept override { cudaFree(handle); }

  void upload(core::Buffer to, const void* host, uint64_t bytes) override {
    const CurrentGpu current(gpu_);
    check(cudaMemcpy(to.pointer(), host, bytes, cudaMemcpyHostToDevice), "copying to the device");
    synchronize(nullptr);  // from pageable memory the copy may still be in flight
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
    const CurrentGpu current(gpu_);
    auto* const queue = static_cast<cudaStream_t>(stream);
    void* data = nullptr;
    check(cudaMallocAsync(&data, bytes, queue), "allocating scratch memory");
    const auto release = [queue](void* scratch) { cudaFreeAsync(scratch, queue); };
    const std::unique_ptr<void, decltype(release)> scratch(data, release);
    work({scratch.get(), 0});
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
    run_merge(*this, merge, {gpu_, stream});
  }

  void append(const core::Append& append, void* stream) override {
    const CurrentGpu current(gpu_);
    const auto bound = [](const core::BoundTensor& tensor) { return strided(tensor.buffer.pointer(), tensor.layout); };
    for (const core::AppendPart& part : append.parts) {
      append_rows(bound(part.fresh), part.fresh.layout.extent,
                  {bound(append.slots), append.slot_count, append.page_size}, bound(part.cache), {gpu_, stream});
    }
  }

 private:
  Gpu gpu_;
};

int visible_gpus() {
  int driver = 0;
  if (cudaDriverGetVersion(&driver) != cudaSuccess || driver == 0) {
    throw core::Error(ANYATTN_DEVICE_UNAVAILABLE, "no NVIDIA driver is installed");
  }
  int count = 0;
  check(cudaGetDeviceCount(&count), "looking for devices");
  return count;
}

}  // namespace

core::Devices devices() {
  core::Devices found;
  const int count = visible_gpus();
  for (int ordinal = 0; ordinal < count; ++ordinal) {
    cudaDeviceProp properties{};
    check(cudaGetDeviceProperties(&properties, ordinal), "describing a device");
    const Gpu gpu{ordinal, (10 * properties.major) + properties.minor, properties.multiProcessorCount,
                  static_cast<int>(properties.sharedMemPerBlockOptin)};
    if (gpu.compute_capability >= 80) found.push_back(std::make_shared<Device>(gpu, properties));
  }
  if (found.empty()) throw core::Error(ANYATTN_DEVICE_UNAVAILABLE, "no GPU has compute capability 8.0 or later");
  return found;
}

}  // namespace anyattn::cuda
