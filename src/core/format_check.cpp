#include "core/format_check.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

#include "core/error.hpp"

namespace anyattn::core {
namespace {

Format block_format(std::string_view side, int32_t named) {
  if (named == ANYATTN_Q8_0) return Format::q8_0;
  if (named != ANYATTN_Q4_0) refuse("{}_format is {}, which is not q8_0 or q4_0", side, named);
  return Format::q4_0;
}

void require_whole_blocks(const NamedTensor& given, const FormatTraits& traits) {
  const auto shape = given.shape();
  const auto strides = given.strides();
  if (shape.back() % traits.block_bytes != 0) {
    refuse("{} has rows of {} bytes, but a {} row is whole blocks of {}", given.name, shape.back(), traits.name,
           traits.block_bytes);
  }
  if (std::ranges::count(shape, 0) > 0) return;
  bool fits = strides.back() == 1;
  for (size_t axis = 0; axis + 1 < shape.size(); ++axis) fits &= shape[axis] == 1 || strides[axis] % 2 == 0;
  if (!fits) {
    refuse("{} has strides {}, but a {} row's bytes must be contiguous, and begin at an even address", given.name,
           shape_text(strides), traits.name);
  }
}

}  // namespace

CheckedFormat checked_format(const NamedTensor& given, std::string_view side, int32_t named) {
  const int64_t columns = given.shape().back();
  if (named == ANYATTN_BY_DTYPE) {
    if (given.dtype() == DType::u8) refuse("{} is u8, but {}_format does not say q8_0 or q4_0", given.name, side);
    require_dtype(given, {DType::f32, DType::f16, DType::bf16, DType::e4m3});
    return {std::ranges::find(kFormats, given.dtype(), &FormatTraits::stored_as)->format, columns};
  }
  const FormatTraits& traits = traits_of(block_format(side, named));
  require_dtype(given, {DType::u8}, fmt::format(", since {}_format is {}", side, traits.name));
  require_whole_blocks(given, traits);
  return {traits.format, traits.elements_in(columns)};
}

void require_block_address(const NamedTensor& given) {
  if (given.dtype() == DType::u8 && std::ranges::count(given.shape(), 0) == 0 && !given.buffer().aligned_to(2))
    refuse("{} holds blocks, but its address is not a multiple of 2 bytes", given.name);
}

double checked_scale(const NamedTensor& scaled, std::string_view side, double number, const NamedTensor& scales) {
  if (number == 0 && !scales.present()) return 1;
  if (scaled.dtype() != DType::e4m3) {
    refuse("{}_scale{} is given, but {} is {}, and only e4m3 has a scale", side, number == 0 ? "s" : "", scaled.name,
           scaled.present() ? name_of(scaled.dtype()) : "absent");
  }
  if (number == 0) return 1;
  if (scales.present()) refuse("{}_scale is {}, but {} is given too", side, number, scales.name);
  if (std::isnan(number) || number < std::numeric_limits<float>::min() || number > std::numeric_limits<float>::max())
    refuse("{}_scale is {}, but must be a positive, finite f32", side, number);
  return number;
}

TensorLayout layout_of_scales(const NamedTensor& scales, int64_t batch, int64_t kv_heads) {
  constexpr AxisOrder kPerHead{std::span(kAxes).subspan(1, 1), "KV heads"};
  constexpr AxisOrder kPerSequenceAndHead{std::span(kAxes).first(2), "batch, KV heads"};
  return bound_tensor(scales, scales.tensor.rank > 1 ? kPerSequenceAndHead : kPerHead,
                      {.batch = batch, .head = kv_heads}, "the batch and the KV heads", {DType::f32})
      .layout;
}

}  // namespace anyattn::core
