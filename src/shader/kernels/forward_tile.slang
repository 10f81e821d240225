// This file says what one group of a tiled forward kernel computes, and how its rows end. The grid's axes are the
// batch, the heads, the tiles of rows, and the runs of BLOCK_D columns of O. With kPacks the heads are the KV heads.
// With kSplits the last axis has those runs once for each split of the keys, and the result is the splits' workspace.
#pragma once

#include "shader/kernels/bad_sequence.slang"
#include "shader/kernels/splits.slang"

OUTPUT(BIND_LSE, uint, lse);
OUTPUT(BIND_RESULT, ResultUnit, result);

#ifdef ASKS_FOR_SPLITS  // Asking at run time, in place of kSplits, saves a pipeline.
bool is_split() { return params.decode.column_runs != 0; }
#else
bool is_split() { return splits != 0; }
#endif

struct ForwardTile {
  // Its head is the first of those that are packed, and its column is the run.
  Index place;
  // Its rows are those of packed GQA. In a split, its band has only that split's keys.
  Tile tile;
  int split;
  bool has_rows;

  __init(uint group) {
    place = place_of_rows(group);
    place.head *= packed_heads();
    tile = forward_tile_at(place, BLOCK_M);
    split = 0;
    has_rows = tile.first < length_of(tile.sequence.rows) * packed_heads();
    if (is_split()) keep_to_split();
  }

  // The combine answers for the rows past the length, and for a bad sequence.
  [mutating] void keep_to_split() {
    split = place.column / params.decode.column_runs;
    place.column %= params.decode.column_runs;
    const SplitKv all = SplitKv(tile.sequence.band);
    has_rows = and(and(split < all.count(), !tile.sequence.is_bad), tile.first < used_rows());
    const Range keys = all.keys_of(select(has_rows, split, 0));
    tile.sequence.band.start = keys.lo;
    tile.sequence.band.keys = keys.hi;
  }

  int used_rows() { return tile.sequence.band.rows * packed_heads(); }

  // Answers for a bad sequence.
  void answer_with_nan(int thread) {
    static_assert(BLOCK_M <= THREADS, "each row has a thread");
    fill_with_nan(result, params.views[BIND_RESULT], tile, place, tile.sequence.rows, thread);
    if (place.column == 0 && has_lse_at(thread)) lse[lse_offset(thread)] = kNanBits;
  }

  // From here on, `row` counts from the tile's first.
  bool has_lse_at(int row) {
    const int rows = lesser(length_of(tile.sequence.rows) * packed_heads() - tile.first, BLOCK_M);
    return and(is_present(params.views[BIND_LSE]), row < rows);
  }

  int head_at(int row) { return place.head + member_of(tile.first + row); }

  uint lse_offset(int row) {
    return row_offset(params.views[BIND_LSE], tile.sequence, head_at(row), query_of(tile.first + row));
  }

  // O goes here, which is out or the split's partial results.
  Block out_block() {
    Block block = result_block(params.views[BIND_RESULT], tile, place.head, tile.sequence.rows);
    if (!is_split()) return block;
    block.origin += kVec4 * (split * params.decode.partial_vec4s + 1);
    block.format = kF32;
    block.columns = kVec4 * (params.decode.partial_vec4s - 1);
    return block;
  }

  // Returns the factor for a row of O. If `stores` is set, this also stores the row's lse, or in a split its state.
  float end_row(int row, SoftmaxState state, bool stores) {
    const bool is_first_run = and(stores, place.column == 0);
    if (is_split()) {
      const Block block = out_block();
      if (and(is_first_run, row < block.rows)) {
        store_f32_vec4(result, block.offset(row, 0) - kVec4, float4(state.max, state.sum, 0, 0));
      }
      return select(state.sum == 0, 0.0F, 1.0F);
    }
    const SoftmaxResult end = finish_row(state, head_at(row));
    if (and(is_first_run, has_lse_at(row))) lse[lse_offset(row)] = asuint(end.lse);
    return end.factor * (kQuantised ? v_scale_of(tile.sequence, place.head) : 1);
  }
};
