#include "drivers/vulkan/context.hpp"

#include "core/error.hpp"
#include "drivers/vulkan/features.hpp"

namespace anyattn::drivers::vulkan {

Context::Context(Physical chosen, bool with_matrices) : physical(std::move(chosen)) {
  const float priority = 0.5F;
  const VkDeviceQueueCreateInfo queues{.sType = VK_STRUCTURE_TYPE_DEVICE_QUEUE_CREATE_INFO,
                                       .queueFamilyIndex = physical.queue_family,
                                       .queueCount = 1,
                                       .pQueuePriorities = &priority};
  const Features features(physical.handle, with_matrices);
  VkDeviceCreateInfo info = features.request();
  info.queueCreateInfoCount = 1;
  info.pQueueCreateInfos = &queues;
  VkDevice created = VK_NULL_HANDLE;
  check(api().vkCreateDevice(physical.handle, &info, nullptr, &created), "opening the device");
  device_ = {created, [](VkDevice dying) { api().vkDestroyDevice(dying, nullptr); }};
  api().vkGetDeviceQueue(created, physical.queue_family, 0, &queue);
  preserved_floats = preserved_floats_of(physical.handle, info);
  heap = std::make_unique<Heap>(physical.handle, device_, physical.properties.limits.maxMemoryAllocationCount);
}

Context::Context(Physical chosen, const anyattn_vulkan_engine& engine, PreservedFloats floats)
    : physical(std::move(chosen)),
      queue(engine.queue),
      pipeline_cache(engine.pipeline_cache),
      preserved_floats(floats),
      device_(engine.device, [](VkDevice) {}) {
  heap = std::make_unique<Heap>(physical.handle, device_, physical.properties.limits.maxMemoryAllocationCount);
}

Buffer::Buffer(const Context& context, uint64_t bytes, Place place) {
  if (bytes > context.physical.allocation_bytes) {
    throw core::Error(ANYATTN_OUT_OF_MEMORY, fmt::format("a buffer of {} bytes is past this device's limit of {}",
                                                         bytes, context.physical.allocation_bytes));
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
  memory_ = context.heap->take(needs, place);
  check(api().vkBindBufferMemory(context.device(), handle(), memory_->memory, memory_->offset), "allocating a buffer");
}

}  // namespace anyattn::drivers::vulkan
