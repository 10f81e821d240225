#pragma once

#include <cstdint>
#include <string>

namespace anyattn::mock {

// Runs `kernel` once for each thread, and gives the first fault or nothing. A thread runs alone until it must wait, and
// odd groups take their threads backwards, so that a missing barrier changes the result.
std::string run_groups(void (*kernel)(), void* const* buffers, uint32_t groups, uint32_t threads);

}  // namespace anyattn::mock
