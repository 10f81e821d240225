#include "drivers/vulkan/recording.hpp"

#include <algorithm>
#include <array>

namespace anyattn::drivers::vulkan {
namespace {

constexpr VkPipelineStageFlags kOurStages = VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT | VK_PIPELINE_STAGE_TRANSFER_BIT;
constexpr VkAccessFlags kOurWrites = VK_ACCESS_SHADER_WRITE_BIT | VK_ACCESS_TRANSFER_WRITE_BIT;

}  // namespace

Recording::Page::Page(const Context& context, VkDescriptorSetLayout layout)
    : uniforms(context, uint64_t{kSetsPerPage} * kUniformBytes, Place::uniform) {
  const std::array sizes = {VkDescriptorPoolSize{VK_DESCRIPTOR_TYPE_STORAGE_BUFFER, kSetsPerPage * kStorageBindings},
                            VkDescriptorPoolSize{VK_DESCRIPTOR_TYPE_UNIFORM_BUFFER, kSetsPerPage}};
  pool = create(context.device, api().vkCreateDescriptorPool, api().vkDestroyDescriptorPool,
                {.sType = VK_STRUCTURE_TYPE_DESCRIPTOR_POOL_CREATE_INFO,
                 .maxSets = kSetsPerPage,
                 .poolSizeCount = sizes.size(),
                 .pPoolSizes = sizes.data()},
                "making a descriptor pool");
  std::array<VkDescriptorSetLayout, kSetsPerPage> layouts{};
  layouts.fill(layout);
  const VkDescriptorSetAllocateInfo info{.sType = VK_STRUCTURE_TYPE_DESCRIPTOR_SET_ALLOCATE_INFO,
                                         .descriptorPool = pool.get(),
                                         .descriptorSetCount = kSetsPerPage,
                                         .pSetLayouts = layouts.data()};
  check(api().vkAllocateDescriptorSets(context.device.get(), &info, sets.data()), "making descriptor sets");
}

void Recording::order_before(VkPipelineStageFlags stages, VkAccessFlags accesses) const {
  const VkMemoryBarrier barrier{
      .sType = VK_STRUCTURE_TYPE_MEMORY_BARRIER, .srcAccessMask = kOurWrites, .dstAccessMask = accesses};
  api().vkCmdPipelineBarrier(commands_, kOurStages, stages, 0, 1, &barrier, 0, nullptr, 0, nullptr);
}

VkCommandBuffer Recording::next_command() const {
  order_before(kOurStages, kOurWrites | VK_ACCESS_SHADER_READ_BIT | VK_ACCESS_TRANSFER_READ_BIT);
  return commands_;
}

VkDescriptorSet Recording::describe(const Command& command) {
  if (used_sets_ == pages_.size() * kSetsPerPage) pages_.emplace_back(context_, pipelines_.set_layout());
  const Page& page = pages_[used_sets_ / kSetsPerPage];
  const uint32_t number = used_sets_++ % kSetsPerPage;
  const uint64_t uniform_offset = uint64_t{kUniformBytes} * number;
  std::ranges::copy(command.uniforms, page.uniforms.mapped() + uniform_offset);

  // A binding that the program leaves alone must still be valid, so it gets the uniforms' buffer.
  std::array<VkDescriptorBufferInfo, kStorageBindings + 1> ranges{};
  ranges.fill({page.uniforms.handle(), uniform_offset, kUniformBytes});
  for (uint32_t slot = 0; slot < kStorageBindings; ++slot) {
    const Binding& binding = command.bindings[slot];
    if (!binding.memory) continue;
    ranges[slot] = {handle_of(binding), binding.offset, binding.bytes};
    kept_.push_back(binding.memory);
  }
  const auto write = [&](uint32_t first, uint32_t count, VkDescriptorType type) {
    return VkWriteDescriptorSet{.sType = VK_STRUCTURE_TYPE_WRITE_DESCRIPTOR_SET,
                                .dstSet = page.sets[number],
                                .dstBinding = first,
                                .descriptorCount = count,
                                .descriptorType = type,
                                .pBufferInfo = &ranges[first]};
  };
  const std::array writes = {write(0, kStorageBindings, VK_DESCRIPTOR_TYPE_STORAGE_BUFFER),
                             write(kStorageBindings, 1, VK_DESCRIPTOR_TYPE_UNIFORM_BUFFER)};
  api().vkUpdateDescriptorSets(context_.device.get(), writes.size(), writes.data(), 0, nullptr);
  return page.sets[number];
}

void Recording::record(const Command& command) {
  VkDescriptorSet set = describe(command);
  VkCommandBuffer commands = command.may_overlap ? commands_ : next_command();
  api().vkCmdBindPipeline(commands, VK_PIPELINE_BIND_POINT_COMPUTE, pipelines_.compiled(command.pipeline));
  api().vkCmdBindDescriptorSets(commands, VK_PIPELINE_BIND_POINT_COMPUTE, pipelines_.layout(), 0, 1, &set, 0, nullptr);
  api().vkCmdDispatch(commands, command.groups, 1, 1);
}

void Recording::clear() {
  used_sets_ = 0;
  kept_.clear();
}

}  // namespace anyattn::drivers::vulkan
