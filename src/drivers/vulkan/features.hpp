// This file finds the optional features that the kernels use, and what a device can do with them.
#pragma once

#include <vector>

#include "drivers/capabilities.hpp"
#include "drivers/vulkan/api.hpp"
#include "drivers/vulkan/spirv.hpp"

namespace anyattn::drivers::vulkan {

// This holds the features that a device has, as VkDeviceCreateInfo takes them. The structs point to one another.
class Features {
 public:
  // The features for matrices need an instance of Vulkan 1.3.
  Features(VkPhysicalDevice device, bool with_matrices);
  Features(const Features&) = delete;
  Features& operator=(const Features&) = delete;
  ~Features() = default;

  // Asks for all of them, and for no queue.
  [[nodiscard]] VkDeviceCreateInfo request() const;

 private:
  void* chain_ = nullptr;
  std::vector<const char*> extensions_;
  VkPhysicalDeviceVulkan11Features core11_{.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_1_FEATURES};
  VkPhysicalDeviceVulkan12Features core12_{.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_FEATURES};
  VkPhysicalDeviceVulkan13Features core13_{.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_3_FEATURES};
  VkPhysicalDeviceCooperativeMatrixFeaturesKHR matrix_{
      .sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_COOPERATIVE_MATRIX_FEATURES_KHR};
  VkPhysicalDeviceCooperativeMatrix2FeaturesNV matrix2_{
      .sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_COOPERATIVE_MATRIX_2_FEATURES_NV};
  VkPhysicalDeviceShaderBfloat16FeaturesKHR bf16_{.sType =
                                                      VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SHADER_BFLOAT16_FEATURES_KHR};
};

// These describe a device that was made, or would be made, with `enabled`.
Capabilities capabilities_of(VkInstance instance, VkPhysicalDevice device, const VkDeviceCreateInfo& enabled);
PreservedFloats preserved_floats_of(VkPhysicalDevice device, const VkDeviceCreateInfo& enabled);

}  // namespace anyattn::drivers::vulkan
