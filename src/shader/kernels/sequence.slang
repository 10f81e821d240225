// The table, and where in the tensors a batch entry or a packed sequence lies.
#pragma once

#include "rules/visibility.h"
#include "shader/kernels/memory.slang"

#ifdef WRITES_TABLE
OUTPUT(6, uint, table);
#else
INPUT(6, uint, table);
#endif

uint table_word(uint field, uint index) { return table[params.views[6].origin + field + index]; }
float table_float(uint field, uint index) { return asfloat(table_word(field, index)); }

int table_int(uint field, int index, int otherwise) {
  if (field == kAbsent) return otherwise;
  return asint(table_word(field, index));
}

int length_of(Range range) { return range.hi - range.lo; }

// The sequence owns `rows` and `keys` of the tensors. The band counts from their starts, and may use fewer.
struct Sequence {
  int entry;
  Range rows;
  Range keys;
  Band band;
};

Range owned_range(uint offsets, int entry, int total) {
  return packed_rows(table_int(offsets, entry, 0), table_int(offsets, entry + 1, total), total);
}

Sequence sequence_of(int entry) {
  const Attention call = params.attention;
  const Range rows = owned_range(call.table.cu_seqlens_q, entry, call.q_len);
  const Range keys = owned_range(call.table.cu_seqlens_k, entry, call.kv_len);
  const int m = clamped(table_int(call.table.q_lengths, entry, kPositionLimit), 0, length_of(rows));
  const int n = clamped(table_int(call.table.kv_lengths, entry, kPositionLimit), 0, length_of(keys));
  const int offset = table_int(call.table.q_offsets, entry, call.has_q_offset != 0 ? call.q_offset : n - m);
  return {entry, rows, keys, make_band(m, n, offset, call.window_left, call.window_right)};
}

// How the rows or the keys of all sequences are cut into tiles.
struct Tiling {
  uint offsets;  // of the packed sequences, in the table
  int total;
  int size;
  int folds;  // each row or key stands for this many lines of a tile

  // The host does not know the lengths of packed sequences. It launches total * folds / size + batch tiles, and those
  // of a sequence begin here, which leaves room for each one's ragged last tile.
  int first_tile_of(int entry) { return owned_range(offsets, entry, total).lo * folds / size + entry; }
};

struct Tile {
  Sequence sequence;
  int first;  // line, from the sequence's start. It may lie past the end.
};

Tile tile_at(Index place, Tiling tiling) {
  int entry = place.batch;
  int tile = place.row;
  if (tiling.offsets != kAbsent) {
    [loop] for (int end = params.attention.batch; end - entry > 1;) {
      const int middle = (entry + end) / 2;
      if (tiling.first_tile_of(middle) <= tile) {
        entry = middle;
      } else {
        end = middle;
      }
    }
    tile -= tiling.first_tile_of(entry);
  }
  const int lines = tiling.total * tiling.folds;
  return {sequence_of(entry), tile < 0 || tile > lines / tiling.size ? lines : tile * tiling.size};
}

Tile row_tile_at(Index place, int size, int folds = 1) {
  return tile_at(place, {params.attention.table.cu_seqlens_q, params.attention.q_len, size, folds});
}

Tile key_tile_at(Index place, int size) {
  return tile_at(place, {params.attention.table.cu_seqlens_k, params.attention.kv_len, size, 1});
}

uint row_offset(View view, Sequence sequence, int head, int row) {
  return offset_of(view, sequence.entry, head, sequence.rows.lo + row);
}

// Where in the table's binding a row's lse lies, with its delta after it.
uint row_terms_offset(Sequence sequence, int head, int row) {
  const Attention call = params.attention;
  const uint entry = call.table.cu_seqlens_q == kAbsent ? sequence.entry : 0;
  const uint number = (entry * call.heads + head) * call.q_len + sequence.rows.lo + row;
  return params.views[6].origin + call.table.row_terms + 2 * number;
}

// A row that sees no key has an lse of 0 here, so that its probabilities come out as 0. A row past the sequence's end
// gets the last one's terms.
float2 row_terms_of(Sequence sequence, int head, int row) {
  const uint offset = row_terms_offset(sequence, head, lesser(row, length_of(sequence.rows) - 1));
  return asfloat(uint2(table[offset], table[offset + 1]));
}
