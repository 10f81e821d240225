#pragma once

#include "core/backend.hpp"

namespace anyattn::cuda {

core::Devices devices();

}  // namespace anyattn::cuda
