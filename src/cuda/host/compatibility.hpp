// These functions tell which GPUs and drivers can run this build's kernels.
#pragma once

#include <string>

#include "core/error.hpp"

namespace anyattn::cuda {

// CUDA numbers version 12.8 as 12080.
inline std::string version_text(int version) { return fmt::format("{}.{}", version / 1000, version % 1000 / 10); }

inline std::string old_driver_text(int driver, int toolkit) {
  return fmt::format(
      "the driver supports CUDA {}, but anyattn was built with CUDA {}; update the driver, or build anyattn with an "
      "older toolkit",
      version_text(driver), version_text(toolkit));
}

// Says why a GPU cannot be used, or gives nothing. The library holds binaries for 8.x and 9.0, but Jetson Orin, at 8.7,
// runs only those made for itself. Any other GPU needs the driver to compile PTX, which it cannot do for a newer
// toolkit.
inline std::string objection_to_gpu(int compute_capability, int driver, int toolkit) {
  const std::string kind = fmt::format("compute capability {}.{}", compute_capability / 10, compute_capability % 10);
  if (compute_capability < 80) return kind + " is below 8.0";
  const bool has_binaries = compute_capability <= 90 && compute_capability != 87;
  if (has_binaries || driver >= toolkit) return {};
  return fmt::format("on {} the driver must compile the kernels, and {}", kind, old_driver_text(driver, toolkit));
}

}  // namespace anyattn::cuda
