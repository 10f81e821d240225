#pragma once

#include <cstdint>

#include "testkit/case.hpp"

namespace anyattn::tests {

// Returns a valid call of any small size, with any options and strides. Its device-side lengths, offsets and page
// numbers are often out of range.
testkit::Case random_case(uint64_t seed);

}  // namespace anyattn::tests
