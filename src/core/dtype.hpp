#pragma once

#include <anyattn/anyattn.h>

#include <cstddef>
#include <cstdint>

namespace anyattn::core {

enum class DType : uint8_t {
  none = ANYATTN_NONE,
  f32 = ANYATTN_F32,
  f16 = ANYATTN_F16,
  bf16 = ANYATTN_BF16,
  i32 = ANYATTN_I32,
  i64 = ANYATTN_I64,
  boolean = ANYATTN_BOOL,
  e4m3 = ANYATTN_E4M3,
  u8 = ANYATTN_U8,
};

// Unknown values give DType::none.
constexpr DType dtype_from_c(int32_t value) {
  return value > ANYATTN_NONE && value <= ANYATTN_U8 ? static_cast<DType>(value) : DType::none;
}

constexpr int size_of(DType dtype) {
  switch (dtype) {
    case DType::i64: return 8;
    case DType::f32:
    case DType::i32: return 4;
    case DType::f16:
    case DType::bf16: return 2;
    case DType::boolean:
    case DType::e4m3:
    case DType::u8: return 1;
    case DType::none: break;
  }
  return 0;
}

constexpr bool is_float(DType dtype) { return dtype == DType::f32 || dtype == DType::f16 || dtype == DType::bf16; }

const char* name_of(DType dtype);

// These reach element `index` of an f32, f16, bf16 or e4m3 host array. Stores round to nearest even.
float load_float(const void* array, DType dtype, ptrdiff_t index);
void store_float(void* array, DType dtype, ptrdiff_t index, float value);

}  // namespace anyattn::core
