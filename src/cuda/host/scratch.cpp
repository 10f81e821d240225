#include "cuda/host/scratch.hpp"

#include <memory>

namespace anyattn::cuda {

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

}  // namespace anyattn::cuda
