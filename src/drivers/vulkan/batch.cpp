#include "drivers/vulkan/batch.hpp"

namespace anyattn::drivers::vulkan {
namespace {

VkCommandBuffer new_command_buffer(const Context& context, VkCommandPool pool) {
  const VkCommandBufferAllocateInfo info{.sType = VK_STRUCTURE_TYPE_COMMAND_BUFFER_ALLOCATE_INFO,
                                         .commandPool = pool,
                                         .level = VK_COMMAND_BUFFER_LEVEL_PRIMARY,
                                         .commandBufferCount = 1};
  VkCommandBuffer commands = VK_NULL_HANDLE;
  check(api().vkAllocateCommandBuffers(context.device(), &info, &commands), "making a command buffer");
  return commands;
}

}  // namespace

Batch::Batch(const Context& context, const Pipelines& pipelines)
    : context_(context),
      pool_(context.create(
          api().vkCreateCommandPool, api().vkDestroyCommandPool,
          {.sType = VK_STRUCTURE_TYPE_COMMAND_POOL_CREATE_INFO, .queueFamilyIndex = context.physical.queue_family},
          "making a command pool")),
      fence_(context.create(api().vkCreateFence, api().vkDestroyFence, {.sType = VK_STRUCTURE_TYPE_FENCE_CREATE_INFO},
                            "making a fence")),
      commands_(new_command_buffer(context, pool_.get())),
      recording_(context, pipelines, commands_) {}

void Batch::begin() {
  VkFence fence = fence_.get();
  check(api().vkResetFences(context_.device(), 1, &fence), "resetting a fence");
  check(api().vkResetCommandPool(context_.device(), pool_.get(), 0), "resetting a command pool");
  const VkCommandBufferBeginInfo info{.sType = VK_STRUCTURE_TYPE_COMMAND_BUFFER_BEGIN_INFO,
                                      .flags = VK_COMMAND_BUFFER_USAGE_ONE_TIME_SUBMIT_BIT};
  check(api().vkBeginCommandBuffer(commands_, &info), "recording commands");
}

void Batch::submit() const {
  check(api().vkEndCommandBuffer(commands_), "recording commands");
  const VkSubmitInfo info{
      .sType = VK_STRUCTURE_TYPE_SUBMIT_INFO, .commandBufferCount = 1, .pCommandBuffers = &commands_};
  check(api().vkQueueSubmit(context_.queue, 1, &info, fence_.get()), "submitting work");
}

bool Batch::finish(bool wait) {
  VkFence fence = fence_.get();
  const VkResult result = wait ? api().vkWaitForFences(context_.device(), 1, &fence, VK_TRUE, UINT64_MAX)
                               : api().vkGetFenceStatus(context_.device(), fence);
  check(result, "running work");
  if (result != VK_SUCCESS) return false;
  recording_.clear();
  return true;
}

}  // namespace anyattn::drivers::vulkan
