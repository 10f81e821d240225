// Views of two-dimensional memory: the caller's, our own scratch, and what a matrix product reads.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/dtype.hpp"
#include "core/rounding.hpp"

namespace anyattn::cpu {

using core::DType;

inline constexpr int kCacheLineBytes = 64;
inline constexpr int kCacheLineFloats = kCacheLineBytes / sizeof(float);

// Any dtype and any strides, which count elements.
struct Matrix {
  std::byte* data;
  DType dtype;
  int rows;
  int columns;
  int64_t row_stride;
  int64_t column_stride;

  [[nodiscard]] bool is_dense_f32() const { return dtype == DType::f32 && column_stride == 1 && row_stride == columns; }
  [[nodiscard]] std::byte* at(int row, int column) const {
    return data + (row * row_stride + column * column_stride) * core::size_of(dtype);
  }
  [[nodiscard]] Matrix transposed() const { return {data, dtype, columns, rows, column_stride, row_stride}; }
  [[nodiscard]] Matrix slice(int first_row, int count) const {
    return {at(first_row, 0), dtype, count, columns, row_stride, column_stride};
  }
};

void fill_with_zeros(const Matrix& matrix);

// Keeps every bit, unless it must round to another dtype.
void copy_elements(const Matrix& from, const Matrix& to);

// Contiguous rows that may lie anywhere, as those of a paged cache do.
struct RowList {
  const std::byte* const* rows;
  int count;
  int columns;
  DType dtype;
};

// f32 scratch whose rows begin on cache lines and have room for whole vectors.
struct Tile {
  float* data;
  ptrdiff_t stride;

  // An odd number of cache lines, so that the rows of a column spread over all cache sets.
  static constexpr int stride_for(int columns) { return (divide_up(columns, kCacheLineFloats) | 1) * kCacheLineFloats; }

  [[nodiscard]] float* row(int index) const { return data + index * stride; }
  [[nodiscard]] Tile from(int first_row, int first_column) const { return {row(first_row) + first_column, stride}; }
  [[nodiscard]] Matrix matrix(int rows, int columns) const {
    return {reinterpret_cast<std::byte*>(data), DType::f32, rows, columns, stride, 1};
  }
};

// One side of a product, in the form that a Multiplier packed it. Its lines are the left side's rows or the right
// side's columns, and the product sums over its depth.
struct Factor {
  const std::byte* data;
  ptrdiff_t line_bytes;
  ptrdiff_t depth_bytes;

  [[nodiscard]] Factor from(int line, int depth) const {
    return {data + line * line_bytes + depth * depth_bytes, line_bytes, depth_bytes};
  }
};

}  // namespace anyattn::cpu
