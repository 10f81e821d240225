// No vendor's shader compiler is trusted until a family has given known answers on it.
#pragma once

#include <compare>
#include <memory>
#include <string>

#include "core/backend.hpp"

namespace anyattn::shader {

// These values chiefly decide which of a family's pipelines run. A test with the same values compiles few of its own.
struct Variant {
  core::Pass pass = core::Pass::forward;
  core::DType dtype = core::DType::f16;
  int head_dim = 64;  // It is a power of two from 32 to 256.

  auto operator<=>(const Variant&) const = default;
};

// A SelfTest runs a kernel on a device that tests nothing by itself. It returns what went wrong, or nothing.
using SelfTest = std::string (*)(const std::shared_ptr<core::Device>& device, const std::string& kernel,
                                 const Variant&);

}  // namespace anyattn::shader
