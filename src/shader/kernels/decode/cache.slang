// Decode reads k and v straight into registers, in chunks, eight at a time for each thread. A chunk is 16 bytes, or a
// vec8 of a quantised row.
#pragma once

#include "shader/kernels/splits.slang"
#include "shader/kernels/quantised.slang"
#include "shader/kernels/walk.slang"

INPUT(BIND_K, Unit, k);
INPUT(BIND_V, Unit, v);
INPUT(BIND_KEY_INDICES, int, key_indices);

static const int kRowVec4s = BLOCK_M / kVec4;  // A vec4 here holds one number for each of four rows.

static int thread;

int chunk_width(uint format) { return format == kF32 ? kVec4 : kVec8; }
int k_width() { return chunk_width(key_format); }
int v_width() { return chunk_width(value_format); }
int k_columns() { return elements_of(params.views[BIND_K], key_format); }
int v_columns() { return elements_of(params.views[BIND_V], value_format); }

// Of a quantised chunk this gives a code, which must still be multiplied by the step.
float element_of(Fetched chunk, uint format, int number) {
  if (is_quantised(format)) return codes_of(chunk, format, number / kVec4)[number % kVec4];
  return format == kF32 ? asfloat(chunk.words[number % kVec4]) : widened(chunk.words[number / 2], format)[number % 2];
}

// Gives the start of a row, as fetch_chunk takes it, from the offset of its first element.
uint start_of(uint offset, uint format) {
  if (unaligned_kv != 0 || is_quantised(format)) return offset;
  return offset / chunk_width(format);
}

// Fetches a chunk of the row of k or v that begins at `start`. A listed key that is skipped gives zeros.
Fetched fetch_chunk(Input<Unit> buffer, View view, uint format, uint start, int chunk) {
  if (lists_keys != 0 && start == kAbsent) return {uint4(0), 0};
  const int width = chunk_width(format);
  if (unaligned_kv != 0 && !has_blocks(format)) {
    return {gather(buffer, format, start, view.stride.column, chunk * width, view.columns, width), 0};
  }
  if (is_quantised(format)) return fetch_codes(buffer, format, start, chunk * width, width);
  return {chunk_at(buffer, start + chunk), 0};
}

// These say where each key's rows of k and v begin, for this tile and the next.
groupshared uint2 key_starts[2 * BLOCK_N];

// With packed GQA, a group's rows are the queries of all the query heads of one KV head. The heads of one query are
// adjacent. With key_indices, a group has only one query.
groupshared int row_queries[BLOCK_M];
groupshared int row_heads[BLOCK_M];

int4 packed_rows(int vec4) { return kVec4 * vec4 + int4(0, 1, 2, 3); }

int4 queries_of(int vec4) {
  const int4 rows = packed_rows(vec4);
  return {row_queries[rows.x], row_queries[rows.y], row_queries[rows.z], row_queries[rows.w]};
}

int4 heads_of(int vec4) {
  const int4 rows = packed_rows(vec4);
  return {row_heads[rows.x], row_heads[rows.y], row_heads[rows.z], row_heads[rows.w]};
}

struct Split {
  Sequence sequence;
  int kv_head;
  Range keys;
  int first_row;

  int first_query() { return first_row / params.attention.group_size; }

  Walk walk() {
    const int group_size = params.attention.group_size;
    const Range queries = {first_query(), (first_row + BLOCK_M - 1) / group_size + 1};
    return Walk(sequence, {kv_head * group_size, (kv_head + 1) * group_size}, queries, keys);
  }

  void publish_rows() {
    if (thread >= BLOCK_M) return;
    const uint row = first_row + thread;
    const uint group_size = params.attention.group_size;
    int query = row / group_size;
    if (lists_keys != 0 && query != first_query()) query = sequence.band.rows;
    row_queries[thread] = query;
    row_heads[thread] = kv_head * group_size + row % group_size;
  }

  // Returns the key at a place in the split. Where a list has none that its query sees, this is the end of the band.
  int key_at(int place) {
    if (lists_keys == 0) return place;
    const View view = params.views[BIND_KEY_INDICES];
    const uint list = row_offset(view, sequence, kv_head, first_query());
    const int key = key_indices[list + lesser(place, keys.hi - 1) * view.stride.column];
    return select(place < keys.hi && sees(sequence.band, first_query(), key), key, sequence.band.keys);
  }

  // Without a list, keys past the end read the last one again, which spares the loads a condition.
  uint2 starts_of(int number) {
    int key = lesser(number, keys.hi - 1);
    if (lists_keys != 0) key = key_at(number);
    if (lists_keys != 0 && key == sequence.band.keys) return kAbsent;
    PageRow place = {sequence.batch_index, sequence.keys.lo + key};
    if (params.attention.table.pages != kAbsent) place = paged_row(first_listed_page(sequence.batch_index), place.row);
    return {start_of(offset_of(params.views[BIND_K], place.page, kv_head, place.row), key_format),
            start_of(offset_of(params.views[BIND_V], place.page, kv_head, place.row), value_format)};
  }
};
