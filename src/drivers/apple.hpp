#pragma once

#include <cstdint>
#include <string_view>

namespace anyattn::drivers {

// No API counts an Apple GPU's cores, but all give a name such as "Apple M3 Max". Each tier is sold with several
// counts, of which this gives a usual one. It gives 0 for any other GPU.
inline uint32_t cores_of_large_apple_gpu(std::string_view name) {
  if (!name.starts_with("Apple M")) return 0;
  if (name.find(" Ultra") != std::string_view::npos) return 64;
  if (name.find(" Max") != std::string_view::npos) return 32;
  return name.find(" Pro") != std::string_view::npos ? 16 : 0;
}

}  // namespace anyattn::drivers
