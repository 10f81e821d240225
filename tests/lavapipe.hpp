#pragma once

#include <cstdlib>

namespace anyattn::tests {

// Whether scripts/lavapipe.py has provided a device. A back end that then does not start must fail its tests.
inline bool has_lavapipe() { return std::getenv("ANYATTN_HAS_LAVAPIPE") != nullptr; }

}  // namespace anyattn::tests
