// This file gives the Vulkan loader's functions, the one instance and ownership of objects, and turns failures into
// errors.
#pragma once

#define VK_NO_PROTOTYPES
#include <vulkan/vulkan_core.h>

#include <functional>
#include <string>
#include <type_traits>
#include <vector>

#include "drivers/library.hpp"

namespace anyattn::drivers::vulkan {

// clang-format off
#define ANYATTN_VULKAN_FUNCTIONS(X) \
  X(vkAllocateCommandBuffers) X(vkAllocateDescriptorSets) X(vkAllocateMemory) X(vkBeginCommandBuffer) \
  X(vkBindBufferMemory) X(vkCmdBindDescriptorSets) X(vkCmdBindPipeline) X(vkCmdCopyBuffer) X(vkCmdDispatch) \
  X(vkCmdPipelineBarrier) X(vkCmdResetQueryPool) X(vkCmdWriteTimestamp) X(vkCreateBuffer) X(vkCreateCommandPool) \
  X(vkCreateComputePipelines) X(vkCreateDescriptorPool) X(vkCreateDescriptorSetLayout) X(vkCreateDevice) \
  X(vkCreateFence) X(vkCreateInstance) X(vkCreatePipelineLayout) X(vkCreateQueryPool) X(vkCreateShaderModule) \
  X(vkDestroyBuffer) X(vkDestroyCommandPool) X(vkDestroyDescriptorPool) X(vkDestroyDescriptorSetLayout) \
  X(vkDestroyDevice) X(vkDestroyFence) X(vkDestroyPipeline) X(vkDestroyPipelineLayout) X(vkDestroyQueryPool) \
  X(vkDestroyShaderModule) X(vkEndCommandBuffer) X(vkEnumeratePhysicalDevices) X(vkFreeMemory) \
  X(vkGetBufferMemoryRequirements) X(vkGetDeviceQueue) X(vkGetFenceStatus) X(vkGetInstanceProcAddr) \
  X(vkGetPhysicalDeviceMemoryProperties) X(vkGetPhysicalDeviceProperties) X(vkGetPhysicalDeviceProperties2) \
  X(vkGetPhysicalDeviceQueueFamilyProperties) X(vkGetQueryPoolResults) X(vkMapMemory) X(vkQueueSubmit) \
  X(vkResetCommandPool) X(vkResetFences) X(vkUpdateDescriptorSets) X(vkWaitForFences) \
  X(vkEnumerateDeviceExtensionProperties) X(vkEnumerateInstanceExtensionProperties) X(vkGetPhysicalDeviceFeatures2) \
  X(vkCreatePipelineCache) X(vkDestroyPipelineCache) X(vkGetPipelineCacheData)
// clang-format on

// Lists the names that the Vulkan loader has on this system.
std::vector<std::string> loader_files();

struct Api {
  Finder find = load_library(loader_files(), "the Vulkan loader");
#define ANYATTN_FUNCTION(name) PFN_##name name = reinterpret_cast<PFN_##name>(find(#name));
  ANYATTN_VULKAN_FUNCTIONS(ANYATTN_FUNCTION)  // NOLINT(readability-identifier-naming): Vulkan names them.
#undef ANYATTN_FUNCTION
};

const Api& api();
VkInstance instance();

// ANYATTN_VULKAN_VALIDATION=1 asks for the validation layer. There is then no instance without it.
bool is_validating();

// Throws for a failure, and for whatever the validation layer has found since the last call.
void check(VkResult result, const char* doing);

// Takes over the handle of a new object, or throws if making it failed. The object keeps the device alive.
template <class Handle>
Owned<Handle> own(const Owned<VkDevice>& device, VkResult result, Handle handle,
                  void (*destroy)(VkDevice, Handle, const VkAllocationCallbacks*), const char* doing) {
  Owned<Handle> owned(result == VK_SUCCESS ? handle : VK_NULL_HANDLE,
                      [device, destroy](Handle dying) { destroy(device.get(), dying, nullptr); });
  check(result, doing);
  return owned;
}

template <class Info, class Handle>
Owned<Handle> create(const Owned<VkDevice>& device,
                     VkResult (*make)(VkDevice, const Info*, const VkAllocationCallbacks*, Handle*),
                     void (*destroy)(VkDevice, Handle, const VkAllocationCallbacks*),
                     const std::type_identity_t<Info>& info, const char* doing) {
  Handle handle = VK_NULL_HANDLE;
  const VkResult result = make(device.get(), &info, nullptr, &handle);
  return own(device, result, handle, destroy, doing);
}

// Calls a function that gives first a count and then that many items.
template <class Item>
std::vector<Item> enumerated(const std::function<void(uint32_t*, Item*)>& list, const Item& blank = {}) {
  uint32_t count = 0;
  list(&count, nullptr);
  std::vector<Item> items(count, blank);
  list(&count, items.data());
  items.resize(count);
  return items;
}

}  // namespace anyattn::drivers::vulkan
