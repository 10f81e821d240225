#include "core/dtype.hpp"

#include <bit>
#include <stdexcept>

#include "rules/formats.h"

namespace anyattn::core {
namespace {

constexpr uint32_t kF32Infinity = 0x7f800000U;

float widen_f16(uint32_t bits) {
  const uint32_t sign = (bits & 0x8000U) << 16U;
  const uint32_t magnitude = bits & 0x7fffU;
  if (magnitude >= 0x7c00U) return std::bit_cast<float>(sign | kF32Infinity | (magnitude << 13U));
  if (magnitude >= 0x0400U) return std::bit_cast<float>(sign | ((magnitude << 13U) + (112U << 23U)));
  return std::bit_cast<float>(sign | std::bit_cast<uint32_t>(static_cast<float>(magnitude) * 0x1p-24F));
}

uint32_t rounded_shift(uint32_t bits, uint32_t shift) {
  return (bits + (1U << (shift - 1U)) - 1U + ((bits >> shift) & 1U)) >> shift;
}

uint32_t narrow_to_f16(float value) {
  const uint32_t sign = (std::bit_cast<uint32_t>(value) >> 16U) & 0x8000U;
  const uint32_t magnitude = std::bit_cast<uint32_t>(value) & 0x7fffffffU;
  if (magnitude > kF32Infinity) return sign | 0x7e00U;
  if (magnitude >= std::bit_cast<uint32_t>(65520.0F)) return sign | 0x7c00U;
  if (magnitude >= std::bit_cast<uint32_t>(0x1p-14F)) return sign | rounded_shift(magnitude - (112U << 23U), 13);
  // Floats just above one half are 2^-24 apart, as subnormal halves are, so this addition does the rounding.
  return sign | (std::bit_cast<uint32_t>(std::bit_cast<float>(magnitude) + 0.5F) - std::bit_cast<uint32_t>(0.5F));
}

uint32_t narrow_to_bf16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  return (bits & 0x7fffffffU) > kF32Infinity ? (bits >> 16U) | 0x40U : rounded_shift(bits, 16);
}

}  // namespace

const char* name_of(DType dtype) {
  switch (dtype) {
    case DType::f32: return "f32";
    case DType::f16: return "f16";
    case DType::bf16: return "bf16";
    case DType::i32: return "i32";
    case DType::i64: return "i64";
    case DType::boolean: return "bool";
    case DType::e4m3: return "e4m3";
    case DType::u8: return "u8";
    case DType::none: break;
  }
  return "none";
}

float load_float(const void* array, DType dtype, ptrdiff_t index) {
  const auto* halves = static_cast<const uint16_t*>(array);
  if (dtype == DType::f32) return static_cast<const float*>(array)[index];
  if (dtype == DType::f16) return widen_f16(halves[index]);
  if (dtype == DType::bf16) return std::bit_cast<float>(uint32_t{halves[index]} << 16U);
  if (dtype == DType::e4m3) return rules::widen_e4m3(static_cast<const uint8_t*>(array)[index]);
  throw std::logic_error("only f32, f16, bf16 and e4m3 can be loaded as floats");
}

void store_float(void* array, DType dtype, ptrdiff_t index, float value) {
  if (dtype == DType::f32) {
    static_cast<float*>(array)[index] = value;
  } else if (dtype == DType::f16 || dtype == DType::bf16) {
    const uint32_t bits = dtype == DType::f16 ? narrow_to_f16(value) : narrow_to_bf16(value);
    static_cast<uint16_t*>(array)[index] = static_cast<uint16_t>(bits);
  } else if (dtype == DType::e4m3) {
    static_cast<uint8_t*>(array)[index] = static_cast<uint8_t>(rules::narrow_to_e4m3(value));
  } else {
    throw std::logic_error("floats can be stored only as f32, f16, bf16 or e4m3");
  }
}

}  // namespace anyattn::core
