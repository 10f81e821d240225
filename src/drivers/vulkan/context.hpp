#pragma once

#include <cstddef>
#include <memory>

#include "drivers/driver.hpp"
#include "drivers/vulkan/features.hpp"
#include "drivers/vulkan/heap.hpp"

namespace anyattn::drivers::vulkan {

// A Context is a logical device, which may be an engine's, with its queue and its memory.
struct Context {
  Physical physical;
  Owned<VkDevice> device;
  VkQueue queue = VK_NULL_HANDLE;
  VkPipelineCache pipeline_cache = VK_NULL_HANDLE;
  PreservedFloats preserved_floats;
  mutable Heap heap{physical.handle, device, physical.properties.limits.maxMemoryAllocationCount};
};

// Makes a device, with the optional features that it has.
Context new_context(const Physical& physical, bool with_matrices);

class Buffer {
 public:
  Buffer(const Context& context, uint64_t bytes, Place place);

  [[nodiscard]] VkBuffer handle() const { return buffer_.get(); }
  // The address is null with Place::device. The memory needs no flushing.
  [[nodiscard]] std::byte* mapped() const { return memory_->mapped; }

 private:
  std::shared_ptr<const Heap::Range> memory_;
  Owned<VkBuffer> buffer_;
};

inline VkBuffer handle_of(const Binding& binding) { return static_cast<VkBuffer>(binding.memory.get()); }

// driver.cpp defines this.
std::unique_ptr<Driver> open(Context context);

}  // namespace anyattn::drivers::vulkan
