// These checks apply to the formats and scales of k and v, in attention and in appending.
#pragma once

#include <cstdint>
#include <string_view>

#include "core/format.hpp"
#include "core/tensor_check.hpp"

namespace anyattn::core {

struct CheckedFormat {
  Format format;
  int64_t dim;  // This counts a row's elements.
};

// `named` is the value of the option `side`_format. The tensor is well formed, and its last axis is a row.
CheckedFormat checked_format(const NamedTensor& given, std::string_view side, int32_t named);

// Refuses blocks that begin at an odd address.
void require_block_address(const NamedTensor& given);

// Gives the number by which `scaled` is multiplied. It refuses a scale of either kind unless that tensor is e4m3.
double checked_scale(const NamedTensor& scaled, std::string_view side, double number, const NamedTensor& scales);

// The scales lie along `head`, and along `batch` too if they have two axes.
TensorLayout layout_of_scales(const NamedTensor& scales, int64_t batch, int64_t kv_heads);

}  // namespace anyattn::core
