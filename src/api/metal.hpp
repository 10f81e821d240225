#pragma once

#include "core/backend.hpp"

namespace anyattn::api {

// Those that pass the self-test. Throws why, if there is none.
core::Devices metal_devices();

}  // namespace anyattn::api
