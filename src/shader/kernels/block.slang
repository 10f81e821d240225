// A Block is some rows of one head of a tensor. The tiled kernels load q, k, v and d_out through it.
#pragma once

#include "shader/kernels/quantised.slang"
#include "shader/kernels/sequence.slang"

// Nothing past `rows` or `columns` is ever read.
struct Block {
  uint origin;
  uint stride;
  uint format;
  int rows;
  int columns;
  // In a paged cache the origin is the head's in page 0, and the rows are the keys from `first_key` on.
  bool is_paged;
  uint page_stride;
  uint first_listed;
  int first_key;
  // In k and v, the rows before `first_in_use` may hold anything, as may their entries in the page table.
  bool is_kv;
  int first_in_use;
  uint column_stride;
  // With kPacks, the origin of a block that is not k or v is its sequence's, and the rows are those from `first_row` on.
  uint head_stride;
  int first_row;

  bool is_packed() { return !is_kv && packs != 0; }

  // An unaligned block has any strides and any count of columns, and is read element by element.
  bool is_unaligned() { return is_kv && unaligned_kv != 0 && !has_blocks(format); }

  bool holds(int row, int column) { return row < rows && column < columns; }

  uint offset(int row, int column) {
    if (is_packed()) {
      return origin + query_of(first_row + row) * stride + member_of(first_row + row) * head_stride + column;
    }
    if (!is_paged) return origin + row * stride + column;
    const PageRow place = paged_row(first_listed, first_key + row);
    return origin + place.page * page_stride + place.row * stride + column;
  }

  int nearest_row(int row) {
    if (hides_first_keys == 0) return lesser(row, rows - 1);
    return clamped(row, first_in_use, rows - 1);
  }

  uint4 gathered(Input<Unit> buffer, int row, int column, int count) {
    return gather(buffer, format, offset(row, 0), column_stride, column, columns, count);
  }

  Fetched nearest_codes(Input<Unit> buffer, int row, int column, int count) {
    return fetch_codes(buffer, format, offset(nearest_row(row), 0), lesser(column, columns - count), count);
  }

  // Gives zeros outside the rows in use and past the columns. The block must be aligned.
  Fetched fetch(Input<Unit> buffer, int row, int column) {
    Fetched vec4 = {uint4(0), 0};
    if (row >= first_in_use && holds(row, column)) {
      vec4.offset = offset(row, column);
      vec4.words = fetch_vec4(buffer, format, vec4.offset);
    }
    return vec4;
  }

  // Past the ends this reads the nearest row or vec4 again, which spares the load a branch. The block must have a row
  // in use.
  Fetched fetch_nearest_vec4(Input<Unit> buffer, int row, int column) {
    if (is_unaligned()) return {gathered(buffer, nearest_row(row), column, kVec4), 0};
    if (is_quantised(format)) return nearest_codes(buffer, row, column, kVec4);
    const uint nearest = offset(nearest_row(row), lesser(column, columns - kVec4));
    return {fetch_vec4(buffer, format, nearest), nearest};
  }

  // Does the same for a vec8. Decoding the result gives its first half.
  Fetched fetch_nearest_vec8(Input<Unit> buffer, int row, int column) {
    const int nearest = nearest_row(row);
    if (is_unaligned()) return {gathered(buffer, nearest, column, kVec8), 0};
    if (is_quantised(format)) return nearest_codes(buffer, row, column, kVec8);
    if (is_paged || is_packed()) return {chunk_at(buffer, offset(nearest, lesser(column, columns - kVec8)) / kVec8), 0};
    return {chunk_at(buffer, (origin + nearest * stride) / kVec8 + uint(lesser(column, columns - kVec8)) / kVec8), 0};
  }

  float4 decoded(Fetched vec4) {
    if (is_quantised(format)) return codes_of(vec4, format, 0) * step_of(vec4, format);
    return decoded_vec4(vec4.words, format, vec4.offset);
  }
};

// Returns the rows from `first` to `end` of a sequence that begins at row `start` of the tensor.
Block block_of(View view, uint format, int batch_index, int head, int start, int first, int end) {
  return {offset_of(view, batch_index, head, start + first), view.stride.row, format, end - first, int(view.columns),
          false, 0, 0, 0, false, 0, view.stride.column, view.stride.head, first};
}

// Does the same for a tensor that has a row for each query, where `first` counts the rows of packed GQA.
Block packed_block_of(View view, uint format, int batch_index, int head, int start, int first, int queries) {
  Block block = block_of(view, format, batch_index, head, start, first, queries * packed_heads());
  if (packs != 0) block.origin = offset_of(view, batch_index, head, start);
  return block;
}

// Returns the block of q or d_out that begins at row `first`.
Block query_block(View view, Sequence sequence, int head, int first) {
  return packed_block_of(view, query_format, sequence.batch_index, head, sequence.rows.lo, first, sequence.band.rows);
}

// Returns the block of k or v that begins at key `first`.
Block kv_block(View view, uint format, Sequence sequence, int kv_head, int first) {
  Block block = block_of(view, format, sequence.batch_index, kv_head, sequence.keys.lo, first, sequence.band.keys);
  block.first_in_use = first_key_in_use(sequence.band) - first;
  block.is_kv = true;
  block.columns = elements_of(view, format);
  if (paged == 0) return block;
  block.origin = offset_of(view, 0, kv_head, 0);
  block.is_paged = true;
  block.page_stride = view.stride.batch;
  block.first_listed = first_listed_page(sequence.batch_index);
  block.first_key = first;
  return block;
}

Block k_block(Sequence sequence, int kv_head, int first) {
  return kv_block(params.views[BIND_K], key_format, sequence, kv_head, first);
}

Block v_block(Sequence sequence, int kv_head, int first) {
  return kv_block(params.views[BIND_V], value_format, sequence, kv_head, first);
}

// A result covers all that its sequence owns, and is zero past the lengths.
Block result_block(View view, Tile tile, int head, Range owned) {
  return packed_block_of(view, view.format, tile.sequence.batch_index, head, owned.lo, tile.first, length_of(owned));
}
