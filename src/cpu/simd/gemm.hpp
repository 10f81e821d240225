// This is the GEMM for the vector units. Its microkernel keeps a block of C in registers, and broadcasts elements of A
// against rows of B, so A may have any strides and is never copied.
#pragma once

#include <algorithm>
#include <array>
#include <utility>

#include "core/rounding.hpp"
#include "cpu/simd/convert.hpp"
#include "cpu/simd/vector.hpp"

HWY_BEFORE_NAMESPACE();
namespace anyattn::cpu::HWY_NAMESPACE {

// The sums, a row of B and one broadcast fill the 16 or 32 registers.
inline constexpr int kMicrokernelRows = 6;
inline constexpr int kMicrokernelVectors = HWY_REGISTERS >= 32 ? 4 : 2;

// A narrow microkernel takes more rows, so as to have sums enough to hide their latency.
inline constexpr int kNarrowRows = 8;
constexpr int rows_for(int vectors) { return 2 * vectors <= kMicrokernelVectors ? kNarrowRows : kMicrokernelRows; }

template <int kRows, int kVectors>
HWY_INLINE void write_sums(const Vectors<kRows * kVectors>& sums, Tile c, Update update) {
  HWY_UNROLL(24)
  for (int index = 0; index < kRows * kVectors; ++index) {
    float* const target = c.row(index / kVectors) + ptrdiff_t{index % kVectors} * kLanes;
    write(update == Update::add ? hn::Add(sums[index], read(target)) : sums[index], target);
  }
}

// Sums start from zero and are added to C at the end, which keeps long accumulations accurate.
template <int kRows, int kVectors>
HWY_INLINE void microkernel(Panel a, Panel b, int depth, Tile c, Update update, Lines& ahead) {
  Vectors<kRows * kVectors> sums;
  HWY_UNROLL(24)
  for (int index = 0; index < kRows * kVectors; ++index) sums[index] = zeros();

  const std::byte* a_column = a.data;
  const std::byte* b_row = b.data;
  const auto take_step = [&]() HWY_ATTR {
    Vectors<kVectors> b_vectors;
    HWY_UNROLL(4)
    for (int vector = 0; vector < kVectors; ++vector) {
      b_vectors[vector] = read(reinterpret_cast<const float*>(b_row) + ptrdiff_t{vector} * kLanes);
    }
    HWY_UNROLL(8)
    for (int row = 0; row < kRows; ++row) {
      const Vector element = splat(*reinterpret_cast<const float*>(a_column + row * a.outer_bytes));
      HWY_UNROLL(4)
      for (int vector = 0; vector < kVectors; ++vector) {
        sums[row * kVectors + vector] = hn::MulAdd(element, b_vectors[vector], sums[row * kVectors + vector]);
      }
    }
    a_column += a.depth_bytes;
    b_row += b.depth_bytes;
  };
  // A line is prefetched with each step, for as long as there are any.
  int left = depth;
  HWY_UNROLL(1)
  for (; left > 0; --left) {
    if (ahead.is_empty()) break;
    ahead.fetch_one();
    take_step();
  }
  HWY_UNROLL(2)
  for (; left > 0; --left) take_step();

  write_sums<kRows, kVectors>(sums, c, update);
}

// A few columns of B stay in the first-level cache while the rows of A pass them. Whole microkernels must fill C.
template <int kRows, int kVectors>
void run_microkernels(const Gemm& given) {
  const Gemm gemm = given;
  Lines ahead{};
  for (int column = 0; column < gemm.shape.columns; column += kVectors * kLanes) {
    for (int row = 0; row < gemm.shape.rows; row += kRows) {
      if (ahead.is_empty() && gemm.prefetcher != nullptr) ahead = gemm.prefetcher->take();
      microkernel<kRows, kVectors>(gemm.a.from(row, 0), gemm.b.from(column, 0), gemm.shape.depth,
                                   gemm.c.from(row, column), gemm.update, ahead);
    }
  }
  if (gemm.prefetcher != nullptr) gemm.prefetcher->add(ahead);
}

// The places of microkernels with too many rows are never used.
template <int kRows, int kVectors>
inline constexpr auto kMicrokernel = run_microkernels<std::min(kRows, rows_for(kVectors)), kVectors>;

template <int... kIndex>
constexpr auto list_microkernels(std::integer_sequence<int, kIndex...> /*indices*/) {
  return std::array{kMicrokernel<kIndex / kMicrokernelVectors + 1, kIndex % kMicrokernelVectors + 1>...};
}

// A microkernel with few rows cannot hide the latency of its sums, so the last two divide their rows evenly.
inline void multiply_columns(const Gemm& gemm, Range columns, int vectors) {
  static constexpr auto kMicrokernels =
      list_microkernels(std::make_integer_sequence<int, kNarrowRows * kMicrokernelVectors>());
  const int rows = gemm.shape.rows;
  int done = 0;
  const auto take = [&](int blocks, int height) {
    if (blocks * height <= 0) return;
    kMicrokernels[(height - 1) * kMicrokernelVectors + vectors - 1](gemm.part({done, done + blocks * height}, columns));
    done += blocks * height;
  };
  const int most = rows_for(vectors);
  take(rows / most - (rows % most == 0 ? 0 : 1), most);
  if (rows - done > most) take(1, (rows - done) / 2);
  take(1, rows - done);
}

inline void multiply_at_once(const Gemm& gemm) {
  const int vectors = divide_up(gemm.shape.columns, kLanes);
  const int rest = vectors % kMicrokernelVectors;
  const int whole = (vectors - rest) * kLanes;
  if (whole > 0) multiply_columns(gemm, {0, whole}, kMicrokernelVectors);
  if (rest > 0) multiply_columns(gemm, {whole, gemm.shape.columns}, rest);
}

// Over a wide head, even a few columns of B would leave the first-level cache, so the depth goes in parts.
inline void multiply(const Gemm& gemm) {
  constexpr int kMostAtOnce = 256;
  constexpr int kPart = 128;
  const int depth = gemm.shape.depth;
  if (depth <= kMostAtOnce) {
    multiply_at_once(gemm);
    return;
  }
  for (int done = 0; done < depth; done += kPart) {
    const GemmShape shape{gemm.shape.rows, gemm.shape.columns, std::min(kPart, depth - done)};
    const Update update = done == 0 ? gemm.update : Update::add;
    multiply_at_once({gemm.a.from(0, done), gemm.b.from(0, done), shape, gemm.c, update, gemm.prefetcher});
  }
}

inline constexpr ptrdiff_t kFloatBytes = sizeof(float);

inline ptrdiff_t bytes_of_floats(int64_t count) { return static_cast<ptrdiff_t>(count) * kFloatBytes; }

inline Panel a_in_place(const Matrix& source, std::byte* /*buffer*/) {
  return {source.data, bytes_of_floats(source.row_stride), bytes_of_floats(source.column_stride)};
}

inline Panel b_in_place(const Matrix& source, std::byte* /*buffer*/) {
  return {source.data, kFloatBytes, bytes_of_floats(source.row_stride)};
}

inline Panel pack_kv(const Matrix& source, int64_t rows, std::byte* buffer) {
  // A copy is aligned and spread over the cache, which repays it only when it is read often.
  constexpr int kRowsWorthACopy = 128;
  if (rows <= kRowsWorthACopy && source.is_dense_f32() && source.columns % kLanes == 0)
    return b_in_place(source, buffer);
  const Tile panel{reinterpret_cast<float*>(buffer), Tile::stride_for(source.columns)};
  load(source, panel);
  return {buffer, kFloatBytes, panel.stride * kFloatBytes};
}

inline void do_nothing() {}

inline constexpr GemmRoutines kVectorGemm{.key_step = kLanes,
                                          .forward_rows = 8 * kMicrokernelRows,
                                          .backward_rows = 8 * kMicrokernelRows,
                                          .edge_rows = 4 * kMicrokernelRows,
                                          .decode_rows = 16,
                                          .packs_a = false,
                                          .pack_a = a_in_place,
                                          .pack_b = b_in_place,
                                          .pack_kv = pack_kv,
                                          .multiply = multiply,
                                          .begin = do_nothing,
                                          .end = do_nothing};

}  // namespace anyattn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
