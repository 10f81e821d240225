// This file takes a group through the columns of S. All the group's subgroups branch alike, which drivers can see and
// make use of.
#pragma once

#include "shader/kernels/matrix/subgroup.slang"

// The plain kernels have a copy of their loop for the steps that need no mask, which saves up to a tenth.
#define EACH_STEP(steps)                                                      \
  [ForceUnroll] for (int loop = 0; loop < 2; ++loop) if (loop >= int(general)) \
      [loop] for (int end = steps.end_of_loop(loop); steps.column < end; steps.column += BLOCK_N)

// A kernel goes `do { EACH_STEP(steps) ... } while (steps.resume())`.
struct Steps {
  Head head;
  int first_row;  // This is the subgroup's.
  bool is_empty;
  Range unmasked;  // The band hides nothing in these columns.
  Walk walk;
  Run run;
  int column;  // The step begins here.
  // Where the only mask is one range for each row, a lane keeps its row's, so that a partial tile waits for no load.
  bool holds_range;
  Range held_range;

  __init(Tile tile, Head owner) {
    const Band band = tile.sequence.band;
    const Range rows = queries_of({tile.first, tile.first + BLOCK_M});
    const Range columns = columns_of(band, rows);
    // Tiles of keys begin at the first key in use, so that none loads the keys before it, which may hold anything.
    const int origin = kTransposed ? 0 : first_key_in_use(band);
    const Range tiles = tiles_touching({columns.lo - origin, columns.hi - origin}, BLOCK_N);
    head = owner;
    first_row = tile.first + subgroup_first_row();
    is_empty = tiles.hi <= tiles.lo;
    unmasked = unmasked_columns(tile.sequence, rows);
    walk = walk_of(head, rows, {origin + tiles.lo * BLOCK_N, origin + tiles.hi * BLOCK_N});
    run = walk.take_run();
    column = run.first;
    holds_range = false;
    held_range = {};
    if (masked == 0) return;
    if (kTransposed) return;
    holds_range = and(range_count() == 1, !or(has_dense_mask(), is_present(params.masks.blocks)));
    const int query = lesser(place_of_word(0, first_row, 0).x, length_of(head.sequence.rows) - 1);
    if (holds_range) held_range = key_range(head.sequence, head.number, query, 0);
  }

  // Queries past the length may take part unmasked, as zeros, and are cleared at the end. They may not where they would
  // bring in masks or biases of their own.
  static Range unmasked_columns(Sequence sequence, Range rows) {
    if (kTransposed) return rows_of_every_key(sequence.band, rows);
    if ((general != 0 || masked != 0) && sequence.band.rows < lesser(rows.hi, length_of(sequence.rows))) return {0, 0};
    return keys_of_every_row(sequence.band, rows);
  }

  bool is_cut_by_masks() { return masked != 0 && and(run.is_partial, has_masks()); }

  // Loop 0 takes the steps that need no mask, and loop 1 those before or after them.
  int end_of_loop(int loop) {
    if (general != 0) return run.end;
    const bool is_early = and(!is_cut_by_masks(), column < unmasked.lo);
    if (loop == 1) return select(is_early, lesser(run.end, unmasked.lo), run.end);
    return select(or(is_cut_by_masks(), is_early), 0, lesser(run.end, unmasked.hi - BLOCK_N + 1));
  }

  // Tells whether steps are left.
  [mutating] bool resume() {
    if (general == 0 && column < run.end) return true;
    if (!walk.has_more_runs()) return false;
    run = walk.take_run();
    column = run.first;
    return true;
  }

  int next_column() { return run.ahead(column + BLOCK_N); }

  // Returns the subgroup's first fragment of the step.
  FragmentInfo info(int loop) {
    FragmentInfo at = {head, first_row, column, run.is_partial, Shown.all(), 0};
    if (loop == 0) return at;
    const bool is_cut = or(is_cut_by_masks(), or(column < unmasked.lo, column + BLOCK_N > unmasked.hi));
    [branch] if (general == 0 || is_cut) at.shown = shown();
    return at;
  }

  Shown shown() {
    if (masked == 0) return Shown.by_band(head.sequence.band, first_row, column);
    TileBits bits = {};
    if (holds_range) {
      [ForceUnroll] for (int i = 0; i < kLaneWords; ++i) {
        const int2 word = place_of_word(i, first_row, column);
        bits.words[i] = band_bits(head.sequence.band, word.x, word.y) & bits_of_range(held_range, word.y);
      }
    } else {
      bits = tile_bits(head, first_row, column);
    }
    return Shown.by_bits(bits);
  }
};
