// This table holds all that depends on the instruction set. The passes are compiled once, and call it on whole tiles or
// rows.
#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>

#include "cpu/matrix.hpp"
#include "cpu/prefetcher.hpp"
#include "rules/dropout.h"
#include "rules/tile_mask.h"
#include "rules/visibility.h"

namespace anyattn::cpu {

using rules::Range;

// A key that a row does not see has this score.
inline constexpr float kHidden = -std::numeric_limits<float>::infinity();

enum class Update : uint8_t { overwrite, add };

struct GemmShape {
  int rows;
  int columns;
  int depth;
};

// A GEMM is C = A B or C += A B, with f32 sums. A is rows by depth, and B is depth by columns.
struct Gemm {
  Panel a;
  Panel b;
  GemmShape shape;
  Tile c;
  Update update;
  Prefetcher* prefetcher = nullptr;

  [[nodiscard]] Gemm part(Range rows, Range columns) const {
    const GemmShape smaller{rows.hi - rows.lo, columns.hi - columns.lo, shape.depth};
    return {a.from(rows.lo, 0), b.from(columns.lo, 0), smaller, c.from(rows.lo, columns.lo), update, prefetcher};
  }
};

struct GemmRoutines {
  int key_step;       // A panel can be entered at multiples of this many keys.
  int forward_rows;   // A forward strip has this many queries.
  int backward_rows;  // A backward strip usually has this many, which are also the depth of two of its GEMMs.
  int edge_rows;      // A strip has only this many where the band's edge crosses it, since height wastes work there.
  int decode_rows;    // Packing K and V does not pay for up to this many queries.
  bool packs_a;       // If not, a transposed A costs nothing.

  // These fill an Arena::pack_buffer, or point at the source if it will do as it is. The first two take f32 with
  // contiguous rows, or for A contiguous columns. The last takes K or V as the B of GEMMs that have `rows` rows in all.
  Panel (*pack_a)(const Matrix& source, std::byte* buffer);
  Panel (*pack_b)(const Matrix& source, std::byte* buffer);
  Panel (*pack_kv)(const Matrix& source, int64_t rows, std::byte* buffer);

  void (*multiply)(const Gemm& gemm);

  // Each thread calls these before its first GEMM and after its last.
  void (*begin)();
  void (*end)();
};

// A decode GEMM multiplies a few queries with rows of K or V that are not packed. The head dim must be at least
// kDecodeStep, or a multiple of 32 for quantised rows. Each list must repeat its last row kSpareRows times.
// Q K^T may write past the last key, up to a multiple of four.
struct DecodeGemm {
  Tile a;
  int queries;
  RowList b;
  Tile c;
  RowList next{};  // The next GEMM begins with these rows, of which up to kRowsOfNext may be prefetched.
};

inline constexpr int kDecodeStep = 16;
inline constexpr int kSpareRows = 16;
inline constexpr int kRowsOfNext = 64;

// A tile of S has a row for each query. The rest of each row's last vector is kHidden.
struct ScoreTile {
  Tile values;
  int rows;
  int keys;
  float softmax_scale;  // The softmax multiplies the values by this, which is positive.
};

// This is a rules::SoftmaxState and an accumulator for each of some rows. The arrays end with a spare vector.
struct OnlineSoftmax {
  float* max;  // The running max is not yet multiplied by the softmax scale.
  float* sum;
  Tile o;  // A row is not yet divided by its sum, and holds anything while its max is kHidden.
  int value_dim;

  [[nodiscard]] OnlineSoftmax from(int row) const { return {max + row, sum + row, o.from(row, 0), value_dim}; }
};

struct RowFactors {
  const float* data;
  ptrdiff_t stride;  // A stride of 0 gives every row the same factor.
};

inline constexpr float kOne = 1;
inline constexpr RowFactors kUnscaled{&kOne, 0};

struct HeadDropout {
  rules::DropoutStream stream;
  uint32_t threshold;
  float factor;  // The values that are kept are multiplied by this.
};

// A word is the 64 keys of one block of a block mask, which have a bit each in a uint64_t.
inline constexpr int kWordKeys = rules::kMaskBlock;
inline constexpr int kMostWords = 32;
inline constexpr uint32_t kAllWords = ~uint32_t{0};

constexpr uint64_t low_bits(int count) { return count >= 64 ? ~uint64_t{0} : (uint64_t{1} << count) - 1; }

// These are the flags of rules/tile_mask.h for some consecutive words, with a bit for each.
struct WordFlags {
  uint32_t visible;
  uint32_t masked;

