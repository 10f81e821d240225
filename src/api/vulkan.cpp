// Implements anyattn/vulkan.h.
#include <anyattn/vulkan.h>

#include "api/boundary.hpp"

using anyattn::api::guarded;

#ifdef ANYATTN_WITH_SHADERS

#include "api/self_test.hpp"
#include "drivers/fork.hpp"
#include "shader/backend.hpp"

using anyattn::api::required;
using anyattn::core::refuse;

namespace {

constexpr const char* kName = "vulkan:engine";

anyattn::shader::Queue& queue_of(anyattn_device* device) {
  return anyattn::shader::queue_of(*required(device, "device").device, kName);
}

}  // namespace

anyattn_status anyattn_vulkan_device_adopt(const anyattn_vulkan_engine* engine, anyattn_device** device) {
  return guarded([&] {
    anyattn_device*& result = required(device, "device");
    const auto given = anyattn::api::current_form(&required(engine, "engine"), "engine");
    required(given.instance, "engine.instance");
    required(given.physical_device, "engine.physical_device");
    required(given.device, "engine.device");
    required(given.queue, "engine.queue");
    if (given.reserved != 0) refuse("engine.reserved is not zero");
    anyattn::drivers::require_unforked();
    result = new anyattn_device{
        anyattn::shader::device(kName, anyattn::drivers::vulkan_adapter_for(given), anyattn::api::self_test_fault)};
  });
}

anyattn_status anyattn_vulkan_buffer_adopt(anyattn_device* device, VkBuffer_T* buffer, uint64_t bytes, void** handle) {
  return guarded([&] {
    void*& result = required(handle, "handle");
    anyattn::shader::Queue& queue = queue_of(device);
    required(buffer, "buffer");
    if (bytes % anyattn::core::kVectorBytes != 0 || bytes > anyattn::shader::kMaxAllocationBytes) {
      refuse("bytes is {}, but must be a multiple of {} within the buffer", bytes, anyattn::core::kVectorBytes);
    }
    result = queue.adopt({.memory = {buffer, [](VkBuffer_T*) {}}, .bytes = bytes});
  });
}

anyattn_status anyattn_vulkan_stream_open(anyattn_device* device, VkCommandBuffer_T* commands, void** stream) {
  return guarded([&] {
    void*& result = required(stream, "stream");
    anyattn::shader::Queue& queue = queue_of(device);
    required(commands, "commands");
    result = queue.open_stream(queue.driver().adopted_stream(commands));
  });
}

void anyattn_vulkan_stream_close(anyattn_device* device, void* stream) {
  if (stream != nullptr) guarded([&] { queue_of(device).close_stream(stream); });
}

#else

namespace {

anyattn_status absent() {
  return guarded([] { throw anyattn::core::Error(ANYATTN_DEVICE_UNAVAILABLE, "this build has no Vulkan back end"); });
}

}  // namespace

anyattn_status anyattn_vulkan_device_adopt(const anyattn_vulkan_engine*, anyattn_device**) { return absent(); }
anyattn_status anyattn_vulkan_buffer_adopt(anyattn_device*, VkBuffer_T*, uint64_t, void**) { return absent(); }
anyattn_status anyattn_vulkan_stream_open(anyattn_device*, VkCommandBuffer_T*, void**) { return absent(); }
void anyattn_vulkan_stream_close(anyattn_device*, void*) {}

#endif
