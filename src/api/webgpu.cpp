// Implements anyattn/webgpu.h.
#include <anyattn/webgpu.h>

#include "api/boundary.hpp"

using anyattn::api::guarded;

#ifdef ANYATTN_WITH_WEBGPU

#include "api/self_test.hpp"
#include "drivers/fork.hpp"
#include "shader/backend.hpp"

using anyattn::api::required;

anyattn_status anyattn_webgpu_device_adopt(const anyattn_webgpu_engine* engine, anyattn_device** device) {
  return guarded([&] {
    anyattn_device*& result = required(device, "device");
    const auto given = anyattn::api::current_form(&required(engine, "engine"), "engine");
    required(given.device, "engine.device");
    anyattn::drivers::require_unforked();
    result = new anyattn_device{anyattn::shader::device("webgpu:engine", anyattn::drivers::webgpu_adapter_for(given),
                                                        anyattn::api::self_test_fault)};
  });
}

anyattn_status anyattn_webgpu_buffer_adopt(anyattn_device* device, WGPUBufferImpl* buffer, void** handle) {
  return guarded([&] {
    void*& result = required(handle, "handle");
    anyattn::shader::Queue& queue = anyattn::shader::queue_of(*required(device, "device").device, "webgpu:engine");
    result = queue.adopt(queue.driver().adopted_buffer(&required(buffer, "buffer")));
  });
}

#else

namespace {

anyattn_status absent() {
  return guarded([] { throw anyattn::core::Error(ANYATTN_DEVICE_UNAVAILABLE, "this build has no WebGPU back end"); });
}

}  // namespace

anyattn_status anyattn_webgpu_device_adopt(const anyattn_webgpu_engine*, anyattn_device**) { return absent(); }
anyattn_status anyattn_webgpu_buffer_adopt(anyattn_device*, WGPUBufferImpl*, void**) { return absent(); }

#endif
