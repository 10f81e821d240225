// The optional features that the matrix kernels need, and what a device can do with them.
#pragma once

#include <vector>

#include "drivers/capabilities.hpp"
#include "drivers/vulkan/api.hpp"

namespace anyattn::drivers::vulkan {

// Those of them that a device has, as VkDeviceCreateInfo takes them. The structs point to one another.
class Features {
 public:
  explicit Features(VkPhysicalDevice device);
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

// Of a device that was made, or would be, with `enabled`.
Capabilities capabilities_of(VkInstance instance, VkPhysicalDevice device, const VkDeviceCreateInfo& enabled);

}  // namespace anyattn::drivers::vulkan
