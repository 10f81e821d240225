// The table, and where in the tensors a batch entry or a packed sequence lies.
#pragma once

#include "rules/indices.h"
#include "rules/sequence.h"
#include "shader/kernels/memory.slang"

#ifdef WRITES_TABLE
OUTPUT(BIND_TABLE, uint, table);

void set_table_word(uint field, uint index, uint word) { table[params.views[BIND_TABLE].origin + field + index] = word; }
#else
INPUT(BIND_TABLE, uint, table);
#endif

uint table_word(uint field, uint index) { return table[params.views[BIND_TABLE].origin + field + index]; }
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
  Band band;    // empty with a bad length or bad offsets
  bool is_bad;  // by one of those or by a page, so all that it owns or adds to must become NaN
};

// What a call says of one sequence, whether it is good or not.
struct Claim {
  Range rows;
  Range keys;
  int q_length;
  int kv_length;

  bool has_bad_length() { return or(is_bad_length(q_length, length_of(rows)), is_bad_length(kv_length, length_of(keys))); }

  // For a sequence that has no q_offsets.
  int usual_offset() {
    return params.attention.has_q_offset != 0 ? params.attention.q_offset : kv_length - q_length;
  }

  Band band(int offset, bool is_empty) {
    return make_band(select(is_empty, 0, q_length), select(is_empty, 0, kv_length), offset, params.attention.window_left,
                     params.attention.window_right);
  }
};

Range owned_range(uint offsets, int entry, int total) {
  return varlen_rows(table_int(offsets, entry, 0), table_int(offsets, entry + 1, total), total);
}

bool has_bad_page(int entry) {
  const Table fields = params.attention.table;
  if (fields.bad_pages == kAbsent) return false;
  uint verdicts = 0;
  [ForceUnroll] for (int share = 0; share < kMostPageShares; ++share) {
    verdicts |= table_word(fields.bad_pages, entry * fields.page_shares + lesser(share, fields.page_shares - 1));
  }
  return verdicts != 0;
}

Sequence sequence_of(int entry) {
  const Attention call = params.attention;
  const Range rows = owned_range(call.table.cu_seqlens_q, entry, call.q_len);
  const Range keys = owned_range(call.table.cu_seqlens_k, entry, call.kv_len);
  const Claim claim = {rows, keys, table_int(call.table.q_lengths, entry, length_of(rows)),
                       table_int(call.table.kv_lengths, entry, length_of(keys))};
  const int offset = table_int(call.table.q_offsets, entry, claim.usual_offset());
  const bool is_empty = or(table_int(call.table.bad_offsets, 0, 0) != 0, claim.has_bad_length());
  return {entry, rows, keys, claim.band(offset, is_empty), or(is_empty, has_bad_page(entry))};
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

// Among all the rows of the call.
uint row_number(Sequence sequence, int head, int row) {
  const Attention call = params.attention;
  const uint entry = call.table.cu_seqlens_q == kAbsent ? sequence.entry : 0;
  return (entry * call.heads + head) * call.q_len + sequence.rows.lo + row;
}

// Where in the table's binding a row's lse lies, with its delta after it.
uint row_terms_offset(Sequence sequence, int head, int row) {
  return params.views[BIND_TABLE].origin + params.attention.table.row_terms + 2 * row_number(sequence, head, row);
}

// A row that sees no key has an lse of 0 here, so that its probabilities come out as 0. A row past the sequence's end
// gets the last one's terms.
float2 row_terms_of(Sequence sequence, int head, int row) {
  const uint offset = row_terms_offset(sequence, head, lesser(row, length_of(sequence.rows) - 1));
  return asfloat(uint2(table[offset], table[offset + 1]));
}

uint row_factor_offset(Sequence sequence, int head, int row) {
  return params.views[BIND_TABLE].origin + params.attention.table.row_factors + row_number(sequence, head, row);
}

// What row_factors.slang found. A row past the sequence's end gets the last one's.
float row_factor_of(Sequence sequence, int head, int row) {
  return asfloat(table[row_factor_offset(sequence, head, lesser(row, length_of(sequence.rows) - 1))]);
}

// A score's distance from its row's lse. Beside a huge bias, a score that rounds otherwise than it did in forward could
// lie far above the lse. This keeps a NaN, which min() may not.
float at_most_zero(float distance) { return select(distance > 0, 0, distance); }
