// This file holds a logical device, its objects and its buffers.
#pragma once

#include <anyattn/vulkan.h>

#include <cstddef>
#include <memory>
#include <string>
#include <type_traits>
#include <utility>

#include "drivers/driver.hpp"
#include "drivers/vulkan/api.hpp"
#include "drivers/vulkan/heap.hpp"
#include "drivers/vulkan/spirv.hpp"

namespace anyattn::drivers::vulkan {

// This is what is known of a device before it is started.
struct Physical {
  VkPhysicalDevice handle = VK_NULL_HANDLE;
  VkPhysicalDeviceProperties properties{};
  std::string description;
  uint64_t allocation_bytes = 0;
  uint32_t queue_family = 0;
  uint32_t timestamp_bits = 0;
};

class Context {
 public:
  // Makes a device, with the optional features that it has.
  Context(Physical chosen, bool with_matrices);
  // Borrows an engine's device.
  Context(Physical chosen, const anyattn_vulkan_engine& engine, PreservedFloats floats);

  [[nodiscard]] VkDevice device() const { return device_.get(); }

  // The object keeps the device alive.
  template <class Info, class Handle>
  Owned<Handle> create(VkResult (*make)(VkDevice, const Info*, const VkAllocationCallbacks*, Handle*),
                       void (*destroy)(VkDevice, Handle, const VkAllocationCallbacks*),
                       const std::type_identity_t<Info>& info, const char* doing) const {
    Handle handle = VK_NULL_HANDLE;
    const VkResult result = make(device(), &info, nullptr, &handle);
    Owned<Handle> owned = own(result == VK_SUCCESS ? handle : VK_NULL_HANDLE, destroy);
    check(result, doing);
    return owned;
  }

  template <class Handle>
  Owned<Handle> own(Handle handle, void (*destroy)(VkDevice, Handle, const VkAllocationCallbacks*)) const {
    return {handle, [owner = device_, destroy](Handle dying) { destroy(owner.get(), dying, nullptr); }};
  }

  Physical physical;
  VkQueue queue = VK_NULL_HANDLE;
  VkPipelineCache pipeline_cache = VK_NULL_HANDLE;
  PreservedFloats preserved_floats;
  std::unique_ptr<Heap> heap;

 private:
  Owned<VkDevice> device_;
};

class Buffer final : public Memory {
 public:
  Buffer(const Context& context, uint64_t bytes, Place place);
  explicit Buffer(VkBuffer borrowed) : buffer_(borrowed, [](VkBuffer) {}) {}

  [[nodiscard]] VkBuffer handle() const { return buffer_.get(); }
  // The address is null with Place::device. The memory needs no flushing.
  [[nodiscard]] std::byte* mapped() const { return memory_->mapped; }

 private:
  std::shared_ptr<const Heap::Range> memory_;
  Owned<VkBuffer> buffer_;
};

inline VkBuffer handle_of(const Memory& memory) { return static_cast<const Buffer&>(memory).handle(); }

}  // namespace anyattn::drivers::vulkan
