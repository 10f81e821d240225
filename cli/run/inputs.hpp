#pragma once

#include <anyattn/device.hpp>
#include <anyattn/options.hpp>
#include <anyattn/tensor.hpp>
#include <optional>
#include <vector>

#include "cli/console.hpp"
#include "cli/run/sources.hpp"

namespace anyattn::cli {

// The input operands, on the device.
struct Inputs {
  Operands operands;
  std::vector<Tensor> storage;
};

// `dtype`, if given, is what q, k, v and d_out are rounded to.
Inputs upload_inputs(const Sources& sources, const Device& device, std::optional<DType> dtype, Console& console);

}  // namespace anyattn::cli
