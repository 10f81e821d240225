// These functions wrap an engine's own objects as a driver's.
#pragma once

#include "drivers/driver.hpp"

namespace anyattn::drivers::metal {

Adapter adopted_queue(void* command_queue);
Binding adopted_buffer(Driver& driver, void* buffer);
std::unique_ptr<Stream> adopted_encoder(Driver& driver, void* encoder);

}  // namespace anyattn::drivers::metal
