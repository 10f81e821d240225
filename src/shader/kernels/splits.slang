// This file says how split-KV cuts a sequence's keys, and where each split leaves its partial result.
#pragma once

#include "shader/kernels/scores.slang"

// The plan knows only a bound on the lengths, so each sequence uses as many of the planned splits as suits it. With
// key_indices, the keys that are split are the places in a row's list.
struct SplitKv {
  Range keys;
  int size;

  __init(Band band) {
    keys = keys_of_any_row(band, {0, band.rows});
    if (lists_keys != 0 && keys.lo < keys.hi) keys = {0, params.attention.listed_keys};
    const int length = greater(length_of(keys), 1);
    const int wanted = lesser(divide_up(length, params.decode.filling_splits), params.decode.longest_split);
    const int unit = params.decode.split_unit;
    size = divide_up(greater(wanted, divide_up(length, params.decode.most_splits)), unit) * unit;
  }

  int count() { return divide_up(greater(length_of(keys), 0), size); }

  Range keys_of(int split) {
    const int first = keys.lo + split * size;
    return {first, first + lesser(size, keys.hi - first)};
  }
};

// In a mixed batch the grid has a place for every sequence. A long one's tile begins past its rows.
Tile short_tile_at(int batch_index, int first) {
  const Sequence sequence = sequence_of(batch_index);
  return {sequence, select(length_of(sequence.rows) <= params.attention.short_rows, first, kPositionLimit)};
}

// A row's partial result is a vec4 that begins with the running max and the running sum, and then O before it is
// normalised. The offset counts vec4s. In a mixed batch only the short sequences have rows there.
uint partial_offset(View partials, Sequence sequence, int head, int row, int split) {
  if (mixed_batch != 0) sequence.rows.lo = lesser(sequence.rows.lo, sequence.batch_index * params.attention.short_rows);
  return row_offset(partials, sequence, head, row) / kVec4 + split * params.decode.partial_vec4s;
}
