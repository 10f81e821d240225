// Implements the interop headers. Where the build lacks a back end, its functions say so.
#include <anyattn/metal.h>
#include <anyattn/vulkan.h>
#include <anyattn/webgpu.h>

#include "api/boundary.hpp"
#include "api/self_test.hpp"
#include "drivers/fork.hpp"
#include "shader/backend.hpp"

using namespace anyattn;
using namespace anyattn::api;

namespace {

[[maybe_unused]] anyattn_status absent(const char* reason) {
  return guarded([&] { throw Error(ANYATTN_DEVICE_UNAVAILABLE, reason); });
}

#if defined(ANYATTN_WITH_SHADERS) || defined(ANYATTN_WITH_METAL)
shader::Queue& queue_of(anyattn_device* device, const char* name) {
  return shader::queue_of(*required(device, "device").device, name);
}

[[maybe_unused]] anyattn_status adopt_buffer(anyattn_device* device, const char* name, void* buffer, void** handle) {
  return guarded([&] {
    void*& result = required(handle, "handle");
    shader::Queue& queue = queue_of(device, name);
    if (buffer == nullptr) core::refuse("buffer is null");
    const drivers::Binding whole = queue.driver().adopted_buffer(buffer);
    if (whole.bytes % core::kVectorBytes != 0) {
      core::refuse("buffer has {} bytes, but must have a multiple of {}", whole.bytes, core::kVectorBytes);
    }
    result = queue.adopt(whole);
  });
}

anyattn_status open_stream(anyattn_device* device, const char* name, void* commands, const char* what, void** stream) {
  return guarded([&] {
    void*& result = required(stream, "stream");
    shader::Queue& queue = queue_of(device, name);
    if (commands == nullptr) core::refuse("{} is null", what);
    result = queue.open_stream(queue.driver().adopted_stream(commands));
  });
}
#endif

}  // namespace

// NOLINTBEGIN(readability-named-parameter): The stubs use none.
#ifdef ANYATTN_WITH_SHADERS
constexpr const char* kVulkan = "vulkan:engine";

anyattn_status anyattn_vulkan_device_adopt(const anyattn_vulkan_engine* engine, anyattn_device** device) {
  return guarded([&] {
    anyattn_device*& result = required(device, "device");
    const auto given = current_form(&required(engine, "engine"), "engine");
    required(given.instance, "engine.instance");
    required(given.physical_device, "engine.physical_device");
    required(given.device, "engine.device");
    required(given.queue, "engine.queue");
    if (given.reserved != 0) core::refuse("engine.reserved is not zero");
    drivers::require_unforked();
    result = new anyattn_device{shader::device(kVulkan, drivers::vulkan_adapter_for(given), self_test_fault)};
  });
}

anyattn_status anyattn_vulkan_buffer_adopt(anyattn_device* device, VkBuffer_T* buffer, uint64_t bytes, void** handle) {
  return guarded([&] {
    void*& result = required(handle, "handle");
    shader::Queue& queue = queue_of(device, kVulkan);
    required(buffer, "buffer");
    if (bytes % core::kVectorBytes != 0 || bytes > shader::kMaxAllocationBytes) {
      core::refuse("bytes is {}, but must be a multiple of {} within the buffer", bytes, core::kVectorBytes);
    }
    result = queue.adopt({.memory = {buffer, [](VkBuffer_T*) {}}, .bytes = bytes});
  });
}

anyattn_status anyattn_vulkan_stream_open(anyattn_device* device, VkCommandBuffer_T* commands, void** stream) {
  return open_stream(device, kVulkan, commands, "commands", stream);
}

void anyattn_vulkan_stream_close(anyattn_device* device, void* stream) {
  if (stream != nullptr) guarded([&] { queue_of(device, kVulkan).close_stream(stream); });
}
#else
constexpr const char* kNoVulkan = "this build has no Vulkan back end";
anyattn_status anyattn_vulkan_device_adopt(const anyattn_vulkan_engine*, anyattn_device**) { return absent(kNoVulkan); }
anyattn_status anyattn_vulkan_buffer_adopt(anyattn_device*, VkBuffer_T*, uint64_t, void**) { return absent(kNoVulkan); }
anyattn_status anyattn_vulkan_stream_open(anyattn_device*, VkCommandBuffer_T*, void**) { return absent(kNoVulkan); }
void anyattn_vulkan_stream_close(anyattn_device*, void*) {}
#endif

#ifdef ANYATTN_WITH_WEBGPU
constexpr const char* kWebgpu = "webgpu:engine";

anyattn_status anyattn_webgpu_device_adopt(const anyattn_webgpu_engine* engine, anyattn_device** device) {
  return guarded([&] {
    anyattn_device*& result = required(device, "device");
    const auto given = current_form(&required(engine, "engine"), "engine");
    required(given.device, "engine.device");
    drivers::require_unforked();
    result = new anyattn_device{shader::device(kWebgpu, drivers::webgpu_adapter_for(given), self_test_fault)};
  });
}

anyattn_status anyattn_webgpu_buffer_adopt(anyattn_device* device, WGPUBufferImpl* buffer, void** handle) {
  return adopt_buffer(device, kWebgpu, buffer, handle);
}
#else
constexpr const char* kNoWebgpu = "this build has no WebGPU back end";
anyattn_status anyattn_webgpu_device_adopt(const anyattn_webgpu_engine*, anyattn_device**) { return absent(kNoWebgpu); }
anyattn_status anyattn_webgpu_buffer_adopt(anyattn_device*, WGPUBufferImpl*, void**) { return absent(kNoWebgpu); }
#endif

#ifdef ANYATTN_WITH_METAL
constexpr const char* kMetal = "metal:engine";

anyattn_status anyattn_metal_device_adopt(void* command_queue, anyattn_device** device) {
  return guarded([&] {
    anyattn_device*& result = required(device, "device");
    drivers::require_unforked();
    if (command_queue == nullptr) core::refuse("command_queue is null");
    const auto made = shader::device(kMetal, drivers::metal_adapter_for(command_queue), self_test_fault);
    result = new anyattn_device{shader::tested(made)};
  });
}

anyattn_status anyattn_metal_buffer_adopt(anyattn_device* device, void* buffer, void** handle) {
  return adopt_buffer(device, kMetal, buffer, handle);
}

anyattn_status anyattn_metal_stream_open(anyattn_device* device, void* encoder, void** stream) {
  return open_stream(device, kMetal, encoder, "encoder", stream);
}

void anyattn_metal_stream_close(anyattn_device* device, void* stream) {
  if (stream != nullptr) guarded([&] { queue_of(device, kMetal).close_stream(stream); });
}
#else
constexpr const char* kNoMetal = "this build has no Metal back end, which needs macOS and slangc";
anyattn_status anyattn_metal_device_adopt(void*, anyattn_device**) { return absent(kNoMetal); }
anyattn_status anyattn_metal_buffer_adopt(anyattn_device*, void*, void**) { return absent(kNoMetal); }
anyattn_status anyattn_metal_stream_open(anyattn_device*, void*, void**) { return absent(kNoMetal); }
void anyattn_metal_stream_close(anyattn_device*, void*) {}
#endif
// NOLINTEND(readability-named-parameter)
