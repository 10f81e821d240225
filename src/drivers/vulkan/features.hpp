// This file finds the optional features that the kernels use, and what a device can do with them.
#pragma once

#include <functional>
#include <string>

#include "drivers/capabilities.hpp"
#include "drivers/vulkan/api.hpp"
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

// Lends `use` a request for the device's features that the kernels use, and for no queue. The features for matrices
// need an instance of Vulkan 1.3.
void with_useful_features(const Physical& physical, bool with_matrices,
                          const std::function<void(const VkDeviceCreateInfo&)>& use);

// These describe a device that was made, or would be made, with `enabled`.
Capabilities capabilities_of(VkInstance instance, const Physical& physical, const VkDeviceCreateInfo& enabled);
PreservedFloats preserved_floats_of(VkPhysicalDevice device, const VkDeviceCreateInfo& enabled);

}  // namespace anyattn::drivers::vulkan
