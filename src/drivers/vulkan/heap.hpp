#pragma once

#include <compare>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <utility>
#include <vector>

#include "drivers/vulkan/api.hpp"

namespace anyattn::drivers::vulkan {

enum class Place : uint8_t { device, host, uniform };

// A Heap hands out a device's memory. A device may allow as few as 4096 allocations at a time, and what happens past
// its limit is undefined, so small buffers share blocks, and the blocks are counted. Calls, and releases of ranges,
// come one at a time.
class Heap {
 public:
  struct Range {
    VkDeviceMemory memory = VK_NULL_HANDLE;
    uint64_t offset = 0;
    std::byte* mapped = nullptr;  // It is null with Place::device.
  };

  Heap(VkPhysicalDevice physical, Owned<VkDevice> device, uint32_t most_allocations)
      : physical_(physical), device_(std::move(device)), most_allocations_(most_allocations) {}

  // The range is free again once the result is released, which may be after the heap has gone.
  std::shared_ptr<const Range> take(const VkMemoryRequirements& needs, Place place);

 private:
  class Block;
  struct Kind {
    Place place;
    uint32_t memory_type;

    auto operator<=>(const Kind&) const = default;
  };

  std::shared_ptr<Block> new_block(Kind kind, uint64_t bytes);

  VkPhysicalDevice physical_;
  Owned<VkDevice> device_;
  uint32_t most_allocations_;
  std::vector<std::weak_ptr<Block>> blocks_;       // Each lives as long as any of its ranges.
  std::map<Kind, std::shared_ptr<Block>> newest_;  // These are kept alive, so that a loop does not allocate.
};

}  // namespace anyattn::drivers::vulkan
