// A logical device, its objects and its buffers.
#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <type_traits>
#include <utility>

#include "drivers/driver.hpp"
#include "drivers/vulkan/api.hpp"

namespace anyattn::drivers::vulkan {

// What is known of a device before it is started.
struct Physical {
  VkPhysicalDevice handle = VK_NULL_HANDLE;
  VkPhysicalDeviceProperties properties{};
  std::string description;
  uint64_t allocation_bytes = 0;
  uint32_t queue_family = 0;
  uint32_t timestamp_bits = 0;
};

template <class Handle>
using Owned = std::shared_ptr<std::remove_pointer_t<Handle>>;

class Context {
 public:
  // Makes a device, with the optional features that it has.
  explicit Context(Physical chosen);
  // Borrows one.
  Context(Physical chosen, VkDevice borrowed, VkQueue its_queue, VkPipelineCache cache)
      : physical(std::move(chosen)), queue(its_queue), pipeline_cache(cache), device_(borrowed, [](VkDevice) {}) {}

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

 private:
  Owned<VkDevice> device_;
};

enum class Place : uint8_t { device, host, uniform };

class Buffer final : public Memory {
 public:
  Buffer(const Context& context, uint64_t bytes, Place place);
  explicit Buffer(VkBuffer borrowed) : buffer_(borrowed, [](VkBuffer) {}) {}

  [[nodiscard]] VkBuffer handle() const { return buffer_.get(); }
  // Except with Place::device. It needs no flushing.
  [[nodiscard]] std::byte* mapped() const { return static_cast<std::byte*>(mapped_); }

 private:
  Owned<VkDeviceMemory> memory_;
  Owned<VkBuffer> buffer_;
  void* mapped_ = nullptr;
};

inline VkBuffer handle_of(const Memory& memory) { return static_cast<const Buffer&>(memory).handle(); }

}  // namespace anyattn::drivers::vulkan
