// These rules say which keys a row sees. Every tile range, in both directions, derives from the two shifts of one Band.
#pragma once

#include "rules/portable.h"

namespace anyattn::rules {

// Lengths stay below this and shifts within it, so that an index plus a shift fits in 32 bits.
static const int kPositionLimit = 1 << 30;
static const int kUnbounded = -1;

// A Range is [lo, hi), and is empty when hi <= lo.
struct Range {
  int lo;
  int hi;
};

// Row i < rows sees the keys j with start <= j < keys and i + lo_shift <= j < i + hi_shift.
struct Band {
  int rows;
  int keys;
  int start;   // It is at most `keys`.
  int offset;  // Row i stands at position i + offset.
  int lo_shift;
  int hi_shift;
};

// `left` and `right` are inclusive distances, or kUnbounded. Any offset is safe. The band's keys end with the last that
// a row sees, so kernels treat later ones as they do those past the length.
ANYATTN_RULE Band make_band(int rows, Range keys, int offset, int left, int right) {
  Band band = {rows, 0, 0, offset, -kPositionLimit, kPositionLimit};
  if (left != kUnbounded && offset > left - kPositionLimit) band.lo_shift = lesser(offset - left, kPositionLimit);
  if (right != kUnbounded && offset < kPositionLimit - right) {
    band.hi_shift = greater(offset + right + 1, -kPositionLimit);
  }
  band.keys = rows == 0 ? 0 : clamped(rows - 1 + band.hi_shift, 0, keys.hi);
  band.start = lesser(keys.lo, band.keys);
  return band;
}

// Neither bound decreases as the row grows. The row is taken to be below band.rows.
ANYATTN_RULE Range keys_of_row(Band band, int row) {
  return {clamped(row + band.lo_shift, band.start, band.keys), clamped(row + band.hi_shift, band.start, band.keys)};
}

// The start or the window hides the keys before this one from every row. They are padding or lie in freed pages, so
// they may hold anything, and a kernel that loads them beside visible ones must put zeros in their place.
ANYATTN_RULE int first_key_in_use(Band band) { return keys_of_row(band, 0).lo; }

// This is the transpose of keys_of_row. The key is taken to be one that has_key accepts.
ANYATTN_RULE Range rows_of_key(Band band, int key) {
  return {clamped(key - band.hi_shift + 1, 0, band.rows), clamped(key - band.lo_shift + 1, 0, band.rows)};
}

ANYATTN_RULE bool contains(Range range, int index) { return index >= range.lo && index < range.hi; }

ANYATTN_RULE bool has_key(Band band, int key) { return contains({band.start, band.keys}, key); }

ANYATTN_RULE bool sees(Band band, int row, int key) { return row < band.rows && contains(keys_of_row(band, row), key); }

// Gives the keys that at least one of `rows` sees. Rows past band.rows are ignored, here and below.
ANYATTN_RULE Range keys_of_any_row(Band band, Range rows) {
  const int last = lesser(rows.hi, band.rows) - 1;
  if (last < rows.lo) return {0, 0};
  return {keys_of_row(band, rows.lo).lo, keys_of_row(band, last).hi};
}

// Gives the keys that need no masking for `rows`.
ANYATTN_RULE Range keys_of_every_row(Band band, Range rows) {
  const int last = lesser(rows.hi, band.rows) - 1;
  if (last < rows.lo) return {0, 0};
  return {keys_of_row(band, last).lo, keys_of_row(band, rows.lo).hi};
}

// Gives the rows that see at least one of `keys`. Those that the band lacks are ignored.
ANYATTN_RULE Range rows_of_any_key(Band band, Range keys) {
  const int first = greater(keys.lo, band.start);
  const int last = lesser(keys.hi, band.keys) - 1;
  if (last < first) return {0, 0};
  return {rows_of_key(band, first).lo, rows_of_key(band, last).hi};
}

// Gives the rows that need no masking for `keys`. There are none if the band lacks some of the keys.
ANYATTN_RULE Range rows_of_every_key(Band band, Range keys) {
  if (keys.lo < band.start || keys.hi > band.keys || keys.hi <= keys.lo) return {0, 0};
  return {rows_of_key(band, keys.hi - 1).lo, rows_of_key(band, keys.lo).hi};
}

// Gives the tiles of `size` that a range touches.
ANYATTN_RULE Range tiles_touching(Range range, int size) {
  if (range.hi <= range.lo) return {0, 0};
  return {range.lo / size, (range.hi + size - 1) / size};
}

}  // namespace anyattn::rules
