#pragma once

#include "drivers/vulkan/recording.hpp"

namespace anyattn::drivers::vulkan {

// A Batch is a command buffer of the driver's own, with its fence. It is used again and again.
class Batch {
 public:
  Batch(const Context& context, const Pipelines& pipelines);

  void begin();
  Recording& recording() { return recording_; }
  void submit() const;
  // Tells whether it has run, in which case it lets go of its buffers.
  bool finish(bool wait);

 private:
  const Context& context_;
  Owned<VkCommandPool> pool_;
  Owned<VkFence> fence_;
  VkCommandBuffer commands_;
  Recording recording_;
};

}  // namespace anyattn::drivers::vulkan
