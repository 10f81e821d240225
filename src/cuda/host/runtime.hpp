// These wrappers of the CUDA runtime throw exceptions when it fails.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <array>
#include <cstdint>
#include <functional>
#include <memory>
#include <new>
#include <type_traits>

#include "core/operand.hpp"
#include "cuda/architecture.hpp"
#include "cuda/instance.hpp"

namespace anyattn::cuda {

// `doing` completes "CUDA failed while ...".
void check(cudaError_t status, const char* doing);

// The driver's functions are found at run time, so that the library loads where there is no driver.
void* find_in_driver(const char* name, int version);

template <class Function>
Function* driver_function(const char* name, int version = 12000) {
  return reinterpret_cast<Function*>(find_in_driver(name, version));
}

template <class Handle>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, cudaError_t (*)(Handle)>;

struct Gpu {
  int ordinal;
  int architecture;  // It runs the code that was compiled for this one, which may be older than its own.
  bool has_wgmma;    // Only Hopper's own machine code has these instructions.
  int multiprocessors;
  int shared_bytes;  // One block can have at most this many.
  bool has_memory_pools;
  bool reads_any_host_memory;

  [[nodiscard]] bool can_run(const EntryPoint& kernel) const {
    return kernel.shared_bytes <= shared_bytes && (!kernel.only_for_turing || architecture == kTuring);
  }
};

// Gives the calling thread's context, which is null until something makes one current.
CUcontext current_context();

// Makes one of the GPU's contexts current, and puts back what the caller had, which may be none. It never touches
// another GPU, where a context would take half a gigabyte.
class CurrentGpu {
 public:
  explicit CurrentGpu(const Gpu& gpu);
  // This form is for releasing things, which is tried even if the driver has failed or has shut down.
  CurrentGpu(const Gpu& gpu, std::nothrow_t /*tag*/) noexcept;
  CurrentGpu(const CurrentGpu&) = delete;
  CurrentGpu& operator=(const CurrentGpu&) = delete;
  ~CurrentGpu();

 private:
  void enter(const Gpu& gpu);

  CUcontext previous_ = nullptr;
  decltype(&cuCtxSetCurrent) restore_ = nullptr;  // It is null if the caller's context served.
};

struct Stream {
  using Taker = std::function<void(const cudaKernelNodeParams& kernel, bool dependent_launch)>;

  // With a taker, kernels that are launched on the stream go to that, and are not queued.
  Stream(const Gpu& gpu, void* callers, const Taker* kernel_taker = nullptr)
      : handle(static_cast<cudaStream_t>(callers)),
        has_dependent_launch(gpu.architecture >= kHopper),
        taker(kernel_taker) {}

  cudaStream_t handle;
  bool has_dependent_launch;
  const Taker* taker;
  int most_early_blocks = 0;  // In a captured stream, a grid of up to this many begins beside the kernel before it.
};

// Refuses memory that the current GPU cannot reach, since a kernel that touched it would end the whole context.
void require_reachable(const Gpu& gpu, std::string_view name, const void* address, Stream stream);

// Lends `work` memory for what it queues on `stream`. A GPU without memory pools, such as a fractional vGPU, makes the
// call wait for that work.
void lend_scratch(const Gpu& gpu, uint64_t bytes, cudaStream_t stream, const std::function<void(core::Buffer)>& work);

struct Grid {
  int64_t blocks;
  int slices = 1;  // This is gridDim.y.
};

// Loads the kernel onto the current GPU and lets it have its shared memory.
void make_ready(const Instance& instance);

// An empty grid launches nothing.
void launch_with(const EntryPoint& kernel, Grid grid, Stream stream, void** arguments);

template <class... Arguments>
void launch(const EntryPoint& kernel, Grid grid, Stream stream, const Arguments&... arguments) {
  std::array<void*, sizeof...(Arguments)> pointers{const_cast<Arguments*>(&arguments)...};
  launch_with(kernel, grid, stream, pointers.data());
}

}  // namespace anyattn::cuda
