#include "cuda/host/runtime.hpp"

#include <limits>

#include "core/error.hpp"

namespace anyattn::cuda {

void check(cudaError_t status, const char* doing) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or a recoverable error would be reported again
  throw core::Error(status == cudaErrorMemoryAllocation ? ANYATTN_OUT_OF_MEMORY : ANYATTN_DEVICE_ERROR,
                    core::text("CUDA failed while ", doing, ": ", cudaGetErrorString(status)));
}

void* find_in_driver(const char* name, int version) {
  void* found = nullptr;
  check(cudaGetDriverEntryPointByVersion(name, &found, version, cudaEnableDefault), "looking into the driver");
  if (found == nullptr) throw core::Error(ANYATTN_DEVICE_ERROR, core::text("the CUDA driver has no ", name));
  return found;
}

CurrentGpu::CurrentGpu(const Gpu& gpu) {
  check(cudaGetDevice(&previous_), "asking for the current device");
  switched_ = previous_ != gpu.ordinal;
  if (switched_) check(cudaSetDevice(gpu.ordinal), "switching devices");
}

CurrentGpu::~CurrentGpu() {
  if (switched_) cudaSetDevice(previous_);
}

void make_ready(const Instance& instance) {
  check(cudaFuncSetAttribute(instance.function, cudaFuncAttributeMaxDynamicSharedMemorySize, instance.shared_bytes),
        "loading a kernel");
}

void launch_with(const Entry& entry, Grid grid, Stream stream, void** arguments) {
  if (grid.blocks == 0) return;
  if (grid.blocks > std::numeric_limits<int32_t>::max()) {
    throw core::Error(ANYATTN_UNSUPPORTED,
                      core::text("the problem needs ", grid.blocks, " thread blocks, but CUDA's limit is 2^31 - 1"));
  }
  cudaLaunchAttribute early{};
  early.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  early.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{.gridDim = dim3(grid.blocks, grid.slices),
                                  .blockDim = dim3(entry.threads),
                                  .dynamicSmemBytes = static_cast<size_t>(entry.shared_bytes),
                                  .stream = stream.handle,
                                  .attrs = &early,
                                  .numAttrs = entry.starts_early && stream.overlaps_launches ? 1U : 0U};
  if (stream.taker != nullptr) {
    (*stream.taker)({.func = const_cast<void*>(entry.function),
                     .gridDim = config.gridDim,
                     .blockDim = config.blockDim,
                     .sharedMemBytes = static_cast<unsigned>(entry.shared_bytes),
                     .kernelParams = arguments,
                     .extra = nullptr},
                    config.numAttrs > 0);
    return;
  }
  check(cudaLaunchKernelExC(&config, entry.function, arguments), "launching a kernel");
}

}  // namespace anyattn::cuda
