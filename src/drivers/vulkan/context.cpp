#include "drivers/vulkan/context.hpp"

#include "core/error.hpp"

namespace anyattn::drivers::vulkan {

Context new_context(const Physical& physical, bool with_matrices) {
  const float priority = 0.5F;
  const VkDeviceQueueCreateInfo queues{.sType = VK_STRUCTURE_TYPE_DEVICE_QUEUE_CREATE_INFO,
                                       .queueFamilyIndex = physical.queue_family,
                                       .queueCount = 1,
                                       .pQueuePriorities = &priority};
  VkDevice device = VK_NULL_HANDLE;
  PreservedFloats floats;
  with_useful_features(physical, with_matrices, [&](VkDeviceCreateInfo info) {
    info.queueCreateInfoCount = 1;
    info.pQueueCreateInfos = &queues;
    floats = preserved_floats_of(physical.handle, info);
    check(api().vkCreateDevice(physical.handle, &info, nullptr, &device), "opening the device");
  });
  VkQueue queue = VK_NULL_HANDLE;
  api().vkGetDeviceQueue(device, physical.queue_family, 0, &queue);
  const auto destroy = [](VkDevice dying) { api().vkDestroyDevice(dying, nullptr); };
  return {.physical = physical, .device = {device, destroy}, .queue = queue, .preserved_floats = floats};
}

Buffer::Buffer(const Context& context, uint64_t bytes, Place place) {
  if (bytes > context.physical.allocation_bytes) {
    throw core::Error(ANYATTN_OUT_OF_MEMORY, fmt::format("a buffer of {} bytes is past this device's limit of {}",
                                                         bytes, context.physical.allocation_bytes));
  }
  const VkBufferUsageFlags use = place == Place::uniform
                                     ? VK_BUFFER_USAGE_UNIFORM_BUFFER_BIT
                                     : VK_BUFFER_USAGE_TRANSFER_SRC_BIT | VK_BUFFER_USAGE_TRANSFER_DST_BIT;
  buffer_ = create(
      context.device, api().vkCreateBuffer, api().vkDestroyBuffer,
      {.sType = VK_STRUCTURE_TYPE_BUFFER_CREATE_INFO, .size = bytes, .usage = use | VK_BUFFER_USAGE_STORAGE_BUFFER_BIT},
      "making a buffer");
  VkMemoryRequirements needs{};
  api().vkGetBufferMemoryRequirements(context.device.get(), handle(), &needs);
  memory_ = context.heap.take(needs, place);
  check(api().vkBindBufferMemory(context.device.get(), handle(), memory_->memory, memory_->offset),
        "allocating a buffer");
}

}  // namespace anyattn::drivers::vulkan
