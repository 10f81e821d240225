// The host hands these arguments to a kernel. Strides count elements, and an absent operand has null data.
#pragma once

#include <cstdint>

#include "core/dtype.hpp"
#include "rules/visibility.h"

namespace anyattn::cuda {

// These are the two sides of the score matrix.
enum class Side : uint8_t { queries, keys };

// Every row is contiguous and begins on a multiple of 16 bytes; staging makes it so, except for a cache.
struct Matrix {
  void* data;
  int64_t batch, head, row;
};

// A cache is never staged. Where its rows are not aligned vectors, some kernels can read them as this describes.
struct UnalignedRows {
  int64_t column_stride;
  int columns;    // It is 0 if the rows are aligned vectors.
  bool in_words;  // The rows are contiguous, and aligned to 4 bytes.
};

// This tensor may have any strides, and is read or written element by element.
struct Strided {
  void* data;
  int64_t batch, head, row, column;
  core::DType dtype;
};

struct Integers {
  const int* data;
  int64_t stride;
};

// The tile mask has a byte of flags for each tile, as rules/tile_mask.h describes.
struct TileMask {
  // In a large tile mask, each row of tiles notes the keys from its first visible tile to its last, and each column its
  // rows likewise, which spares a search of the rest. An empty hull is {kPositionLimit, 0}.
  struct Hulls {
    rules::Range* data;
    int64_t batch, head;
    int rows;  // The columns' hulls follow those of so many rows.
  };

  uint8_t* data;
  int64_t batch, head;  // A stride is 0 where there is only one tile.
  int row, column;
  Hulls hulls;
};

struct KeyRanges {
  Strided bounds;
  int count;
};

struct BlockMask {
  Strided blocks, patterns;
  int pattern_count;
};

struct RelativeBias {
  const float* middle;  // This is the first head's value at distance 0.
  int64_t head, column;
  int radius;
};

// Each head's gradient of the relative bias is summed in several zeroed parts, which lie one after another.
struct RelativeSums {
  static constexpr int kWarps = 4;  // A block of the kernel that sums in a fixed order takes this many parts.

  float* data;
  int parts;  // Where a main kernel adds to them, this is a power of two.
};

// A record holds a row's -lse / scale and -delta, each as a sum of bf16 numbers, for the tensor cores to add to S and
// dP.
struct alignas(16) StatsRecord {
  static constexpr uint32_t kShifted = 0x80000000U;  // With a RowShift, lse is zeros, and its second word is this -0.

  uint32_t lse[2], delta[2];  // NOLINT(modernize-avoid-c-arrays): kernels index them
};

// A row with a coarse lse subtracts this lse from its scores, and then the logarithm of their sum. Other rows have
// zeros.
struct alignas(8) RowShift {
  float lse, log_sum;
};

// Backward's row statistics are the lse and delta of each query row. Each sequence begins a tile, and is padded with
// rows whose P is 0.
struct RowStats {
  static constexpr int kLog2AccumTile = 4;  // Tiles have this size where there is a DqAccum.
  static constexpr int kLog2Vector = 2;     // Elsewhere they are one vector of floats.

  float* lse;            // It is +inf where no key is visible, so that P is 0, and -0 with a RowShift.
  float* delta;          // It is dO . O - d_lse.
  StatsRecord* records;  // These repeat lse and delta, if a kernel wants them as records.
  RowShift* shifts;      // It is null where no lse can be coarse.
  int64_t length;        // Each head has this many rows.
  int log2_tile;
};

// dQ is a sum over the tiles of keys. This says how a kernel that holds such a tile contributes to it.
enum class DqSum : uint8_t {
  none,     // It does not, and another kernel or part makes dQ.
  atomic,   // It adds its term to the DqAccum whenever that is ready.
  ordered,  // It adds its term after the next tile of keys has, which is deterministic.
  direct,   // It holds all the keys, so it writes dq itself.
};

constexpr bool has_accumulator(DqSum sum) { return sum == DqSum::atomic || sum == DqSum::ordered; }

// In this f32 accumulator, rows are in RowStats' order, and each 16 x 8 block lies as a warp holds it.
struct DqAccum {
  static constexpr int kColumnStep = 16;   // `columns` is a multiple of this.
  static constexpr int kTurnsInBlock = 2;  // At most so many warps share a block of 16 rows.

