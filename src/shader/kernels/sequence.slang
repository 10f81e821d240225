// This file reads the table, and finds where in the tensors a sequence and its tiles lie.
#pragma once

#include "rules/indices.h"
#include "rules/paging.h"
#include "rules/sequence.h"
#include "rules/tile_mask.h"
#include "shader/kernels/memory.slang"

#ifdef WRITES_TABLE
OUTPUT(BIND_TABLE, uint, table);

void set_table_word(uint field, uint index, uint word) {
  table[params.views[BIND_TABLE].origin + field + index] = word;
}
#else
INPUT(BIND_TABLE, uint, table);
#endif

uint table_word(uint field, uint index) { return table[params.views[BIND_TABLE].origin + field + index]; }

int table_int(uint field, int index, int otherwise) {
  if (field == kAbsent) return otherwise;
  return asint(table_word(field, index));
}

// Gives a field of the table that only a call with lengths, offsets or pages can have.
uint index_field(uint field) {
  if (lacks_indices != 0) return kAbsent;
  return field;
}

// A call without sinks has a sink of -inf.
float sink_of(int head) { return asfloat(table_int(params.attention.table.sinks, head, asint(params.minus_infinity))); }

// `field` is one of the table's three kinds of scales. A call without that operand has a scale of 1.
float scale_of(uint field, int batch_index, int head) {
  const Attention call = params.attention;
  return asfloat(table_int(field, (batch_index * call.heads + head) / call.group_size, asint(1.0F)));
}

int length_of(Range range) { return range.hi - range.lo; }

// The sequence owns `rows` and `keys` of the tensors. The band counts from their starts, and may use fewer.
struct Sequence {
  int batch_index;
  Range rows;
  Range keys;
  Band band;    // It is empty if a length or the varlen offsets are bad.
  bool is_bad;  // A length, offset, page or block is bad, so all that the sequence owns or adds to must become NaN.
};

// These two take the number of one of ANYATTN_SEQUENCE_OPERANDS.
bool is_given(int operand) { return and(lacks_indices == 0, (params.attention.table.given_operands >> operand & 1) != 0); }
uint operand_field(int operand) { return params.attention.table.sequence_operands + operand * params.attention.batch; }

Range owned_range(uint offsets, int batch_index, int total) {
  if (lacks_indices != 0) return {0, total};
  return varlen_rows(table_int(offsets, batch_index, 0), table_int(offsets, batch_index + 1, total), total);
}

// Returns where a sequence's row of the page table begins within Table::pages.
uint first_listed_page(int batch_index) { return batch_index * params.attention.table.pages_batch_stride; }

// Returns the page of the cache that holds a sequence's key, and the key's row in it.
PageRow paged_row(uint first_listed, int key) {
  const PageRow place = page_row(key, params.page_size);
  const int listed = asint(table_word(params.attention.table.pages, first_listed + place.page));
  return {listed_page(listed, params.page_count), place.row};
}

bool has_bad_page(int batch_index) {
  const Table fields = params.attention.table;
  if (index_field(fields.bad_pages) == kAbsent) return false;
  uint flags = 0;
  [ForceUnroll] for (int group = 0; group < kMostPageGroups; ++group) {
    flags |= table_word(fields.bad_pages, batch_index * fields.page_groups + lesser(group, fields.page_groups - 1));
  }
  return flags != 0;
}

// Sequences that share a tile mask share the first one's word.
bool has_bad_block(int batch_index) {
  if (masked == 0) return false;
  const int owner = select(params.masks.by_rows.stride.batch == 0, 0, batch_index);
  return table_int(params.attention.table.bad_blocks, owner, 0) != 0;
}

SequenceArguments arguments_of(int batch_index) {
  const Attention call = params.attention;
  SequenceArguments given = default_arguments(owned_range(call.table.cu_seqlens_q, batch_index, call.q_len),
                                              owned_range(call.table.cu_seqlens_k, batch_index, call.kv_len),
                                              call.has_q_offset != 0, call.q_offset);
#define READ_FROM_TABLE(number, operand, member) \
  if (is_given(number)) given.member = asint(table_word(operand_field(number), batch_index));
  ANYATTN_SEQUENCE_OPERANDS(READ_FROM_TABLE)
  return given;
}

Sequence sequence_of(int batch_index) {
  const Attention call = params.attention;
  const SequenceArguments given = arguments_of(batch_index);
  const bool is_empty = and(lacks_indices == 0, or(table_int(call.table.bad_offsets, 0, 0) != 0, has_bad_length(given)));
  return {batch_index, given.rows, given.keys, band_of(given, is_empty, call.window_left, call.window_right),
          or(is_empty, or(has_bad_page(batch_index), has_bad_block(batch_index)))};
}

// Returns the row of the tile mask at which a sequence begins.
int first_tile_row_of(Sequence sequence) {
  const bool is_varlen = params.attention.table.cu_seqlens_q != kAbsent;
  return select(is_varlen, first_mask_tile_row(sequence.batch_index, sequence.rows.lo), 0);
}

// A dispatch whose bindings hold only some of the tiles cannot follow Masks::order.
bool is_ordered() {
  if (masked == 0) return false;
  return params.masks.order.columns == params.count.row;
}

