// How decode reads k and v: straight into registers, in pieces of 16 bytes, eight at a time for each thread.
#pragma once

#include "rules/paging.h"
#include "shader/kernels/decode/splits.slang"

INPUT(BIND_K, uint4, k);
INPUT(BIND_V, uint4, v);

static const int kQuads = LINES / kQuad;  // a quad here is one number for each of four lines

static int thread;

int piece_width() { return key_format == kF32 ? kQuad : kOctet; }

float element_of(uint4 piece, int number) {
  return key_format == kF32 ? asfloat(piece[number % kQuad]) : widened(piece[number / 2], key_format)[number % 2];
}

// Of the row that begins at `start`.
uint4 fetch_piece(Input<uint4> buffer, View view, uint start, int piece) {
  if (loose_keys == 0) return buffer[start + piece];
  return gather(buffer, key_format, start, view.stride.column, piece * piece_width(), view.columns, piece_width());
}

// Where each key's rows of k and v begin, for this step and the next. They count pieces, or in a loose cache elements.
groupshared uint2 key_starts[2 * STEP];

// A group's lines are the rows of all the query heads of one KV head, with the heads of a row adjacent.
groupshared int line_rows[LINES];
groupshared int line_heads[LINES];

int4 lines_of(int quad) { return kQuad * quad + int4(0, 1, 2, 3); }

int4 rows_of(int quad) {
  const int4 lines = lines_of(quad);
  return {line_rows[lines.x], line_rows[lines.y], line_rows[lines.z], line_rows[lines.w]};
}

int4 heads_of(int quad) {
  const int4 lines = lines_of(quad);
  return {line_heads[lines.x], line_heads[lines.y], line_heads[lines.z], line_heads[lines.w]};
}

struct Task {
  Sequence sequence;
  int kv_head;
  Range keys;

  void share_lines(int first_line) {
    if (thread >= LINES) return;
    const uint line = first_line + thread;
    const uint group_size = params.attention.group_size;
    line_rows[thread] = line / group_size;
    line_heads[thread] = kv_head * group_size + line % group_size;
  }

  // Keys past the end read the last one again, which spares the loads a condition.
  uint2 starts_of(int key) {
    PageRow place = {sequence.entry, sequence.keys.lo + lesser(key, keys.hi - 1)};
    const Table offsets = params.attention.table;
    if (offsets.pages != kAbsent) {
      place = page_row(place.row, params.page_size);
      const uint listed = table_word(offsets.pages, sequence.entry * offsets.pages_per_entry + place.page);
      place.page = listed_page(asint(listed), params.page_count);
    }
    return uint2(offset_of(params.views[BIND_K], place.page, kv_head, place.row),
                 offset_of(params.views[BIND_V], place.page, kv_head, place.row)) / uint(loose_keys == 0 ? piece_width() : 1);
  }
};
