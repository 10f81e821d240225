// Which GPUs and drivers can run this build's kernels.
#pragma once

#include <string>

#include "core/error.hpp"

namespace anyattn::cuda {

// CUDA numbers version 12.8 as 12080.
inline std::string version_text(int version) { return core::text(version / 1000, ".", version % 1000 / 10); }

inline std::string old_driver_text(int driver, int toolkit) {
  return core::text("the driver supports CUDA ", version_text(driver), ", but anyattn was built with CUDA ",
                    version_text(toolkit), "; update the driver, or build anyattn with an older toolkit");
}

// Says why a GPU cannot be used, or gives nothing. The library holds binaries for 8.x and 9.0, but Jetson Orin, at 8.7,
// runs only those made for itself. Any other GPU needs the driver to compile PTX, which it cannot do for a newer
// toolkit.
inline std::string objection_to_gpu(int compute_capability, int driver, int toolkit) {
  const std::string kind = core::text("compute capability ", compute_capability / 10, ".", compute_capability % 10);
  if (compute_capability < 80) return kind + " is below 8.0";
  const bool has_binaries = compute_capability <= 90 && compute_capability != 87;
  if (has_binaries || driver >= toolkit) return {};
  return core::text("on ", kind, " the driver must compile the kernels, and ", old_driver_text(driver, toolkit));
}

}  // namespace anyattn::cuda
