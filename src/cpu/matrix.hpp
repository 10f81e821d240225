// These are views of two-dimensional memory: the caller's tensors, our own scratch, and the operands of a GEMM.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstdlib>

#include "core/dtype.hpp"
#include "core/format.hpp"
#include "core/rounding.hpp"

namespace anyattn::cpu {

using core::DType;

inline constexpr int kCacheLineBytes = 64;
inline constexpr int kCacheLineFloats = kCacheLineBytes / sizeof(float);

// A switch on a dtype ends here for those that validation refuses. It cannot throw, since it may be on a pool thread.
[[noreturn]] inline void unvalidated_dtype() { std::abort(); }

// A matrix may have any dtype and any strides, which count elements.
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

// Each of these rows is contiguous, but they may lie anywhere, as those of a paged cache do.
struct RowList {
  const std::byte* const* rows;
  int count;
  int columns;  // These are elements, also where the rows hold blocks.
  core::Format format;
};

// A tile is f32 scratch whose rows begin on cache lines and are padded to whole vectors.
struct Tile {
  float* data;
  ptrdiff_t stride;

  // Gives an odd number of cache lines, so that the rows of a column spread over all cache sets.
  static constexpr int stride_for(int columns) { return (divide_up(columns, kCacheLineFloats) | 1) * kCacheLineFloats; }

  [[nodiscard]] float* row(int index) const { return data + index * stride; }
  [[nodiscard]] Tile from(int first_row, int first_column) const { return {row(first_row) + first_column, stride}; }
  [[nodiscard]] Matrix matrix(int rows, int columns) const {
    return {reinterpret_cast<std::byte*>(data), DType::f32, rows, columns, stride, 1};
  }
};

// A panel is the A or B of a GEMM, packed as its microkernel reads it. The GEMM sums over the depth, and the outer axis
// is the other one: A's rows, or B's columns.
struct Panel {
  const std::byte* data;
  ptrdiff_t outer_bytes;
  ptrdiff_t depth_bytes;

  [[nodiscard]] Panel from(int outer, int depth) const {
    return {data + outer * outer_bytes + depth * depth_bytes, outer_bytes, depth_bytes};
  }
};

}  // namespace anyattn::cpu
