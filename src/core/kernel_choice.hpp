#pragma once

#include <string>

#include "core/backend.hpp"

namespace anyattn::core {

// Says which pass, format or features of the problem lie outside `support`. The answer is empty if none does.
std::string unsupported_part(const Support& support, const Problem& problem);

// Gives the device's first kernel that covers the problem, or the one named by `forced`. A refusal gives each one's
// reason.
const Kernel& choose_kernel(const Device& device, const Problem& problem, const char* forced);

}  // namespace anyattn::core
