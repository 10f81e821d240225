// Decode reads k and v straight into registers, in chunks of 16 bytes, eight at a time for each thread.
#pragma once

#include "shader/kernels/decode/splits.slang"

INPUT(BIND_K, uint4, k);
INPUT(BIND_V, uint4, v);

static const int kRowVec4s = BLOCK_M / kVec4;  // A vec4 here holds one number for each of four rows.

static int thread;

int chunk_width(uint format) { return format == kF32 ? kVec4 : kVec8; }
int k_width() { return chunk_width(key_format); }
int v_width() { return chunk_width(value_format); }

float element_of(uint4 chunk, uint format, int number) {
  return format == kF32 ? asfloat(chunk[number % kVec4]) : widened(chunk[number / 2], format)[number % 2];
}

// Fetches a chunk of the row of k or v that begins at `start`.
uint4 fetch_chunk(Input<uint4> buffer, View view, uint format, uint start, int chunk) {
  if (unaligned_kv == 0) return buffer[start + chunk];
  const int width = chunk_width(format);
  return gather(buffer, format, start, view.stride.column, chunk * width, view.columns, width);
}

// These say where each key's rows of k and v begin, for this tile and the next. They count chunks, or in an unaligned
// cache elements.
groupshared uint2 key_starts[2 * BLOCK_N];

// With packed GQA, a group's rows are the queries of all the query heads of one KV head. The heads of one query are
// adjacent.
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

  void publish_rows(int first_row) {
    if (thread >= BLOCK_M) return;
    const uint row = first_row + thread;
    const uint group_size = params.attention.group_size;
    row_queries[thread] = row / group_size;
    row_heads[thread] = kv_head * group_size + row % group_size;
  }

  // Keys past the end read the last one again, which spares the loads a condition.
  uint2 starts_of(int key) {
    PageRow place = {sequence.batch_index, sequence.keys.lo + lesser(key, keys.hi - 1)};
    if (params.attention.table.pages != kAbsent) place = paged_row(first_listed_page(sequence.batch_index), place.row);
    const uint2 elements = {offset_of(params.views[BIND_K], place.page, kv_head, place.row),
                            offset_of(params.views[BIND_V], place.page, kv_head, place.row)};
    if (unaligned_kv != 0) return elements;
    return elements / uint2(k_width(), v_width());
  }
};
