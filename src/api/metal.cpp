// Lists Metal's devices, and implements anyattn/metal.h.
#include "api/metal.hpp"

#include <anyattn/metal.h>

#include "api/boundary.hpp"

using anyattn::api::guarded;

#ifdef ANYATTN_WITH_METAL

#include "api/self_test.hpp"
#include "drivers/fork.hpp"
#include "shader/backend.hpp"

using anyattn::api::required;
using anyattn::core::refuse;

namespace {

constexpr const char* kName = "metal:engine";

anyattn::shader::Queue& queue_of(anyattn_device* device) {
  return anyattn::shader::queue_of(*required(device, "device").device, kName);
}

void* given(void* object, const char* name) {
  if (object == nullptr) refuse("{} is null", name);
  return object;
}

}  // namespace

anyattn::core::Devices anyattn::api::metal_devices() {
  core::Devices sound;
  std::vector<std::string> faults;
  for (const auto& device : shader::devices("metal", drivers::metal_adapters(), self_test_fault)) {
    try {
      shader::test_now(*device);
      sound.push_back(device);
    } catch (const core::Error& fault) {
      faults.emplace_back(fault.what());
    }
  }
  if (sound.empty()) throw core::Error(ANYATTN_DEVICE_UNAVAILABLE, core::listed(faults));
  return sound;
}

anyattn_status anyattn_metal_device_adopt(void* command_queue, anyattn_device** device) {
  return guarded([&] {
    anyattn_device*& result = required(device, "device");
    anyattn::drivers::require_unforked();
    const auto made =
        anyattn::shader::device(kName, anyattn::drivers::metal_adapter_for(given(command_queue, "command_queue")),
                                anyattn::api::self_test_fault);
    anyattn::shader::test_now(*made);
    result = new anyattn_device{made};
  });
}

anyattn_status anyattn_metal_buffer_adopt(anyattn_device* device, void* buffer, void** handle) {
  return guarded([&] {
    void*& result = required(handle, "handle");
    anyattn::shader::Queue& queue = queue_of(device);
    result = queue.adopt(queue.driver().adopted_buffer(given(buffer, "buffer")));
  });
}

anyattn_status anyattn_metal_stream_open(anyattn_device* device, void* encoder, void** stream) {
  return guarded([&] {
    void*& result = required(stream, "stream");
    anyattn::shader::Queue& queue = queue_of(device);
    result = queue.open_stream(queue.driver().adopted_stream(given(encoder, "encoder")));
  });
}

void anyattn_metal_stream_close(anyattn_device* device, void* stream) {
  if (stream != nullptr) guarded([&] { queue_of(device).close_stream(stream); });
}

#else

anyattn::core::Devices anyattn::api::metal_devices() {
  throw core::Error(ANYATTN_DEVICE_UNAVAILABLE, "this build has no Metal back end, which needs macOS and slangc");
}

namespace {

anyattn_status absent() { return guarded(anyattn::api::metal_devices); }

}  // namespace

// NOLINTBEGIN(readability-named-parameter)
anyattn_status anyattn_metal_device_adopt(void*, anyattn_device**) { return absent(); }
anyattn_status anyattn_metal_buffer_adopt(anyattn_device*, void*, void**) { return absent(); }
anyattn_status anyattn_metal_stream_open(anyattn_device*, void*, void**) { return absent(); }
void anyattn_metal_stream_close(anyattn_device*, void*) {}
// NOLINTEND(readability-named-parameter)

#endif
