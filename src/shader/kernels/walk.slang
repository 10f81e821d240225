// A group goes through the columns of S in steps of BLOCK_N. This file takes it past those that the tile mask hides,
// and tells it where it must read the masks and the bias. All that it reads is the same for the whole group, so WGSL
// allows barriers that depend on it.
#pragma once

#include "shader/kernels/scores.slang"

// A Run is adjacent steps that are all partial or all full. The kernels that fetch ahead have an inner loop for it,
// which is then as tight as a plain call's.
struct Run {
  int first;
  int end;
  int gap;  // This many hidden columns follow.
  bool is_partial;

  // Gives the column that is truly taken in place of one further on. It knows of no gap but its own.
  int ahead(int column) { return column + select(column < end, 0, gap); }
};

struct Walk {
  int first;  // The step begins at this column.
  int end;
  // This tells whether a mask or the bias may change some score of the step. Without a tile mask, any may.
  bool is_partial;
  int run_end;  // The next steps that end by this column are like this one.
  // The group's rows lie in one or two lines of the tile mask, for each of its heads.
  uint2 lines;
  int heads;
  int first_tile;
  int last_tile;

  // `steps` begins at the first step, and `rows` has at most 2 * kMaskBlock of the rows of S.
  __init(Sequence sequence, Range query_heads, Range rows, Range steps) {
    const View view = flags_view();
    const Band band = sequence.band;
    const int varlen_tile = first_tile_row_of(sequence);
    const int log2_rows = kTransposed ? params.masks.log2_tile_keys : params.masks.log2_tile_rows;
    const int2 ends = {rows.lo, lesser(rows.hi, kTransposed ? band.keys : band.rows) - 1};
    first = steps.lo;
    end = steps.hi;
    is_partial = true;
    run_end = kPositionLimit;
    lines = offset_of(view, sequence.batch_index, query_heads.lo, kTransposed ? 0 : varlen_tile) +
            (uint2(ends) >> log2_rows) * view.stride.row;
    heads = select(view.stride.head == 0, 1, length_of(query_heads));
    first_tile = kTransposed ? varlen_tile : 0;
    last_tile = (lesser(steps.hi, kTransposed ? band.rows : band.keys) - 1) >> log2_columns();
    if (masked != 0) seek();
  }

  static View flags_view() {
    if (kTransposed) return params.masks.by_keys;
    return params.masks.by_rows;
  }

  static int log2_columns() { return kTransposed ? params.masks.log2_tile_rows : params.masks.log2_tile_keys; }

  // Returns the bits of the tiles from `tile` to the end of its word: in x the visible ones, and in y the full ones.
  uint2 flags_from(int tile) {
    const uint number = first_tile + tile;
    uint2 flags = {0, ~0U};
    [loop] for (int head = 0; head < heads; ++head) {
      const uint2 at = lines + (head * flags_view().stride.head + number / 32 * 2);
      flags.x |= table_word(0, at.x) | table_word(0, at.y);
      flags.y &= table_word(1, at.x) & table_word(1, at.y);
    }
    return flags >> (number % 32);
  }

  // Moves on to the first step that touches a visible tile, and finds how far the tiles are alike from there.
  // The steps through key_indices are not keys, and so pass over nothing.
  [mutating] void seek() {
    if (or(first >= end, or(lists_keys != 0, !is_present(flags_view())))) return;
    int tile = first >> log2_columns();
    uint2 flags = 0;
    [loop] while (tile <= last_tile) {
      flags = flags_from(tile);
      if (flags.x != 0) break;
      tile += 32 - ((first_tile + tile) & 31);
    }
    const uint hidden = min(firstbitlow(flags.x), 31U);
    tile += hidden;
    if (tile > last_tile) {
      first = end;
      return;
    }
    const int start = tile << log2_columns();
    first += greater(start - first, 0) & -BLOCK_N;
    flags >>= hidden;
    const bool is_full = (flags.y & 1) != 0;
    const int alike = min(firstbitlow(~select(is_full, flags.y, flags.x & ~flags.y)), 32U);
    run_end = select(first < start, 0, lesser(tile + alike, last_tile + 1) << log2_columns());
    is_partial = or(!is_full, first + BLOCK_N > run_end);
  }

  bool is_done() { return first >= end; }

  [mutating] void advance() {
    first += BLOCK_N;
    if (masked != 0 && first + BLOCK_N > run_end) seek();
  }

  // Goes past a run, which is empty if the walk is done.
  [mutating] Run take_run() {
    Run run = {first, end, 0, is_partial};
    if (masked == 0) return run;
    run.end = lesser(first + greater((run_end - first) & -BLOCK_N, BLOCK_N), end);
    first = run.end;
    seek();
    run.gap = first - run.end;
    return run;
  }

  // Without kMasked there is only one run, and compilers can see that.
  bool has_more_runs() {
    if (masked == 0) return false;
    return !is_done();
  }
};

Walk walk_of(Head head, Range rows, Range steps) {
  return Walk(head.sequence, {head.number, head.number + 1}, rows, steps);
}
