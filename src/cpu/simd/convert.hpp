// These convert between the caller's tensors, of any dtype and strides, and f32 tiles.
#pragma once

#include <algorithm>
#include <array>
#include <limits>

#include "cpu/simd/vector.hpp"

HWY_BEFORE_NAMESPACE();
namespace anyattn::cpu::HWY_NAMESPACE {

inline constexpr bool kConvertsHalves = HWY_TARGET <= HWY_AVX2 || HWY_ARCH_ARM_A64;

enum class E4m3 : int8_t {};

using Words = hn::Rebind<int16_t, Floats>;
inline constexpr Words kWords;

// Takes as many f16 or bf16 as a Vector has lanes.
template <class Halves>
HWY_INLINE Vector widen(Halves halves) {
  const Vector values = hn::PromoteTo(kFloats, halves);
  if constexpr (hwy::IsSame<hn::TFromV<Halves>, hwy::float16_t>() && !kConvertsHalves) {
    // Highway's emulation reads infinities and NaNs as numbers of 2^16 and above.
    const Vector top_exponent = splat(std::numeric_limits<float>::infinity());
    return hn::Or(values, hn::IfThenElseZero(hn::Ge(hn::Abs(values), splat(0x1p16F)), top_exponent));
  }
  return values;
}

// An e4m3 whose exponent and fraction are moved to where f16 has them is 2^-8 of its value, even if it is subnormal.
// That leaves a copy of the sign in the exponent's top bit. Adding 1 to the code carries into that bit only for NaN, so
// the exclusive or clears it for a number and sets it for NaN.
template <class Tag>
HWY_INLINE auto read_e4m3_over_256(Tag words, const E4m3* from) {
  const auto codes = hn::LoadU(hn::Rebind<int8_t, Tag>(), reinterpret_cast<const int8_t*>(from));
  const auto moved = hn::ShiftLeft<7>(hn::PromoteTo(words, codes));
  const auto bits = hn::Xor(moved, hn::And(hn::Add(moved, hn::Set(words, 0x80)), hn::Set(words, 0x4000)));
  return hn::BitCast(hn::Rebind<hwy::float16_t, Tag>(), bits);
}

template <class Element>
HWY_INLINE Vector read_as_floats(const Element* from) {
  if constexpr (hwy::IsSame<Element, float>()) {
    return read(from);
  } else if constexpr (hwy::IsSame<Element, E4m3>()) {
    return hn::Mul(widen(read_e4m3_over_256(kWords, from)), splat(0x1p8F));
  } else {
    return widen(hn::LoadU(hn::Rebind<Element, Floats>(), from));
  }
}

template <class Element>
HWY_INLINE void write_rounded(Vector value, Element* to) {
  if constexpr (hwy::IsSame<Element, float>()) {
    write(value, to);
  } else {
    const hn::Rebind<Element, Floats> elements;
    hn::StoreU(hn::DemoteTo(elements, value), elements, to);
  }
}

// Reads up to a vector of elements at any stride, followed by zeros.
template <class Element>
Vector gather(const Element* from, int64_t stride, int count) {
  if constexpr (!hwy::IsSame<Element, E4m3>()) {
    if (stride == 1) {
      const auto elements = hn::LoadN(hn::Rebind<Element, Floats>(), from, count);
      if constexpr (hwy::IsSame<Element, float>()) {
        return elements;
      } else {
        return widen(elements);
      }
    }
  }
  std::array<Element, kLanes> elements{};
  for (int lane = 0; lane < std::min(count, kLanes); ++lane) elements[lane] = from[lane * stride];
  return read_as_floats(elements.data());
}

template <class Element>
void scatter(Vector value, Element* to, int64_t stride, int count) {
  std::array<Element, kLanes> elements;
  write_rounded(value, elements.data());
  for (int lane = 0; lane < std::min(count, kLanes); ++lane) to[lane * stride] = elements[lane];
}

template <class Element>
void load_by_rows(const Matrix from, Tile to) {
  const int whole = from.column_stride == 1 ? from.columns / kLanes * kLanes : 0;
  for (int row = 0; row < from.rows; ++row) {
    const Element* const source = reinterpret_cast<const Element*>(from.data) + row * from.row_stride;
    float* const target = to.row(row);
    HWY_UNROLL(4)
    for (int column = 0; column < whole; column += kLanes) write(read_as_floats(source + column), target + column);
    for (int column = whole; column < from.columns; column += kLanes) {
      write(gather(source + column * from.column_stride, from.column_stride, from.columns - column), target + column);
    }
  }
}

// Loads up to a square of a matrix whose columns are contiguous.
template <class Element>
HWY_INLINE void load_square(const Element* source, int64_t stride, int rows, int columns, Tile to) {
  Square square;
  HWY_UNROLL(16)
  for (int column = 0; column < kLanes; ++column) {
    const Element* const first = source + column * stride;
    square[column] = zeros();
    if (column < columns) square[column] = rows == kLanes ? read_as_floats(first) : gather(first, 1, rows);
  }
  transpose(square);
  HWY_UNROLL(16)
  for (int row = 0; row < kLanes; ++row) {
    if (row < rows) write(square[row], to.row(row));
  }
}

template <class Element>
void load_by_columns(const Matrix from, Tile to) {
  for (int column = 0; column < from.columns; column += kLanes) {
    const int columns = std::min(from.columns - column, kLanes);
    const Element* const source = reinterpret_cast<const Element*>(from.data) + column * from.column_stride;
    int row = 0;
    for (; columns == kLanes && row + kLanes <= from.rows; row += kLanes) {
      load_square(source + row, from.column_stride, kLanes, kLanes, to.from(row, column));
    }
    for (; row < from.rows; row += kLanes) {
      load_square(source + row, from.column_stride, std::min(from.rows - row, kLanes), columns, to.from(row, column));
    }
  }
}

template <class Element>
void load_elements(const Matrix& from, Tile to) {
  if (from.row_stride == 1 && from.column_stride != 1 && from.rows > 1) {
    load_by_columns<Element>(from, to);
  } else {
    load_by_rows<Element>(from, to);
  }
}

template <class Element>
void store_elements(Tile from, RowFactors factors, const Matrix to) {
  const int whole = to.column_stride == 1 ? to.columns / kLanes * kLanes : 0;
  for (int row = 0; row < to.rows; ++row) {
    const Vector factor = splat(factors.data[row * factors.stride]);
    const float* const source = from.row(row);
    Element* const target = reinterpret_cast<Element*>(to.data) + row * to.row_stride;
    HWY_UNROLL(4)
    for (int column = 0; column < whole; column += kLanes) {
      write_rounded(hn::Mul(read(source + column), factor), target + column);
    }
    for (int column = whole; column < to.columns; column += kLanes) {
      scatter(hn::Mul(read(source + column), factor), target + column * to.column_stride, to.column_stride,
              to.columns - column);
    }
  }
}

// Calls `visit` with a value of the dtype's element type.
template <class Visit>
HWY_INLINE void with_element(DType dtype, const Visit& visit) {
  switch (dtype) {
    case DType::f32: visit(float{}); break;
    case DType::f16: visit(hwy::float16_t{}); break;
    case DType::bf16: visit(hwy::bfloat16_t{}); break;
    case DType::e4m3: visit(E4m3{}); break;
    case DType::none:
    case DType::i32:
    case DType::i64:
    case DType::boolean:
    case DType::u8: unvalidated_dtype();
  }
}

inline void load(const Matrix& from, Tile to) {
  with_element(from.dtype, [&]<class Element>(Element) { load_elements<Element>(from, to); });
}

inline void store(Tile from, RowFactors factors, const Matrix& to) {
  with_element(to.dtype, [&]<class Element>(Element) {
    if constexpr (hwy::IsSame<Element, E4m3>()) {
      unvalidated_dtype();
    } else {
      store_elements<Element>(from, factors, to);
    }
  });
}

}  // namespace anyattn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
