#pragma once

#include "core/backend.hpp"

namespace anyattn::api {

// Gives the devices that pass the self-test, or throws the reason why there is none.
core::Devices metal_devices();

}  // namespace anyattn::api
