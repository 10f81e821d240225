#include "drivers/webgpu/interop.hpp"

#include <dlfcn.h>

#include "core/error.hpp"
#include "drivers/webgpu/driver.hpp"

namespace anyattn::drivers::webgpu {

// A device does not say what kind it is, so it gets the shorter submissions of an integrated one.
Adapter adopted_device(const anyattn_webgpu_engine& engine) {
  const Api api([&](const char* name) {
    return engine.find_function == nullptr ? dlsym(RTLD_DEFAULT, name) : engine.find_function(name);
  });
  api.wgpuDeviceAddRef(engine.device);
  const auto device = own_device(api, engine.device);
  return {.description = "an engine's own WebGPU device",
          .capabilities = capabilities_of(limits_of(api, device.get()), Kind::integrated, "the engine's device"),
          .open = [api, device] { return std::make_unique<WebgpuDriver>(api, device); }};
}

Binding adopted_buffer(Driver& driver, WGPUBuffer buffer) {
  const Api& api = static_cast<WebgpuDriver&>(driver).api();
  if ((api.wgpuBufferGetUsage(buffer) & WGPUBufferUsage_Storage) == 0) core::refuse("buffer lacks the usage Storage");
  api.wgpuBufferAddRef(buffer);
  return {std::make_shared<Buffer>(own(buffer, api.wgpuBufferRelease)), 0, api.wgpuBufferGetSize(buffer)};
}

}  // namespace anyattn::drivers::webgpu
