#pragma once

#include "drivers/webgpu/context.hpp"

namespace anyattn::drivers::webgpu {

std::unique_ptr<Driver> open(const Api& api, Owned<WGPUDevice> device);

}  // namespace anyattn::drivers::webgpu
