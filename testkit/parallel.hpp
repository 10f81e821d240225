#pragma once

#include <anyattn/device.hpp>
#include <cstdint>
#include <functional>

namespace anyattn::testkit {

// Counts the cores that the process may use.
int cores();

// Tells whether plans that are made on many threads compile side by side. A software device compiles one at a time.
bool compiles_in_parallel(const Device& device);

// Calls body(0) to body(count - 1), starting them in order, on this thread and any idle cores. Loops may nest.
// The first exception ends the loop and is rethrown.
void parallel_for(int64_t count, const std::function<void(int64_t)>& body);

}  // namespace anyattn::testkit
