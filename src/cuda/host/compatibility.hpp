// These functions tell which of this build's code a GPU runs, and whether its driver can.
#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "core/error.hpp"
#include "cuda/architecture.hpp"

namespace anyattn::cuda {

// CUDA numbers version 12.8 as 12080.
inline std::string version_text(int version) { return fmt::format("{}.{}", version / 1000, version % 1000 / 10); }

inline std::string old_driver_text(int driver, int toolkit) {
  return fmt::format(
      "the driver supports CUDA {}, but anyattn was built with CUDA {}; update the driver, or build anyattn with an "
      "older toolkit",
      version_text(driver), version_text(toolkit));
}

// The build holds machine code for some architectures, and PTX for some.
struct Build {
  std::vector<int> binaries, ptx;
  int toolkit;
};

struct Code {
  int architecture;  // It is 0 if nothing suits the GPU.
  bool is_ptx;
};

// Chooses as the driver does. Machine code runs on later GPUs of its major version, but Jetson Orin shares none.
inline Code code_for(int compute_capability, const Build& build) {
  Code code{0, false};
  for (const int each : build.binaries) {
    const bool is_shared = each / 10 == compute_capability / 10 && each != kOrin && compute_capability != kOrin;
    if (each == compute_capability || (is_shared && each < compute_capability))
      code.architecture = std::max(code.architecture, each);
  }
  if (code.architecture != 0) return code;
  for (const int each : build.ptx) {
    if (each <= compute_capability) code = {std::max(code.architecture, each), true};
  }
  return code;
}

// Says why a GPU cannot be used, or gives nothing. A driver cannot compile the PTX of a newer toolkit.
inline std::string objection_to_gpu(int compute_capability, int driver, const Build& build) {
  const std::string kind = fmt::format("compute capability {}.{}", compute_capability / 10, compute_capability % 10);
  if (compute_capability < kTuring) return kind + " is below 7.5";
  const Code code = code_for(compute_capability, build);
  if (code.architecture == 0) {
    return fmt::format(
        "this build has no kernels for {}; build anyattn on this machine, or with {} in ANYATTN_CUDA_ARCHITECTURES",
        kind, compute_capability);
  }
  if (!code.is_ptx || driver >= build.toolkit) return {};
  return fmt::format("on {} the driver must compile the kernels, and {}", kind, old_driver_text(driver, build.toolkit));
}

}  // namespace anyattn::cuda
