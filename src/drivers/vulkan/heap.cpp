#include "drivers/vulkan/heap.hpp"

#include <iterator>

#include "core/error.hpp"
#include "core/rounding.hpp"

namespace anyattn::drivers::vulkan {
namespace {

// Uniforms are small, and the device memory that the host can write to may be scarce.
uint64_t shared_block_bytes(Place place) { return place == Place::device ? 32 << 20 : 1 << 20; }

// A buffer that takes more than this fraction of a block gets an allocation to itself.
constexpr uint64_t kLeastBuffersPerBlock = 4;

uint32_t memory_type(VkPhysicalDevice physical, uint32_t allowed_types, Place place) {
  VkPhysicalDeviceMemoryProperties memory{};
  api().vkGetPhysicalDeviceMemoryProperties(physical, &memory);
  const VkMemoryPropertyFlags needed = place == Place::device
                                           ? VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT
                                           : VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | VK_MEMORY_PROPERTY_HOST_COHERENT_BIT;
  // The host reads uncached memory very slowly, and a dispatch would wait for uniforms that lie across the bus.
  const VkMemoryPropertyFlags wished =
      needed | (place == Place::host ? VK_MEMORY_PROPERTY_HOST_CACHED_BIT : VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT);
  for (const VkMemoryPropertyFlags flags : {wished, needed}) {
    for (uint32_t type = 0; type < memory.memoryTypeCount; ++type) {
      if ((allowed_types >> type & 1U) != 0 && (memory.memoryTypes[type].propertyFlags & flags) == flags) return type;
    }
  }
  throw core::Error(ANYATTN_DEVICE_ERROR, "the Vulkan device has no memory that a buffer can use");
}

}  // namespace

// A Block is one allocation, and knows which of its bytes are free.
class Heap::Block {
 public:
  Block(const Owned<VkDevice>& device, Kind of_kind, uint64_t bytes) : kind(of_kind), gaps_{{0, bytes}} {
    memory_ = create(
        device, api().vkAllocateMemory, api().vkFreeMemory,
        {.sType = VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_INFO, .allocationSize = bytes, .memoryTypeIndex = kind.memory_type},
        "allocating a buffer");
    if (kind.place == Place::device) return;
    check(api().vkMapMemory(device.get(), memory_.get(), 0, VK_WHOLE_SIZE, 0, &mapped_), "mapping a buffer");
  }

  // Returns the first range that fits, or null.
  static std::shared_ptr<const Range> take(const std::shared_ptr<Block>& block, const VkMemoryRequirements& needs) {
    for (auto gap = block->gaps_.begin(); gap != block->gaps_.end(); ++gap) {
      const uint64_t offset = round_up(gap->first, needs.alignment);
      if (offset + needs.size > gap->second) continue;
      auto* mapped = block->mapped_ == nullptr ? nullptr : static_cast<std::byte*>(block->mapped_) + offset;
      const auto lease = std::make_shared<Lease>(Range{block->memory_.get(), offset, mapped});
      Gaps taken{{gap->first, offset + needs.size}};
      lease->bytes = taken.extract(taken.begin());
      lease->block = block;
      auto rest = block->gaps_.extract(gap);
      rest.key() = offset + needs.size;
      if (rest.key() < rest.mapped()) block->gaps_.insert(std::move(rest));
      return {lease, &lease->range};
    }
    return nullptr;
  }

  const Kind kind;

 private:
  using Gaps = std::map<uint64_t, uint64_t>;  // This maps the start of each gap to its end.

  // It holds the node that its bytes will need as a gap, so that giving them back cannot fail.
  struct Lease {
    explicit Lease(Range given) : range(given) {}
    Lease(const Lease&) = delete;
    Lease& operator=(const Lease&) = delete;
    ~Lease() {
      if (block) block->give_back(std::move(bytes));
    }

    Range range;
    Gaps::node_type bytes;
    std::shared_ptr<Block> block;
  };

  void give_back(Gaps::node_type bytes) {
    const auto gap = gaps_.insert(std::move(bytes)).position;
    join_with_next(gap);
    if (gap != gaps_.begin()) join_with_next(std::prev(gap));
  }

  void join_with_next(Gaps::iterator gap) {
    const auto next = std::next(gap);
    if (next == gaps_.end() || next->first != gap->second) return;
    gap->second = next->second;
    gaps_.erase(next);
  }

  Owned<VkDeviceMemory> memory_;
  void* mapped_ = nullptr;
  Gaps gaps_;
};

std::shared_ptr<const Heap::Range> Heap::take(const VkMemoryRequirements& needs, Place place) {
  const Kind kind{place, memory_type(physical_, needs.memoryTypeBits, place)};
  std::erase_if(blocks_, [](const std::weak_ptr<Block>& block) { return block.expired(); });
  if (needs.size <= shared_block_bytes(place) / kLeastBuffersPerBlock) {
    for (const std::weak_ptr<Block>& each : blocks_) {
      const std::shared_ptr<Block> block = each.lock();
      if (block->kind != kind) continue;
      if (auto range = Block::take(block, needs)) return range;
    }
    try {
      const std::shared_ptr<Block> block = new_block(kind, shared_block_bytes(place));
      newest_[kind] = block;
      return Block::take(block, needs);
    } catch (const core::Error& error) {
      if (error.status() != ANYATTN_OUT_OF_MEMORY) throw;  // There may still be room for the buffer alone.
    }
  }
  return Block::take(new_block(kind, needs.size), needs);
}

std::shared_ptr<Heap::Block> Heap::new_block(Kind kind, uint64_t bytes) {
  if (blocks_.size() >= most_allocations_) {
    throw core::Error(ANYATTN_OUT_OF_MEMORY,
                      fmt::format("this Vulkan device allows only {} allocations at a time", most_allocations_));
  }
  auto block = std::make_shared<Block>(device_, kind, bytes);
  blocks_.push_back(block);
  return block;
}

}  // namespace anyattn::drivers::vulkan
