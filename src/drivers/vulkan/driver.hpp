#pragma once

#include <anyattn/vulkan.h>

#include "drivers/vulkan/context.hpp"

namespace anyattn::drivers::vulkan {

std::unique_ptr<Driver> open(Context context);

// These functions wrap an engine's own objects. Neither takes ownership.
Adapter adapter_for(const anyattn_vulkan_engine& engine);
// `driver` is a Vulkan one, and outlives the result.
std::unique_ptr<Stream> stream_for(Driver& driver, VkCommandBuffer commands);

}  // namespace anyattn::drivers::vulkan
