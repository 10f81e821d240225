#include "cuda/host/runtime.hpp"

#include <limits>

#include "core/error.hpp"
#include "cuda/host/capture.hpp"

namespace anyattn::cuda {

void check(cudaError_t status, const char* doing) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Otherwise a recoverable error would be reported again.
  const char* const advice = status == cudaErrorInitializationError
                                 ? "; a forked child cannot use CUDA after its parent has, so spawn it"
                                 : "";
  throw core::Error(status == cudaErrorMemoryAllocation ? ANYATTN_OUT_OF_MEMORY : ANYATTN_DEVICE_ERROR,
                    fmt::format("CUDA failed while {}: {}{}", doing, cudaGetErrorString(status), advice));
}

void* find_in_driver(const char* name, int version) {
  void* found = nullptr;
  check(cudaGetDriverEntryPointByVersion(name, &found, version, cudaEnableDefault), "looking into the driver");
  if (found == nullptr) throw core::Error(ANYATTN_DEVICE_ERROR, fmt::format("the CUDA driver has no {}", name));
  return found;
}

CUcontext current_context() {
  static const auto get = driver_function<decltype(cuCtxGetCurrent)>("cuCtxGetCurrent");
  CUcontext context = nullptr;
  return get(&context) == CUDA_SUCCESS ? context : nullptr;
}

CurrentGpu::CurrentGpu(const Gpu& gpu) { enter(gpu); }

CurrentGpu::CurrentGpu(const Gpu& gpu, std::nothrow_t /*tag*/) noexcept {
  try {
    enter(gpu);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the release then fails too, and harmlessly
  }
}

void CurrentGpu::enter(const Gpu& gpu) {
  static const auto set = driver_function<decltype(cuCtxSetCurrent)>("cuCtxSetCurrent");
  previous_ = current_context();
  int ordinal = -1;
  if (previous_ != nullptr) check(cudaGetDevice(&ordinal), "asking for the current device");
  if (ordinal == gpu.ordinal) return;
  check(cudaSetDevice(gpu.ordinal), "switching devices");
  restore_ = set;
}

CurrentGpu::~CurrentGpu() {
  if (restore_ != nullptr) restore_(previous_);
}

void require_reachable(const Gpu& gpu, std::string_view name, const void* address, Stream stream) {
  if (address == nullptr || gpu.reads_any_host_memory) return;
  // Asking the driver about every operand would add a fifth to a call's host time, so the thread remembers some
  // regions.
  constexpr unsigned kLog2RegionBytes = 21;
  thread_local std::array<uintptr_t, 251> reachable{};
  const uintptr_t region = reinterpret_cast<uintptr_t>(address) >> kLog2RegionBytes;
  const uintptr_t key = (region << kLog2RegionBytes) + gpu.ordinal + 1;
  uintptr_t& remembered = reachable[region % reachable.size()];
  if (remembered == key) return;

  static const auto get = driver_function<decltype(cuPointerGetAttribute)>("cuPointerGetAttribute");
  CUdeviceptr mapped = 0;
  const CUresult status = get(&mapped, CU_POINTER_ATTRIBUTE_DEVICE_POINTER, reinterpret_cast<CUdeviceptr>(address));
  if (status == CUDA_SUCCESS) remembered = key;
  if (status != CUDA_ERROR_INVALID_VALUE) return;
  // Memory that a graph allocates does not exist while the graph is being captured.
  if (!is_captured(stream.handle)) core::refuse("{} is not in memory that cuda:{} can reach", name, gpu.ordinal);
}

void lend_scratch(const Gpu& gpu, uint64_t bytes, cudaStream_t stream, const std::function<void(core::Buffer)>& work) {
  const CurrentGpu current(gpu);
  void* data = nullptr;
  check(gpu.has_memory_pools ? cudaMallocAsync(&data, bytes, stream) : cudaMalloc(&data, bytes),
        "allocating scratch memory");
  const auto release = [&](void* scratch) {
    if (gpu.has_memory_pools) {
      cudaFreeAsync(scratch, stream);
    } else {
      cudaStreamSynchronize(stream);
      cudaFree(scratch);
    }
  };
  const std::unique_ptr<void, decltype(release)> scratch(data, release);
  work({scratch.get(), 0});
}

void make_ready(const Instance& instance) {
  check(cudaFuncSetAttribute(instance.function, cudaFuncAttributeMaxDynamicSharedMemorySize, instance.shared_bytes),
        "loading a kernel");
}

void launch_with(const EntryPoint& kernel, Grid grid, Stream stream, void** arguments) {
  if (grid.blocks == 0) return;
  if (grid.blocks > std::numeric_limits<int32_t>::max()) {
    throw core::Error(ANYATTN_UNSUPPORTED,
                      fmt::format("the problem needs {} thread blocks, but CUDA's limit is 2^31 - 1", grid.blocks));
  }
  cudaLaunchAttribute attribute{};
  attribute.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attribute.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{.gridDim = dim3(grid.blocks, grid.slices),
                                  .blockDim = dim3(kernel.threads),
                                  .dynamicSmemBytes = static_cast<size_t>(kernel.shared_bytes),
                                  .stream = stream.handle,
                                  .attrs = &attribute,
                                  .numAttrs = kernel.dependent_launch && stream.has_dependent_launch ? 1U : 0U};
  if (stream.taker != nullptr) {
    (*stream.taker)({.func = const_cast<void*>(kernel.function),
                     .gridDim = config.gridDim,
                     .blockDim = config.blockDim,
                     .sharedMemBytes = static_cast<unsigned>(kernel.shared_bytes),
                     .kernelParams = arguments,
                     .extra = nullptr},
                    config.numAttrs > 0);
    return;
  }
  check(cudaLaunchKernelExC(&config, kernel.function, arguments), "launching a kernel");
  if (config.numAttrs > 0 && grid.blocks * grid.slices <= stream.most_early_blocks)
    begin_beside_earlier_kernel(stream.handle);
}

}  // namespace anyattn::cuda
