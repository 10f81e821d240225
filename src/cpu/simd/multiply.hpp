// Matrix products on the vector units. A block of the result stays in registers while elements of the left side are
// broadcast against rows of the right side, so the left side may have any strides.
#pragma once

#include <algorithm>
#include <array>
#include <utility>

#include "core/rounding.hpp"
#include "cpu/simd/convert.hpp"
#include "cpu/simd/vector.hpp"

HWY_BEFORE_NAMESPACE();
namespace anyattn::cpu::HWY_NAMESPACE {

// The sums, a row of the right side and one broadcast fill the 16 or 32 registers.
inline constexpr int kBlockRows = 6;
inline constexpr int kBlockVectors = HWY_REGISTERS >= 32 ? 4 : 2;

// Sums start from zero and join the result at the end, which keeps long accumulations accurate.
template <int kRows, int kVectors>
HWY_INLINE void multiply_block(Factor left, Factor right, int depth, Tile result, Update update) {
  Vectors<kRows * kVectors> sums;
  HWY_UNROLL(24)
  for (int index = 0; index < kRows * kVectors; ++index) sums[index] = zeros();

  const std::byte* left_column = left.data;
  const std::byte* right_row = right.data;
  HWY_ASSUME(depth > 0);
  HWY_UNROLL(2)
  for (int term = 0; term < depth; ++term, left_column += left.depth_bytes, right_row += right.depth_bytes) {
    Vectors<kVectors> operands;
    HWY_UNROLL(4)
    for (int vector = 0; vector < kVectors; ++vector) {
      operands[vector] = read(reinterpret_cast<const float*>(right_row) + ptrdiff_t{vector} * kLanes);
    }
    HWY_UNROLL(6)
    for (int row = 0; row < kRows; ++row) {
      const Vector element = splat(*reinterpret_cast<const float*>(left_column + row * left.line_bytes));
      HWY_UNROLL(4)
      for (int vector = 0; vector < kVectors; ++vector) {
        sums[row * kVectors + vector] = hn::MulAdd(element, operands[vector], sums[row * kVectors + vector]);
      }
    }
  }

  HWY_UNROLL(24)
  for (int index = 0; index < kRows * kVectors; ++index) {
    float* const target = result.row(index / kVectors) + ptrdiff_t{index % kVectors} * kLanes;
    const Vector sum = sums[index];
    write(update == Update::add ? hn::Add(sum, read(target)) : sum, target);
  }
}

// A panel of the right side stays in the first-level cache while the rows pass it. Blocks must fill the product.
template <int kRows, int kVectors>
void multiply_blocks(const Product& given) {
  const Product product = given;
  for (int column = 0; column < product.shape.columns; column += kVectors * kLanes) {
    for (int row = 0; row < product.shape.rows; row += kRows) {
      if (product.lookahead != nullptr)
        product.lookahead->fetch(divide_up(kRows * kVectors * kLanes, kCacheLineFloats));
      multiply_block<kRows, kVectors>(product.left.from(row, 0), product.right.from(column, 0), product.shape.depth,
                                      product.result.from(row, column), product.update);
    }
  }
}

template <int... kIndex>
constexpr auto list_blocks(std::integer_sequence<int, kIndex...> /*indices*/) {
  return std::array{multiply_blocks<kIndex / kBlockVectors + 1, kIndex % kBlockVectors + 1>...};
}

// Low blocks cannot hide the latency of their sums, so the last two share their rows evenly.
inline void multiply_panels(const Product& product, Range columns, int vectors) {
  static constexpr auto kBlocks = list_blocks(std::make_integer_sequence<int, kBlockRows * kBlockVectors>());
  const int rows = product.shape.rows;
  int done = 0;
  const auto take = [&](int blocks, int height) {
    if (blocks * height <= 0) return;
    kBlocks[(height - 1) * kBlockVectors + vectors - 1](product.part({done, done + blocks * height}, columns));
    done += blocks * height;
  };
  take(rows / kBlockRows - (rows % kBlockRows == 0 ? 0 : 1), kBlockRows);
  if (rows - done > kBlockRows) take(1, (rows - done) / 2);
  take(1, rows - done);
}

inline void multiply(const Product& product) {
  const int vectors = divide_up(product.shape.columns, kLanes);
  const int rest = vectors % kBlockVectors;
  const int whole = (vectors - rest) * kLanes;
  if (whole > 0) multiply_panels(product, {0, whole}, kBlockVectors);
  if (rest > 0) multiply_panels(product, {whole, product.shape.columns}, rest);
}

inline constexpr ptrdiff_t kFloatBytes = sizeof(float);

inline Factor left_in_place(const Matrix& source, std::byte* /*room*/) {
  return {source.data, source.row_stride * kFloatBytes, source.column_stride * kFloatBytes};
}

inline Factor right_in_place(const Matrix& source, std::byte* /*room*/) {
  return {source.data, kFloatBytes, source.row_stride * kFloatBytes};
}

inline Factor pack_right(const Matrix& source, int64_t rows, std::byte* room) {
  // A copy is aligned and spread over the cache, which repays it only when it is read often.
  constexpr int kRowsWorthACopy = 128;
  if (rows <= kRowsWorthACopy && source.is_dense_f32() && source.columns % kLanes == 0)
    return right_in_place(source, room);
  const Tile packed{reinterpret_cast<float*>(room), Tile::stride_for(source.columns)};
  load(source, packed);
  return {room, kFloatBytes, packed.stride * kFloatBytes};
}

inline void do_nothing() {}

inline constexpr Multiplier kVectorMultiplier{.key_step = kLanes,
                                              .forward_rows = 8 * kBlockRows,
                                              .backward_rows = 8 * kBlockRows,
                                              .edge_rows = 4 * kBlockRows,
                                              .unpacked_rows = 16,
                                              .left = left_in_place,

                                              .right_of_tile = right_in_place,
                                              .right = pack_right,
                                              .multiply = multiply,
                                              .begin = do_nothing,
                                              .end = do_nothing};

}  // namespace anyattn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
