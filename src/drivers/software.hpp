#pragma once

#include <cstdint>

namespace anyattn::drivers {

// Old versions of Mesa's software device silently end a shader's loops after 65,535 iterations in all, which gives
// wrong results. This is the oldest that is known not to.
inline constexpr uint32_t kOldestLavapipe = 26;
inline constexpr uint32_t kLavapipeVendor = 0x10005;

}  // namespace anyattn::drivers