  DqSum sum;
  int columns;  // There are none unless the sum is atomic or ordered.
  float* data;
  int* turns;  // An ordered sum notes here which tile of keys has added its term last.
};

// Within a block of DqAccum, by_register holds one register of every lane and then the next, which suits scalar
// atomics. by_lane holds one lane's four registers and then the next lane's, which suits vector stores.
enum class AccumOrder : uint8_t { by_register, by_lane };

// Divides numbers below 2^31 with a multiply and a shift. A division takes some forty dependent instructions, which
// shows in the time of a small problem.
struct Divisor {
  uint32_t value;
  uint32_t multiplier;
  uint32_t shift;
};

// Anything below 1 counts as 1.
constexpr Divisor make_divisor(int64_t value) {
  const auto divisor = static_cast<uint64_t>(value < 1 ? 1 : value);
  uint32_t shift = 0;
  while (uint64_t{1} << shift < divisor) ++shift;
  const uint64_t multiplier = ((((uint64_t{1} << shift) - divisor) << 32U) / divisor) + 1;
  return {static_cast<uint32_t>(divisor), static_cast<uint32_t>(multiplier), shift};
}

struct WorkTile;

// A schedule is the order in which a grid visits work tiles. A *run* is the tiles of one split of one (batch, head)
// pair. The runs go one after another, or a few side by side, so that the blocks at work share their operands in the
// L2 cache. The last few, the tail, all go side by side, longest tiles first, so that all blocks end together.
struct Schedule {
  const WorkTile* listed;  // With a work list, each of its tiles is visited for all `heads` in turn.
  int count;               // This counts all work tiles.
  Divisor tile_size;
  Divisor tiles;  // This counts those of one run; in a varlen batch, the slots of all its sequences.
  Divisor splits;
  Divisor heads;
  Divisor side_by_side;
  int first_tail_run;
  Divisor tail_runs;
  bool last_tile_first;
};

// If k and v are not paged, the table is null and each sequence counts as a page.
struct Pages {
  Strided table;
  Divisor size;
  int count;
};

// A pass's first kernel writes 1 here if it finds bad indices, and otherwise 0. Where it has not looked, the pointer is
// null and the main kernels look for themselves.
struct BadIndices {
  int* offsets;
  int* sequences;  // Each has its own, for its pages, its key indices and its blocks.
};

// The scales of e4m3 operands lie along `batch` and `head`, and may be absent.
struct Scales {
  Strided q, k, v;
  float v_number;
};

// Each query lists `count` keys, along `column`. Without key_indices the count is negative.
struct KeyIndices {
  Strided table;
  int count;
};

struct BiasExtent {
  int batch, heads, queries, keys;
};

struct Params {
  Matrix q, k, v, out, d_out, dq, dk, dv;
  Strided lse, d_lse, mask, bias, dbias, alibi_slopes, sinks, dsinks;
  Integers q_lengths, kv_lengths, kv_starts, q_offsets, cu_seqlens_q, cu_seqlens_k;
  Pages pages;
  BadIndices bad;
  TileMask tile_mask;
  RowStats row_stats;

  int batch, heads, kv_heads, q_len, kv_len;
  // A GQA group has group_size heads of q for one head of k. Backward may cut each group into parts of part_size heads,
  // whose dK and dV are summed afterwards.
  Divisor group_size, group_parts;
  int part_size;
  // With packed GQA, row n of forward's tile is query n / packed_heads of the tile's head n % packed_heads.
  Divisor packed_heads;
  // So many work tiles share the keys of a tile of queries, which is split-KV, or the queries of a tile of keys. In
  // backward, each writes an f32 partial result, as head (head * splits + split) of dq, dk or dv.
  Divisor key_splits, query_splits;
  int head_dim, value_dim;  // These are rounded up to whole 16-byte vectors.
  int window_left, window_right, q_offset;
  bool has_q_offset;         // The call gives q_offset or q_offsets.
  bool has_device_lengths;   // Some of the Integers or of the BadIndices are present.
  bool may_hide_first_keys;  // The call has a left window or kv_starts.
  bool f32_results;          // out, or dk and dv, are f32 whatever the compute type is.
  bool bias_in_pairs;        // The biases of an even key and the next can be loaded at once.
  bool bias_in_vectors;      // The bias has 16 bits, its rows are whole, aligned vectors, and no heads are packed.
  bool adds_dbias;           // dbias is a zeroed f32 accumulator, to which the main kernel adds its dS.
  bool has_splits;           // Some work tile may have more than one split.
  bool batch_invariant;
  bool has_masks;        // The call has a mask, key ranges or a block mask.
  bool mask_in_vectors;  // The mask has a row for each query, made of whole, aligned vectors.
  bool has_mask_pieces;  // The call has such a mask, key ranges or a block mask; see tile/mask_bits.cuh.

  float scale, softcap, softcap_factor;
  // In f16, P takes as much of dropout_scale as it can hold before it is rounded, or small values would underflow. The
  // accumulator takes the rest.
  float dropout_scale, dropout_p_scale, dropout_accum_scale;
  uint32_t dropout_threshold;
  uint64_t seed;
  const uint64_t* device_seed;
  UnalignedRows unaligned_k, unaligned_v;
  // Forward's splits write their normalised O and their SoftmaxState here, in f32. A query's parts are adjacent rows.
  Matrix partial_out, partial_states;
  KeyRanges key_ranges;
  BlockMask block_mask;
  RelativeBias relative_bias;
  RelativeSums relative_sums;
};

}  // namespace anyattn::cuda
