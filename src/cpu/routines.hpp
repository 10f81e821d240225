// All that depends on the instruction set. The passes are compiled once, and call these on whole tiles or rows.
#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>

#include "cpu/lookahead.hpp"
#include "cpu/matrix.hpp"
#include "rules/dropout.h"
#include "rules/visibility.h"

namespace anyattn::cpu {

using rules::Range;

// The score of a key that a row does not see.
inline constexpr float kHidden = -std::numeric_limits<float>::infinity();

enum class Update : uint8_t { overwrite, add };

struct ProductShape {
  int rows;
  int columns;
  int depth;
};

struct Product {
  Factor left;
  Factor right;
  ProductShape shape;
  Tile result;
  Update update;
  Lookahead* lookahead = nullptr;

  [[nodiscard]] Product part(Range rows, Range columns) const {
    return {left.from(rows.lo, 0),
            right.from(columns.lo, 0),
            {rows.hi - rows.lo, columns.hi - columns.lo, shape.depth},
            result.from(rows.lo, columns.lo),
            update,
            lookahead};
  }
};

inline constexpr int kRowListStep = 16;
inline constexpr int kRowsAhead = 2;  // how far the products prefetch, and so how often a list repeats its last row

// A few queries' rows against rows of k or v, whose length is a multiple of kRowListStep.
struct RowListProduct {
  Tile left;
  int queries;
  RowList right;
  Tile result;
};

// Matrix products with f32 sums.
struct Multiplier {
  int key_step;       // a Factor can be entered at multiples of this many keys
  int forward_rows;   // rows worth multiplying at once
  int backward_rows;  // likewise, where they are also the depth of two products
  int edge_rows;      // the same where the band's edge crosses a tile, and height wastes work
  int unpacked_rows;  // up to this many, packing k and v does not pay

  // These pack into an Arena::room, or point at the source where it will do. The first two take f32 with contiguous
  // rows or, on the left, columns. The last takes k or v, which `rows` rows will be multiplied with.
  Factor (*left)(const Matrix& source, std::byte* room);
  Factor (*right_of_tile)(const Matrix& source, std::byte* room);
  Factor (*right)(const Matrix& source, int64_t rows, std::byte* room);

  void (*multiply)(const Product& product);

  // Each thread brackets its products with these.
  void (*begin)();
  void (*end)();
};

// A strip of scores with the keys along its rows. Times `unit`, which is positive, they are natural logarithms.
struct ScoreTile {
  Tile values;
  int rows;
  int keys;  // the rest of each row's last vector is kHidden
  float unit;
};

// The softmax of some rows over the keys so far. The arrays have room for a vector past their last row.
struct RunningSoftmax {
  float* maximum;  // in the scores' unit
  float* sum;
  Tile out;  // not yet divided by the sum; holds anything while the maximum is kHidden
  int value_dim;

  [[nodiscard]] RunningSoftmax from(int row) const { return {maximum + row, sum + row, out.from(row, 0), value_dim}; }
};

struct RowFactors {
  const float* data;
  ptrdiff_t stride;  // 0 gives every row the same
};

inline constexpr float kOne = 1;
inline constexpr RowFactors kUnscaled{&kOne, 0};

struct DropoutRow {
  rules::DropoutStream stream;
  int row;
  uint32_t threshold;
  float factor;  // for the values kept
};

struct Routines {
  // Converts to f32, and zeroes the rest of each row's last vector.
  void (*load)(const Matrix& from, Tile to);
  // Rounds to nearest even.
  void (*store)(Tile from, RowFactors factors, const Matrix& to);

  void (*add_scaled)(const float* from, float factor, float* to, int count);
  // Of f32 matrices with contiguous rows.
  void (*dot_rows)(const Matrix& first, const Matrix& second, float* products);

  // Turns scores into weights relative to the new maximum, and brings `state` to that maximum.
  void (*advance_softmax)(const ScoreTile& scores, const RunningSoftmax& state);
  // The same, but it gives the weights only as a left Factor, which saves a pass where that needs packing.
  Factor (*advance_softmax_and_pack)(const ScoreTile& scores, const RunningSoftmax& state, std::byte* room);
  // `lse` comes in holding each row's sink, or kHidden. The sums become the factors that complete `out`.
  void (*finish_softmax)(const RunningSoftmax& state, int rows, float unit, float* lse);
  // Turns scores into probabilities, and the gradients of the weights into those of the scores.
  void (*differentiate_softmax)(const ScoreTile& scores, Tile gradients, const float* lse, const float* delta);

  // These work on one row of a tile, whose first value belongs to keys.lo.
  void (*scale)(float* scores, int count, float factor);
  void (*softcap)(float* scores, int count, float factor, float softcap, float* tanh_values);
  void (*differentiate_softcap)(float* gradients, int count, const float* tanh_values);
  void (*add_bias)(float* scores, int count, const float* bias);
  void (*add_alibi)(float* scores, Range keys, float slope, int offset, int row);
  void (*apply_mask)(float* scores, int count, const uint8_t* mask, int64_t stride);
  void (*hide_outside)(float* scores, int count, Range visible);
  void (*drop)(float* values, Range keys, const DropoutRow& dropout);

  // The columns of one row of a mask or a bias, from the first that leaves its key visible to the last.
  Range (*visible_span)(const Matrix& row);

  // The first overwrites its result with q times the keys' transpose; the second adds the weights times the values.
  void (*multiply_keys)(const RowListProduct& product);
  void (*multiply_values)(const RowListProduct& product);

  Multiplier multiplier;
};

}  // namespace anyattn::cpu
