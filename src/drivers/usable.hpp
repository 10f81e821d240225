#pragma once

#include <string>
#include <vector>

#include "core/error.hpp"
#include "drivers/driver.hpp"

namespace anyattn::drivers {

// `examine` gives a handle's adapter, or throws what it lacks. If none is left, this throws those reasons.
template <class Handle, class Examine>
std::vector<Adapter> usable_adapters(const std::vector<Handle>& handles, const Examine& examine, const char* if_none) {
  std::vector<Adapter> usable;
  std::vector<std::string> reasons;
  for (const Handle handle : handles) {
    try {
      usable.push_back(examine(handle));
    } catch (const core::Error& lack) {
      reasons.emplace_back(lack.what());
    }
  }
  if (!usable.empty()) return usable;
  throw core::Error(ANYATTN_DEVICE_UNAVAILABLE, reasons.empty() ? if_none : core::listed(reasons));
}

}  // namespace anyattn::drivers
