#pragma once

#include "drivers/metal/objects.hpp"

namespace anyattn::drivers::metal {

std::unique_ptr<Driver> open(Owned<MTL::CommandQueue> queue);

}  // namespace anyattn::drivers::metal
