#pragma once

#include "drivers/vulkan/context.hpp"

namespace anyattn::drivers::vulkan {

std::unique_ptr<Driver> open(Context context);

}  // namespace anyattn::drivers::vulkan
