// These functions pass over the devices that cannot run the shaders.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "core/error.hpp"

namespace anyattn::drivers {

inline void require_of(const std::string& device, bool holds, const std::string& otherwise) {
  if (!holds) throw core::Error(ANYATTN_DEVICE_UNAVAILABLE, fmt::format("{} {}", device, otherwise));
}

// Old versions of Mesa's software device silently end a shader's loops after 65,535 iterations in all, which gives
// wrong results. Version 26 is the oldest that is known not to.
inline void refuse_old_lavapipe(const std::string& device, uint32_t vendor, uint32_t major_version) {
  constexpr uint32_t kLavapipeVendor = 0x10005;
  require_of(device, vendor != kLavapipeVendor || major_version >= 26, "is older than Mesa 26");
}

// `examine` gives a handle's adapter or device, or throws what it lacks. If none is left, this throws those reasons.
template <class Handle, class Examine>
auto usable(const std::vector<Handle>& handles, const Examine& examine, const char* if_none) {
  std::vector<decltype(examine(handles.front()))> kept;
  std::vector<std::string> reasons;
  for (const Handle& handle : handles) {
    try {
      kept.push_back(examine(handle));
    } catch (const core::Error& lack) {
      reasons.emplace_back(lack.what());
    }
  }
  if (!kept.empty()) return kept;
  throw core::Error(ANYATTN_DEVICE_UNAVAILABLE, reasons.empty() ? if_none : core::listed(reasons));
}

}  // namespace anyattn::drivers
