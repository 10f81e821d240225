#pragma once

#include <cstdint>
#include <span>
#include <string>

#include "drivers/disk_cache.hpp"
#include "drivers/vulkan/context.hpp"

namespace anyattn::drivers::vulkan {

// This is a VkPipelineCache for one pipeline alone, with what an earlier process left for it. So a process reads only
// what it needs, and never writes over what another has added.
class StoredPipeline {
 public:
  // `code` is the module as the device gets it.
  StoredPipeline(const Context& context, DiskCache& disk, const Pipeline& pipeline, std::span<const uint32_t> code);

  // It is null if the device could not make one.
  [[nodiscard]] VkPipelineCache cache() const { return cache_.get(); }

  // Stores what compiling has added.
  void save() const;

 private:
  const Context& context_;
  DiskCache& disk_;
  std::string key_;
  size_t loaded_bytes_ = 0;
  Owned<VkPipelineCache> cache_;
};

}  // namespace anyattn::drivers::vulkan
