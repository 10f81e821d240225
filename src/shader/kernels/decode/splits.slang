// How decode splits a sequence's keys, and where each split leaves its part of a row.
#pragma once

#include "shader/kernels/scores.slang"

int divide_up(int count, int unit) { return uint(count + unit - 1) / uint(unit); }

// The plan knows only a bound on the lengths, so each sequence uses as many of the planned splits as suits it.
struct Splits {
  Range keys;
  int size;

  __init(Band band) {
    keys = keys_of_any_row(band, {0, band.rows});
    const int length = greater(length_of(keys), 1);
    const int wanted = lesser(divide_up(length, params.decode.filling_splits), params.decode.longest_split);
    size = divide_up(greater(wanted, divide_up(length, params.decode.most_splits)), STEP) * STEP;
  }

  int count() { return divide_up(greater(length_of(keys), 0), size); }

  Range keys_of(int split) {
    const int first = keys.lo + split * size;
    return {first, first + lesser(size, keys.hi - first)};
  }
};

// A part is a quad that begins with the maximum and the sum, and then the weighted sum of v. This counts quads.
uint part_offset(View parts, Sequence sequence, int head, int row, int split) {
  return row_offset(parts, sequence, head, row) / kQuad + split * params.decode.part_quads;
}
