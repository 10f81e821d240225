// These functions wrap an engine's own objects as a driver's.
#pragma once

#include <anyattn/webgpu.h>

#include "drivers/driver.hpp"

namespace anyattn::drivers::webgpu {

Adapter adopted_device(const anyattn_webgpu_engine& engine);
Binding adopted_buffer(Driver& driver, WGPUBufferImpl* buffer);

}  // namespace anyattn::drivers::webgpu
