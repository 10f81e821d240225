#pragma once

#include <map>
#include <mutex>

#include "drivers/disk_cache.hpp"
#include "drivers/vulkan/context.hpp"

namespace anyattn::drivers::vulkan {

// This holds the one layout that all programs use, and the pipelines compiled so far. Threads may share it.
class Pipelines {
 public:
  explicit Pipelines(const Context& context);

  void compile(const Pipeline& pipeline);
  [[nodiscard]] VkPipeline compiled(const Pipeline& pipeline) const;
  [[nodiscard]] VkDescriptorSetLayout set_layout() const { return set_layout_.get(); }
  [[nodiscard]] VkPipelineLayout layout() const { return layout_.get(); }

 private:
  struct Entry {
    std::mutex compiling;
    Owned<VkPipeline> handle;  // It never changes once it is set.
  };

  [[nodiscard]] Owned<VkPipeline> build(const Pipeline& pipeline);

  const Context& context_;
  DiskCache disk_{DiskCache::usual_folder()};
  Owned<VkDescriptorSetLayout> set_layout_;
  Owned<VkPipelineLayout> layout_;
  mutable std::mutex mutex_;
  std::map<Pipeline, Entry> entries_;
};

}  // namespace anyattn::drivers::vulkan
