#include "drivers/vulkan/context.hpp"

#include "core/error.hpp"
#include "drivers/vulkan/features.hpp"

namespace anyattn::drivers::vulkan {
namespace {

uint32_t memory_type(const Physical& physical, uint32_t allowed_types, Place place) {
  VkPhysicalDeviceMemoryProperties memory{};
  api().vkGetPhysicalDeviceMemoryProperties(physical.handle, &memory);
  const VkMemoryPropertyFlags needed = place == Place::device
                                           ? VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT
                                           : VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | VK_MEMORY_PROPERTY_HOST_COHERENT_BIT;
  // The host reads uncached memory very slowly, and a dispatch would wait for uniforms that lie across the bus.
  const VkMemoryPropertyFlags wished =
      needed | (place == Place::host ? VK_MEMORY_PROPERTY_HOST_CACHED_BIT : VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT);
  for (const VkMemoryPropertyFlags flags : {wished, needed}) {
    for (uint32_t type = 0; type < memory.memoryTypeCount; ++type) {
      if ((allowed_types >> type & 1U) != 0 && (memory.memoryTypes[type].propertyFlags & flags) == flags) return type;
    }
  }
  throw core::Error(ANYATTN_DEVICE_ERROR, "the Vulkan device has no memory that a buffer can use");
}

}  // namespace

Context::Context(Physical chosen) : physical(std::move(chosen)) {
  const float priority = 0.5F;
  const VkDeviceQueueCreateInfo queues{.sType = VK_STRUCTURE_TYPE_DEVICE_QUEUE_CREATE_INFO,
                                       .queueFamilyIndex = physical.queue_family,
                                       .queueCount = 1,
                                       .pQueuePriorities = &priority};
  const Features features(physical.handle);
  VkDeviceCreateInfo info = features.request();
  info.queueCreateInfoCount = 1;
  info.pQueueCreateInfos = &queues;
  VkDevice created = VK_NULL_HANDLE;
  check(api().vkCreateDevice(physical.handle, &info, nullptr, &created), "opening the device");
  device_ = {created, [](VkDevice dying) { api().vkDestroyDevice(dying, nullptr); }};
  api().vkGetDeviceQueue(created, physical.queue_family, 0, &queue);
}

Buffer::Buffer(const Context& context, uint64_t bytes, Place place) {
  if (bytes > context.physical.allocation_bytes) {
    throw core::Error(ANYATTN_OUT_OF_MEMORY, core::text("a buffer of ", bytes, " bytes is past this device's limit of ",
                                                        context.physical.allocation_bytes));
  }
  const VkBufferUsageFlags use = place == Place::uniform
                                     ? VK_BUFFER_USAGE_UNIFORM_BUFFER_BIT
                                     : VK_BUFFER_USAGE_TRANSFER_SRC_BIT | VK_BUFFER_USAGE_TRANSFER_DST_BIT;
  buffer_ = context.create(
      api().vkCreateBuffer, api().vkDestroyBuffer,
      {.sType = VK_STRUCTURE_TYPE_BUFFER_CREATE_INFO, .size = bytes, .usage = use | VK_BUFFER_USAGE_STORAGE_BUFFER_BIT},
      "making a buffer");
  VkMemoryRequirements needs{};
  api().vkGetBufferMemoryRequirements(context.device(), handle(), &needs);
  memory_ = context.create(api().vkAllocateMemory, api().vkFreeMemory,
                           {.sType = VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_INFO,
                            .allocationSize = needs.size,
                            .memoryTypeIndex = memory_type(context.physical, needs.memoryTypeBits, place)},
                           "allocating a buffer");
  check(api().vkBindBufferMemory(context.device(), handle(), memory_.get(), 0), "allocating a buffer");
  if (place != Place::device) {
    check(api().vkMapMemory(context.device(), memory_.get(), 0, VK_WHOLE_SIZE, 0, &mapped_), "mapping a buffer");
  }
}

}  // namespace anyattn::drivers::vulkan
