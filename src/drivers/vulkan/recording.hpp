#pragma once

#include <vector>

#include "drivers/vulkan/pipelines.hpp"

namespace anyattn::drivers::vulkan {

// A Recording writes dispatches to a command buffer, and holds all that they need for as long as it may be submitted.
class Recording final : public Stream {
 public:
  Recording(const Context& context, const Pipelines& pipelines, VkCommandBuffer commands)
      : context_(context), pipelines_(pipelines), commands_(commands) {}

  void record(const Command& command) override;
  // Orders what follows, in these stages, behind all earlier dispatches and copies on the queue.
  void order_before(VkPipelineStageFlags stages, VkAccessFlags accesses) const;
  // Adds a barrier for another dispatch or copy, and returns the command buffer.
  [[nodiscard]] VkCommandBuffer next_command() const;

  // Lets go of the buffers, and makes room for new commands. The command buffer must have run for the last time.
  void clear();

 private:
  static constexpr uint32_t kSetsPerPage = 32;

  struct Page {
    Page(const Context& context, VkDescriptorSetLayout layout);

    Buffer uniforms;
    Owned<VkDescriptorPool> pool;
    std::array<VkDescriptorSet, kSetsPerPage> sets{};
  };

  VkDescriptorSet describe(const Command& command);

  const Context& context_;
  const Pipelines& pipelines_;
  VkCommandBuffer commands_;
  std::vector<Page> pages_;
  uint32_t used_sets_ = 0;
  std::vector<Memory> kept_;
};

}  // namespace anyattn::drivers::vulkan
