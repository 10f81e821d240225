#include "drivers/vulkan/pipelines.hpp"

#include <array>
#include <optional>

#include "drivers/vulkan/stored_pipeline.hpp"

namespace anyattn::drivers::vulkan {

Pipelines::Pipelines(const Context& context) : context_(context) {
  std::array<VkDescriptorSetLayoutBinding, kStorageBindings + 1> bindings{};
  for (uint32_t slot = 0; slot < bindings.size(); ++slot) {
    const auto type = slot < kStorageBindings ? VK_DESCRIPTOR_TYPE_STORAGE_BUFFER : VK_DESCRIPTOR_TYPE_UNIFORM_BUFFER;
    bindings[slot] = {slot, type, 1, VK_SHADER_STAGE_COMPUTE_BIT, nullptr};
  }
  set_layout_ = create(context.device, api().vkCreateDescriptorSetLayout, api().vkDestroyDescriptorSetLayout,
                       {.sType = VK_STRUCTURE_TYPE_DESCRIPTOR_SET_LAYOUT_CREATE_INFO,
                        .bindingCount = bindings.size(),
                        .pBindings = bindings.data()},
                       "making a descriptor set layout");
  VkDescriptorSetLayout set = set_layout();
  layout_ = create(context.device, api().vkCreatePipelineLayout, api().vkDestroyPipelineLayout,
                   {.sType = VK_STRUCTURE_TYPE_PIPELINE_LAYOUT_CREATE_INFO, .setLayoutCount = 1, .pSetLayouts = &set},
                   "making a pipeline layout");
}

void Pipelines::compile(const Pipeline& pipeline) {
  std::unique_lock looking_up(mutex_);
  Entry& entry = entries_[pipeline];
  looking_up.unlock();
  const std::scoped_lock lock(entry.compiling);
  if (!entry.handle) entry.handle = build(pipeline);
}

VkPipeline Pipelines::compiled(const Pipeline& pipeline) const {
  const std::scoped_lock lock(mutex_);
  return entries_.at(pipeline).handle.get();
}

Owned<VkPipeline> Pipelines::build(const Pipeline& pipeline) {
  const std::vector<uint32_t> code = preserving(pipeline.program->spirv, context_.preserved_floats);
  const auto module = create(context_.device, api().vkCreateShaderModule, api().vkDestroyShaderModule,
                             {.sType = VK_STRUCTURE_TYPE_SHADER_MODULE_CREATE_INFO,
                              .codeSize = std::span(code).size_bytes(),
                              .pCode = code.data()},
                             "loading a shader");
  std::array<VkSpecializationMapEntry, kConstants> entries{};
  for (uint32_t id = 0; id < kConstants; ++id) entries[id] = {id, id * uint32_t{sizeof id}, sizeof id};
  const VkSpecializationInfo constants{kConstants, entries.data(), sizeof pipeline.constants,
                                       pipeline.constants.data()};
  const VkPipelineShaderStageRequiredSubgroupSizeCreateInfo subgroups{
      .sType = VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_REQUIRED_SUBGROUP_SIZE_CREATE_INFO,
      .requiredSubgroupSize = pipeline.subgroup_size};
  VkComputePipelineCreateInfo info{.sType = VK_STRUCTURE_TYPE_COMPUTE_PIPELINE_CREATE_INFO,
                                   .stage = {.sType = VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_CREATE_INFO,
                                             .stage = VK_SHADER_STAGE_COMPUTE_BIT,
                                             .module = module.get(),
                                             .pName = "main",
                                             .pSpecializationInfo = &constants},
                                   .layout = layout()};
  if (pipeline.subgroup_size != 0) {
    info.stage.pNext = &subgroups;
    info.stage.flags = VK_PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT;
  }
  std::optional<StoredPipeline> stored;
  if (context_.pipeline_cache == VK_NULL_HANDLE && disk_.is_on()) stored.emplace(context_, disk_, pipeline, code);
  VkPipelineCache cache = stored ? stored->cache() : context_.pipeline_cache;
  VkPipeline handle = VK_NULL_HANDLE;
  const VkResult result = api().vkCreateComputePipelines(context_.device.get(), cache, 1, &info, nullptr, &handle);
  Owned<VkPipeline> built = own(context_.device, result, handle, api().vkDestroyPipeline, "compiling a shader");
  if (stored) stored->save();
  return built;
}

}  // namespace anyattn::drivers::vulkan
