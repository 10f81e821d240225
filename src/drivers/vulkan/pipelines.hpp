#pragma once

#include <map>

#include "drivers/vulkan/context.hpp"

namespace anyattn::drivers::vulkan {

// The one layout that all programs share, and the pipelines compiled so far.
class Pipelines {
 public:
  explicit Pipelines(const Context& context);

  void compile(const Pipeline& pipeline);
  [[nodiscard]] VkPipeline compiled(const Pipeline& pipeline) const { return compiled_.at(pipeline).get(); }
  [[nodiscard]] VkDescriptorSetLayout set_layout() const { return set_layout_.get(); }
  [[nodiscard]] VkPipelineLayout layout() const { return layout_.get(); }

 private:
  const Context& context_;
  Owned<VkDescriptorSetLayout> set_layout_;
  Owned<VkPipelineLayout> layout_;
  std::map<Pipeline, Owned<VkPipeline>> compiled_;
};

}  // namespace anyattn::drivers::vulkan