  [[nodiscard]] bool is_masked(int word) const { return (masked >> word & 1U) != 0; }

  [[nodiscard]] unsigned of(int word) const {
    return (visible >> word & 1U) * rules::kSomeVisible | (masked >> word & 1U) * rules::kSomeMasked;
  }

  void add(int word, unsigned flags) {
    visible |= ((flags & rules::kSomeVisible) != 0 ? 1U : 0U) << word;
    masked |= ((flags & rules::kSomeMasked) != 0 ? 1U : 0U) << word;
  }
};

struct Routines {
  // Converts to f32, and zeroes the rest of each row's last vector.
  void (*load)(const Matrix& from, Tile to);
  // Decodes rows of q8_0 or q4_0.
  void (*load_blocks)(const RowList& from, Tile to);
  // Multiplies each row by its factor, and rounds to nearest even.
  void (*store)(Tile from, RowFactors factors, const Matrix& to);

  void (*add_scaled)(const float* from, float factor, float* to, int count);
  // Gives the dot products of matching rows, which must be f32 and contiguous.
  void (*dot_rows)(const Matrix& first, const Matrix& second, float* products);

  // Raises the running max, replaces S by P = exp(S - max), and rescales the sum and O to the new max.
  void (*online_softmax)(const ScoreTile& s, const OnlineSoftmax& softmax);
  // Does the same, but gives P only as a panel for A, which saves a pass where A needs packing.
  Panel (*online_softmax_and_pack)(const ScoreTile& s, const OnlineSoftmax& softmax, std::byte* buffer);
  // Is the vector form of rules::finish_softmax. `lse` comes in holding the sinks, and the sums become O's factors.
  void (*finish_softmax)(const OnlineSoftmax& softmax, int rows, float softmax_scale, float* lse);
  // Replaces S by P = exp(S - lse), and dP by dS = P * (dP - delta).
  void (*softmax_backward)(const ScoreTile& s, Tile dp, const float* lse, const float* delta);

  // Multiplies the scores by `factor`, and adds a bias of any float dtype and strides.
  void (*add_bias)(Tile scores, float factor, const Matrix& bias);
  // Does the same for a bias that is one number, other than kHidden.
  void (*add_constant)(Tile scores, int rows, int count, float factor, float value);
  // Adds a tile to a matrix, which must be f32 with contiguous rows. Those may overlap.
  void (*add_tile)(Tile from, const Matrix& to);
  // Hides each row's scores outside `visible`, which counts from the row's first score and ends by `count`.
  void (*hide_outside)(Tile scores, int rows, int count, Range visible);
  // Hides those of each row's first `count` scores, at most a word, that its bits do not mark.
  void (*apply_bits)(Tile scores, int rows, int count, const uint64_t* bits);
  // Takes a tile of one head, whose first value belongs to rows.lo and keys.lo.
  void (*apply_dropout)(Tile values, Range rows, Range keys, const HeadDropout& dropout);

  // These work on one row of a tile, whose first value belongs to keys.lo.
  void (*scale)(float* values, int count, float factor);
  void (*softcap)(float* scores, int count, float factor, float softcap, float* tanh_values);
  void (*softcap_backward)(float* ds, int count, const float* tanh_values);
  void (*add_alibi)(float* scores, Range keys, float slope, int offset, int row);
  void (*apply_mask)(float* scores, int count, const uint8_t* mask, int64_t stride);

  // These read part of a mask or a bias. The first marks the columns, at most a word, that some row leaves visible, and
  // stops at a row that marks one of `enough`. The second adds to the flags of up to kMostWords words, where a bias
  // masks with any value but 0.
  uint64_t (*visible_bits)(const Matrix& part, uint64_t enough);
  WordFlags (*lower_dense)(const Matrix& part, WordFlags known);

  // The first computes S = Q K^T, and the second O += P V.
  void (*decode_qk)(const DecodeGemm& gemm);
  void (*decode_pv)(const DecodeGemm& gemm);

  GemmRoutines gemm;
};

}  // namespace anyattn::cpu
