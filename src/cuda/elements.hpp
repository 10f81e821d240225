// This file has the element types for which kernels are compiled, and the one place that picks among them at run time.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <type_traits>

#include "core/format.hpp"

namespace anyattn::cuda {

// These only hold bits. The toolkit's half types would double the time that a kernel takes to compile.
struct F16 {
  uint16_t bits;
};
struct BF16 {
  uint16_t bits;
};
struct E4M3 {
  uint8_t bits;
};
using F32 = float;

template <class T>
inline constexpr bool kIsF32 = std::is_same_v<T, F32>;
template <class T>
inline constexpr bool kIsF16 = std::is_same_v<T, F16>;

// Gives the format in which k and v are plain arrays of that element.
constexpr core::Format format_of(F32 /*element*/) { return core::Format::f32; }
constexpr core::Format format_of(F16 /*element*/) { return core::Format::f16; }
constexpr core::Format format_of(BF16 /*element*/) { return core::Format::bf16; }

// Returns visit(T{}), where T is the element type of a compute type.
template <class Visit>
decltype(auto) with_element(core::DType compute_type, const Visit& visit) {
  switch (compute_type) {
    case core::DType::f32: return visit(F32{});
    case core::DType::f16: return visit(F16{});
    case core::DType::bf16: return visit(BF16{});
    case core::DType::none:
    case core::DType::i32:
    case core::DType::i64:
    case core::DType::boolean:
    case core::DType::e4m3:
    case core::DType::u8: break;
  }
  throw std::logic_error("CUDA has no kernels for this compute type");
}

}  // namespace anyattn::cuda
