// A head's relative bias is the same along each diagonal of its scores. Both passes work on a tile's line of diagonals.
#pragma once

#include <algorithm>
#include <cstdint>

#include "cpu/call.hpp"
#include "rules/score.h"

namespace anyattn::cpu {

// Gives the columns of relative_bias that some rows take with some keys. Neither range may be empty.
inline Range relative_columns(int radius, const rules::Band& band, Range rows, Range keys) {
  return {rules::relative_column(radius, band.offset, rows.hi - 1, keys.lo),
          rules::relative_column(radius, band.offset, rows.lo, keys.hi - 1) + 1};
}

// The diagonals count from the last row's first key. Those of `inner` take `columns` one by one, and the ones before
// and after them repeat the first and the last. Far from the main diagonal there is only one column.
struct Diagonals {
  Diagonals(int radius, const rules::Band& band, Range rows, Range keys)
      : height(length_of(rows)),
        width(length_of(keys)),
        count(height + width - 1),
        columns(relative_columns(radius, band, rows, keys)) {
    const int64_t unclamped = int64_t{keys.lo} - (rows.hi - 1) - band.offset + radius;
    inner.lo = is_constant() ? 0 : static_cast<int>(columns.lo - unclamped);
    inner.hi = inner.lo + length_of(columns);
  }

  [[nodiscard]] bool is_constant() const { return length_of(columns) == 1; }

  // Views a line with a value for each diagonal as the tile, whose rows then overlap.
  [[nodiscard]] Matrix as_tile(float* line) const { return Tile{line + height - 1, -1}.matrix(height, width); }

  int height;
  int width;
  int count;
  Range columns;
  Range inner{};
};

}  // namespace anyattn::cpu
