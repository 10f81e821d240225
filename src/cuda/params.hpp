// What the host hands to a kernel. Strides count elements, and an absent operand has null data.
#pragma once

#include <cstdint>

#include "core/dtype.hpp"

namespace anyattn::cuda {

// The two sides of the score matrix.
enum class Side : uint8_t { queries, keys };

// Every row is contiguous and begins on a multiple of 16 bytes; staging makes it so, except for a cache.
struct Matrix {
  void* data;
  int64_t batch, head, row;
};

// A cache is never staged. Where its rows are not aligned vectors, some kernels can read them as this describes.
struct UnalignedRows {
  int64_t column_stride;
  int columns;    // 0: the rows are aligned vectors
  bool in_words;  // they are contiguous, and aligned to 4 bytes
};

// Any strides, read or written element by element.
struct Strided {
  void* data;
  int64_t batch, head, row, column;
  core::DType dtype;
};

struct Integers {
  const int* data;
  int64_t stride;
};

// What the mask and the bias leave of each cell of a coarse grid over the scores, one byte a cell. A row of cells has
// a bounded length, which keeps the grid linear in size.
struct Cells {
  static constexpr int kRows = 64;
  static constexpr int kMostInRow = 1024;
  static constexpr uint8_t kSomeVisible = 1;
  static constexpr uint8_t kSomeMasked = 2;

  uint8_t* data;
  int64_t batch, head, row, column;  // strides; 0 where both operands broadcast
  int log2_keys;                     // a cell's width
};

// A row's -lse / scale and -delta, each as a sum of bf16 numbers, for the tensor cores to add to its products.
struct alignas(16) TermRecord {
  uint32_t lse[2], delta[2];  // NOLINT(modernize-avoid-c-arrays): kernels index them
};

// A row with a coarse lse subtracts this lse from its scores, and then the logarithm of their sum. Other rows have
// zeros.
struct alignas(8) RowShift {
  float lse, log_sum;
};

// Backward's lse and delta for each query row. Each sequence begins a tile, and is padded with rows that weigh nothing.
struct RowTerms {
  static constexpr int kLog2TileOfSums = 4;  // where DqSums follow this order
  static constexpr int kLog2Vector = 2;      // otherwise

  float* lse;           // +inf where no key is visible, so that every probability is 0; -0 with a RowShift
  float* delta;         // d_out . out - d_lse
  TermRecord* records;  // the same again, if a kernel wants them so
  RowShift* shifts;     // null where no lse can be coarse
  int64_t length;       // per head
  int log2_tile;
};

// dq in f32, to which every tile of keys adds. Rows are in RowTerms' order, and each 16 x 8 block lies as a warp
// holds it. No columns: dq is made another way.
struct DqSums {
  static constexpr int kColumnStep = 64;  // `columns` is a multiple of it

  float* data;
  int columns;
};

// Within a block of DqSums: one register of every lane, then the next, which suits scalar atomics; or one lane's four
// registers, then the next lane's, which suits vector stores.
enum class SumOrder : uint8_t { by_register, by_lane };

// Divides numbers below 2^31 with a multiply and a shift. A division takes some forty dependent instructions, which
// shows in the time of a small problem.
struct Divisor {
  uint32_t value;
  uint32_t multiplier;
  uint32_t shift;
};

// The order in which a grid visits tiles. Planes (heads of batch entries) go one after another, so that the blocks at
// work share their operands in the L2 cache. Only the last few, the tail, go side by side, longest tiles first, so
// that all blocks end together.
struct Schedule {
  int count;      // of all tiles
  Divisor tiles;  // per plane; for a packed batch, slots over all its sequences
  Divisor heads;
  int first_tail_plane;
  Divisor tail_planes;
  bool last_tile_first;
};

// Null table: k and v are not paged.
struct Pages {
  Strided table;
  Divisor size;
  int count;
};

// What the prologue found, as 0 or 1. Where it has not looked, the pointer is null and the kernels look for themselves.
struct BadIndices {
  int* offsets;
  int* pages;  // for each batch entry
};

struct BiasExtent {
  int batch, heads, queries, keys;
};

struct Params {
  Matrix q, k, v, out, d_out, dq, dk, dv;
  Strided lse, d_lse, mask, bias, dbias, alibi_slopes, sinks, dsinks;
  Integers q_lengths, kv_lengths, q_offsets, cu_seqlens_q, cu_seqlens_k;
  Pages pages;
  BadIndices bad;
  Cells cells;
  RowTerms row_terms;

  int batch, heads, kv_heads, q_len, kv_len;
  // Heads of q for each head of k. Backward may cut each group into parts, whose dk and dv are summed afterwards.
  Divisor group_size, group_parts;
  int part_size;
  int head_dim, value_dim;  // rounded up to whole 16-byte vectors
  int window_left, window_right, q_offset;
  bool has_q_offset;
  bool has_device_lengths;  // any of the Integers, or of BadIndices
  bool f32_results;         // out, or dk and dv, although k and v are 16-bit
  bool bias_in_pairs;       // two neighbouring keys' biases, from an even key, can be loaded at once

  float scale, softcap, softcap_factor;
  // Kept weights take as much of dropout_scale as f16 can hold before they are rounded, or small ones would underflow;
  // the sums take the rest.
  float dropout_scale, dropout_weight_scale, dropout_sum_scale;
  uint32_t dropout_threshold;
  uint64_t seed;
  const uint64_t* device_seed;
  UnalignedRows unaligned_k, unaligned_v;
};

}  // namespace anyattn::cuda
