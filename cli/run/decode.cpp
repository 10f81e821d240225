#include "cli/run/decode.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <span>
#include <utility>

#include "cli/failure.hpp"

namespace anyattn::cli {
namespace {

std::vector<std::byte> native_bytes(const StoredTensor& tensor) {
  const auto stored = std::as_bytes(std::span(tensor.data));
  std::vector<std::byte> bytes(stored.begin(), stored.end());
  const size_t size = tensor.element.bytes;
  for (size_t at = 0; tensor.big_endian && at < bytes.size(); at += size) {
    std::ranges::reverse(std::span(bytes).subspan(at, size));
  }
  return bytes;
}

// Some programs save every array as float64 or float32. A 16-bit float would have rounded a length.
int32_t whole_float_at(const StoredTensor& tensor, size_t index) {
  const uint64_t bits = tensor.bits(index);
  const double value = tensor.element.bytes == sizeof(double) ? std::bit_cast<double>(bits)
                                                              : std::bit_cast<float>(static_cast<uint32_t>(bits));
  if (value != std::floor(value)) refuse("it holds {:g}, which is not a whole number", value);
  if (std::abs(value) > std::numeric_limits<int32_t>::max()) refuse("it holds {:g}, which does not fit 32 bits", value);
  return static_cast<int32_t>(value);
}

int32_t integer_at(const StoredTensor& tensor, size_t index) {
  if (tensor.element.is_float()) return whole_float_at(tensor, index);
  const auto narrowed = [](auto value) {
    if (!std::in_range<int32_t>(value)) refuse("it holds {}, which does not fit 32 bits", value);
    return static_cast<int32_t>(value);
  };
  if (tensor.element.kind != Element::Kind::signed_integer) return narrowed(tensor.bits(index));
  const size_t unused = 64 - 8 * tensor.element.bytes;
  return narrowed(static_cast<int64_t>(tensor.bits(index) << unused) >> unused);
}

}  // namespace

void require_float(const Element& element) {
  if (!element.is_float()) refuse("it is {}, but must be a float", element.name());
}

DType float_dtype(const Element& element) {
  require_float(element);
  if (element.kind == Element::Kind::bfloat) return DType::bf16;
  return element.bytes == 2 ? DType::f16 : DType::f32;
}

std::vector<float> decode_f32(const StoredTensor& tensor, Overflow overflow) {
  std::vector<float> values(tensor.count());
  if (tensor.element.bytes != sizeof(double)) {
    convert(native_bytes(tensor).data(), float_dtype(tensor.element), values.data(), DType::f32, values.size());
    return values;
  }
  constexpr double kLargest = std::numeric_limits<float>::max();
  for (size_t index = 0; index < values.size(); ++index) {
    auto value = std::bit_cast<double>(tensor.bits(index));
    if (std::isfinite(value) && std::abs(value) > kLargest) {
      if (overflow == Overflow::refuse) refuse("it holds {:g}, which is too large for f32", value);
      value = std::copysign(kLargest, value);
    }
    values[index] = static_cast<float>(value);
  }
  return values;
}

std::vector<std::byte> decode_floats(const StoredTensor& tensor, DType dtype, Overflow overflow) {
  if (tensor.element == element_of(dtype)) return native_bytes(tensor);
  const std::vector<float> values = decode_f32(tensor, overflow);
  std::vector<std::byte> bytes(values.size() * size_of(dtype));
  convert(values.data(), DType::f32, bytes.data(), dtype, values.size());
  std::vector<float> rounded(values.size());
  convert(bytes.data(), dtype, rounded.data(), DType::f32, values.size());
  for (size_t index = 0; index < values.size(); ++index) {
    if (std::isinf(rounded[index]) && !std::isinf(values[index])) {
      refuse("it holds {:g}, which is too large for {}", values[index], name_of(dtype));
    }
  }
  return bytes;
}

std::vector<int32_t> decode_integers(const StoredTensor& tensor) {
  const bool is_wide_float = tensor.element.is_float() && tensor.element.bytes > 2;
  if (!is_wide_float && !tensor.element.is_integer()) refuse("it is {}, but must be an integer", tensor.element.name());
  std::vector<int32_t> values(tensor.count());
  for (size_t index = 0; index < values.size(); ++index) values[index] = integer_at(tensor, index);
  return values;
}

std::vector<std::byte> decode_booleans(const StoredTensor& tensor) {
  if (tensor.element.kind == Element::Kind::boolean) return native_bytes(tensor);
  const bool is_float = tensor.element.is_float();
  if (!is_float && !tensor.element.is_integer()) refuse("it is {}, but must be bool", tensor.element.name());
  const std::vector<float> floats = is_float ? decode_f32(tensor, Overflow::saturate) : std::vector<float>();
  std::vector<std::byte> bytes(tensor.count());
  for (size_t index = 0; index < bytes.size(); ++index) {
    const double value = is_float ? static_cast<double>(floats[index]) : integer_at(tensor, index);
    if (value != 0 && value != 1) refuse("it holds {:g}, but may hold only 0 (hidden) and 1 (visible)", value);
    bytes[index] = static_cast<std::byte>(value == 1);
  }
  return bytes;
}

}  // namespace anyattn::cli
