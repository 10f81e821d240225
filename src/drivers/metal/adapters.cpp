// This file lists the system's devices, and makes one of an engine's queue.
#include <utility>

#include "drivers/apple.hpp"
#include "drivers/metal/objects.hpp"

namespace anyattn::drivers {
namespace metal {
namespace {

constexpr uint32_t kAppleSimdWidth = 32;

Capabilities capabilities_of(MTL::Device* device) {
  Capabilities capabilities{.kind = device->hasUnifiedMemory() ? Kind::integrated : Kind::discrete,
                            .language = Language::msl,
                            .binding_bytes = device->maxBufferLength(),
                            .shared_bytes = static_cast<uint32_t>(device->maxThreadgroupMemoryLength()),
                            .max_threads = static_cast<uint32_t>(device->maxThreadsPerThreadgroup().width),
                            .compute_units = cores_of_large_apple_gpu(text_of(device->name()))};
  if (device->supportsFamily(MTL::GPUFamilyApple7)) {  // This holds for the M1 and later.
    capabilities.subgroup_size = kAppleSimdWidth;
    capabilities.subgroup_matrices = {{8, 8, 8, core::DType::f16}, {8, 8, 8, core::DType::bf16}};
  }
  return capabilities;
}

Adapter adapter_of(MTL::Device* device) {
  return {.description = text_of(device->name()),
          .capabilities = capabilities_of(device),
          .open = [kept = NS::RetainPtr(device)] {
            const Pool pool;
            const auto queue = NS::TransferPtr(kept->newCommandQueue());
            if (!queue) throw failure("making a command queue", nullptr, ANYATTN_DEVICE_UNAVAILABLE);
            return open(queue);
          }};
}

}  // namespace
}  // namespace metal

Adapter metal_adapter_for(void* command_queue) {
  const metal::Pool pool;
  const auto queue = NS::RetainPtr(static_cast<MTL::CommandQueue*>(command_queue));
  Adapter adapter = metal::adapter_of(queue->device());
  // A wait on the engine's queue would never end behind a command buffer that it has enqueued and is still encoding.
  adapter.open_another = std::exchange(adapter.open, [queue] { return metal::open(queue); });
  return adapter;
}

// Unlike the system's default device, this list needs no CoreGraphics.
std::vector<Adapter> metal_adapters() {
  const metal::Pool pool;
  const auto devices = NS::TransferPtr(MTL::CopyAllDevices());
  std::vector<Adapter> adapters;
  for (NS::UInteger index = 0; devices && index < devices->count(); ++index) {
    adapters.push_back(metal::adapter_of(devices->object<MTL::Device>(index)));
  }
  if (adapters.empty()) throw core::Error(ANYATTN_DEVICE_UNAVAILABLE, "Metal has no devices");
  return adapters;
}

}  // namespace anyattn::drivers
