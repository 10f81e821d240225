#pragma once

#include "core/backend.hpp"

namespace anyattn::core {

// The device's first kernel that covers the problem, or the one named by `forced`. A refusal gives each one's reason.
const Kernel& choose_kernel(const Device& device, const Problem& problem, const char* forced);

}  // namespace anyattn::core
