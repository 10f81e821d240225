#include "drivers/vulkan/stored_pipeline.hpp"

#include <fmt/ranges.h>

namespace anyattn::drivers::vulkan {
namespace {

// Some drivers keep their UUID across versions that cannot read each other's data.
std::string key_of(const VkPhysicalDeviceProperties& device, const Pipeline& pipeline, std::span<const uint32_t> code) {
  std::string key = fmt::format("{} {} {} {} {} {} ", device.vendorID, device.deviceID, device.driverVersion,
                                device.pipelineCacheUUID, pipeline.constants, pipeline.subgroup_size);
  return key.append(reinterpret_cast<const char*>(code.data()), code.size_bytes());
}

}  // namespace

StoredPipeline::StoredPipeline(const Context& context, DiskCache& disk, const Pipeline& pipeline,
                               std::span<const uint32_t> code)
    : context_(context), disk_(disk), key_(key_of(context.physical.properties, pipeline, code)) {
  // Vulkan asks a driver to ignore data that it cannot use, but some fail instead.
  for (const std::string& data : {disk.load(key_), std::string()}) {
    const VkPipelineCacheCreateInfo info{.sType = VK_STRUCTURE_TYPE_PIPELINE_CACHE_CREATE_INFO,
                                         .initialDataSize = data.size(),
                                         .pInitialData = data.empty() ? nullptr : data.data()};
    VkPipelineCache handle = VK_NULL_HANDLE;
    if (api().vkCreatePipelineCache(context.device.get(), &info, nullptr, &handle) != VK_SUCCESS) continue;
    cache_ = own(context.device, VK_SUCCESS, handle, api().vkDestroyPipelineCache, "making a pipeline cache");
    loaded_bytes_ = data.size();
    break;
  }
}

void StoredPipeline::save() const {
  VkDevice device = context_.device.get();
  size_t bytes = 0;
  if (!cache_ || api().vkGetPipelineCacheData(device, cache(), &bytes, nullptr) != VK_SUCCESS) return;
  if (bytes == loaded_bytes_ || bytes <= sizeof(VkPipelineCacheHeaderVersionOne)) return;
  std::string data(bytes, '\0');
  if (api().vkGetPipelineCacheData(device, cache(), &bytes, data.data()) != VK_SUCCESS) return;
  data.resize(bytes);
  disk_.store(key_, data);
}

}  // namespace anyattn::drivers::vulkan
