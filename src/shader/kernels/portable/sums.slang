// The five-product backward adds up the gradients in f32 in the workspace, with no two groups at the same element.
//
// A group holds a tile of keys, and adds to the rows of dq that it goes through. The tiles are dealt in turn to a few
// slots, each of which has a dq of its own. Those that share a slot keep apart by going in rounds: the queries are cut
// into as many chunks, and in each round, which is a dispatch, each of those tiles takes another chunk. Where the tiles
// are too few to fill the device, the queries are first cut into parts, each of which has a dk and a dv of its own.
//
// Each KV head has these rows: a spare one, dq for each query head and slot, dk for each part, and dv for each part.
#pragma once

#include "shader/kernels/sequence.slang"

int slot_count() { return params.repeats.batch; }
int part_count() { return params.repeats.head; }
int round_count() { return params.repeats.row; }
int round_number() { return params.repeats.column; }

int first_dq_row(int member, int slot) { return 1 + (member * slot_count() + slot) * params.attention.q_len; }
int first_dk_row(int part) { return first_dq_row(params.attention.group_size, 0) + part * params.attention.kv_len; }
int first_dv_row(int part) { return first_dk_row(part_count() + part); }

// Rows is a gradient's place among the sums. Its offsets count vec4s.
struct Rows {
  uint origin;
  uint spare;  // No thread writes here.
  uint stride;
  int count;

  __init(View sums, int batch_index, int kv_head, int first, int rows) {
    origin = offset_of(sums, batch_index, kv_head, first) / kVec4;
    spare = offset_of(sums, batch_index, kv_head, 0) / kVec4;
    stride = sums.stride.row / kVec4;
    count = rows;
  }

  bool holds(int row, int column) { return and(row < count, column < kVec4 * stride); }
  uint offset(int row, int column) { return origin + row * stride + uint(column) / kVec4; }
};
