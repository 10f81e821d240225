#pragma once

#include <cstdlib>

namespace anyattn::tests {

// Returns whether scripts/lavapipe.py has provided a device. If so, a back end that does not start must fail its tests.
inline bool has_lavapipe() { return std::getenv("ANYATTN_HAS_LAVAPIPE") != nullptr; }

}  // namespace anyattn::tests