// The tiles of `heads` query heads go by the first one's order.
Index ordered_place_of(uint item, int heads) {
  Index place = interleaved_place_of(item, 1024);
  place.row = table_word(0, offset_of(params.masks.order, place.batch, place.head * heads, 0, place.row));
  return place;
}

// These two give the place of a group that takes a tile of queries, or of keys.
Index place_of_rows(uint group) {
  if (is_ordered()) return ordered_place_of(group, 1);
  return reversed_place_of(group);
}

Index place_of_keys(uint group) {
  if (is_ordered()) return ordered_place_of(group, params.attention.group_size);
  return balanced_place_of(group);
}

// With packed GQA, a tile's rows are the queries of all the query heads of one KV head, and one query's heads are
// adjacent. These give the query of such a row, and its head's place in the group.
int packed_heads() {
  if (packs == 0) return 1;
  return params.attention.group_size;
}

int query_of(int row) { return uint(row) / uint(packed_heads()); }
int member_of(int row) { return uint(row) % uint(packed_heads()); }
Range queries_of(Range rows) { return {query_of(rows.lo), query_of(rows.hi - 1) + 1}; }

// A Tiling says how the queries or the keys of all sequences are cut into tiles.
struct Tiling {
  uint offsets;  // The varlen offsets lie here in the table.
  int total;
  int size;
  int packed_heads;  // With packed GQA, each query is this many rows of a tile.
  bool is_counted;   // Table::first_tiles says where each sequence's tiles begin.

  // The host does not know the lengths of varlen sequences, so it launches total * packed_heads / size + batch tiles.
  // Those of a sequence begin here, which leaves room for each sequence's ragged last tile.
  int first_tile_of(int batch_index) {
    if (is_counted) return table_word(params.attention.table.first_tiles, batch_index);
    return owned_range(offsets, batch_index, total).lo * packed_heads / size + batch_index;
  }
};

struct Tile {
  Sequence sequence;
  int first;  // The tile's first row counts from the sequence's start, and may lie past its end.
};

Tile tile_at(Index place, Tiling tiling) {
  int batch_index = place.batch;
  int tile = place.row;
  if (index_field(tiling.offsets) != kAbsent) {
    [loop] for (int end = params.attention.batch; end - batch_index > 1;) {
      const int middle = (batch_index + end) / 2;
      if (tiling.first_tile_of(middle) <= tile) {
        batch_index = middle;
      } else {
        end = middle;
      }
    }
    tile -= tiling.first_tile_of(batch_index);
  }
  const int rows = tiling.total * tiling.packed_heads;
  return {sequence_of(batch_index), tile < 0 || tile > rows / tiling.size ? rows : tile * tiling.size};
}

Tile row_tile_at(Index place, int size, int packed_heads = 1) {
  return tile_at(place, {params.attention.table.cu_seqlens_q, params.attention.q_len, size, packed_heads, false});
}

Tile key_tile_at(Index place, int size) {
  return tile_at(place, {params.attention.table.cu_seqlens_k, params.attention.kv_len, size, 1, false});
}

// In a mixed batch, forward's tiled kernels go through the tiles of the long sequences alone. A place that lies before
// the first of those has no rows.
Tile forward_tile_at(Index place, int size) {
  if (mixed_batch == 0) return row_tile_at(place, size, packed_heads());
  const Attention call = params.attention;
  place.row += table_word(call.table.first_tiles, call.batch) - params.tiles_from_end;
  if (int(place.row) < 0) return {};
  return tile_at(place, {call.table.cu_seqlens_q, call.q_len, size, 1, true});
}

uint row_offset(View view, Sequence sequence, int head, int row) {
  return offset_of(view, sequence.batch_index, head, sequence.rows.lo + row);
}

// Numbers a row among all the rows of the call.
uint row_number(Sequence sequence, int head, int row) {
  const Attention call = params.attention;
  const uint batch_index = call.table.cu_seqlens_q == kAbsent ? sequence.batch_index : 0;
  return (batch_index * call.heads + head) * call.q_len + sequence.rows.lo + row;
}

// Returns where in the table's binding a row's lse lies. Its delta follows.
uint row_statistics_offset(Sequence sequence, int head, int row) {
  return params.views[BIND_TABLE].origin + params.attention.table.row_statistics + 2 * row_number(sequence, head, row);
}

// Returns the row's lse and delta. A row that sees no key has an lse of 0 here, so that its P comes out as 0. A row
// past the sequence's end gets the last row's statistics.
float2 row_statistics_of(Sequence sequence, int head, int row) {
  const uint offset = row_statistics_offset(sequence, head, lesser(row, length_of(sequence.rows) - 1));
  return asfloat(uint2(table[offset], table[offset + 1]));
}

uint row_factor_offset(Sequence sequence, int head, int row) {
  return params.views[BIND_TABLE].origin + params.attention.table.row_factors + row_number(sequence, head, row);
}

// Returns the factor that portable/row_factors.slang found. A row past the sequence's end gets the last row's.
float row_factor_of(Sequence sequence, int head, int row) {
  return asfloat(table[row_factor_offset(sequence, head, lesser(row, length_of(sequence.rows) - 1))]);
}

// Limits a score's distance from its row's lse. Beside a huge bias, a score that rounds otherwise than it did in
// forward could lie far above the lse. This keeps a NaN, which min() may not.
float at_most_zero(float distance) { return select(distance > 0, 0, distance); }
