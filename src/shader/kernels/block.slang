// Some lines of one head of a tensor.
#pragma once

#include "rules/paging.h"
#include "shader/kernels/sequence.slang"

// A quad, or an octet, on its way from memory.
struct Fetched {
  uint4 words;
  uint offset;

  // Of an octet.
  Fetched second_quad() { return {words.zwzw, 0}; }
};

// Nothing past `lines` or `columns` is ever read.
struct Block {
  uint origin;
  uint stride;
  uint format;
  int lines;
  int columns;
  // In a paged cache the origin is the head's in page 0, and the lines are keys from `first_key` on.
  bool is_paged;
  uint page_stride;
  uint first_listed;
  int first_key;
  // Of k and v, the lines before `first_in_use` may hold anything, as may their entries in the page table.
  bool is_of_keys;
  int first_in_use;
  uint column_stride;

  // A loose block has any strides and any count of columns, and is read element by element.
  bool is_loose() { return is_of_keys && loose_keys != 0; }

  bool holds(int line, int column) { return line < lines && column < columns; }

  uint offset(int line, int column) {
    if (!is_paged) return origin + line * stride + column;
    const PageRow place = page_row(first_key + line, params.page_size);
    const int listed = asint(table_word(params.attention.table.pages, first_listed + place.page));
    return origin + listed_page(listed, params.page_count) * page_stride + place.row * stride + column;
  }

  int nearest_line(int line) {
    if (windowed == 0) return lesser(line, lines - 1);
    return clamped(line, first_in_use, lines - 1);
  }

  uint4 gathered(Input<uint4> buffer, int line, int column, int count) {
    return gather(buffer, format, offset(line, 0), column_stride, column, columns, count);
  }

  // Zeros, outside the lines in use and past the columns. The block must not be loose.
  Fetched fetch(Input<uint4> buffer, int line, int column) {
    Fetched quad = {uint4(0), 0};
    if (line >= first_in_use && holds(line, column)) {
      quad.offset = offset(line, column);
      quad.words = fetch_quad(buffer, format, quad.offset);
    }
    return quad;
  }

  // Past the ends it reads the nearest line or quad again, which spares the load a branch. The block must have a line in
  // use.
  Fetched fetch_nearest(Input<uint4> buffer, int line, int column) {
    if (is_loose()) return {gathered(buffer, nearest_line(line), column, kQuad), 0};
#ifdef COUNTS_IN_QUADS  // so that the line's part of the index leaves a loop over columns
    if (format == kF32 && !is_paged) {
      return {buffer[(origin + nearest_line(line) * stride >> 2) + (uint(lesser(column, columns - kQuad)) >> 2)], 0};
    }
#endif
    const uint nearest = offset(nearest_line(line), lesser(column, columns - kQuad));
    return {fetch_quad(buffer, format, nearest), nearest};
  }

  // The same for an octet, of which the first quad is the one to decode.
  Fetched fetch_nearest_octet(Input<uint4> buffer, int line, int column) {
    const int nearest = nearest_line(line);
    if (is_loose()) return {gathered(buffer, nearest, column, kOctet), 0};
    if (is_paged) return {buffer[offset(nearest, lesser(column, columns - kOctet)) / kOctet], 0};
    return {buffer[(origin + nearest * stride) / kOctet + uint(lesser(column, columns - kOctet)) / kOctet], 0};
  }

  float4 decoded(Fetched quad) { return decoded_quad(quad.words, format, quad.offset); }
};

// The lines from `first` to `end` of a sequence that begins at line `start` of the tensor.
Block block_of(View view, uint format, int entry, int head, int start, int first, int end) {
  return {offset_of(view, entry, head, start + first), view.stride.row, format, end - first, int(view.columns),
          false, 0, 0, 0, false, 0, view.stride.column};
}

// Of q or d_out.
Block rows_of(View view, Sequence sequence, int head, int first) {
  return block_of(view, query_format, sequence.entry, head, sequence.rows.lo, first, sequence.band.rows);
}

// Of k or v.
Block keys_of(View view, Sequence sequence, int kv_head, int first) {
  Block block = block_of(view, key_format, sequence.entry, kv_head, sequence.keys.lo, first, sequence.band.keys);
  block.first_in_use = first_key_in_use(sequence.band) - first;
  block.is_of_keys = true;
  if (paged == 0) return block;
  block.origin = offset_of(view, 0, kv_head, 0);
  block.is_paged = true;
  block.page_stride = view.stride.batch;
  block.first_listed = sequence.entry * params.attention.table.pages_per_entry;
  block.first_key = first;
  return block;
}

// A result covers all that its sequence owns, and is zero past the lengths.
Block result_block(View view, Tile tile, int head, Range owned) {
  return block_of(view, view.format, tile.sequence.entry, head, owned.lo, tile.first, length_of(owned));
}
