// All the subgroups of a group read their B operands from a stage in shared memory. A stage holds BLOCK_N rows of K and
// V, or with kTransposed of Q and dO. There are two stages, so that a tile needs only one barrier, and the next tile's
// rows are fetched into registers during this one's arithmetic.
#pragma once

#include "shader/kernels/matrix/subgroup.slang"

INPUT(BIND_Q, Unit, q);
INPUT(BIND_K, Unit, k);
INPUT(BIND_V, Unit, v);

// Gives a vec8 of k or v as Elements. Of a block of k it gives the codes, since its values may have too many bits.
uint4 staged_vec8(Fetched vec8, uint format, bool is_k) {
  if (!is_quantised(format)) return vec8.words;
  uint4 pairs;
  [ForceUnroll] for (int side = 0; side < 2; ++side) {
    float4 values = codes_of(vec8, format, side);
    if (format == kE4m3 || !is_k) values *= step_of(vec8, format);
    if (format != kE4m3 && !is_k) {
      [ForceUnroll] for (int i = 0; i < kVec4; ++i) values[i] = ready_to_convert(values[i]);
    }
    pairs[2 * side] = converted_pair(values.xy);
    pairs[2 * side + 1] = converted_pair(values.zw);
  }
  return pairs;
}

// This is a thread's part of BLOCK_N rows of one input. Past the ends it takes the last row or vec8 again, which spares
// the load a branch; those meet a P or dS of 0, or the zeros of InputRows. The sequence must have a row.
struct Prefetch {
  static const int kPerRow = HEAD_DIM / 8;
  static const int kCount = (BLOCK_N * kPerRow + THREADS - 1) / THREADS;
  static const int kRounds = (kBlocks * BLOCK_N + THREADS - 1) / THREADS;
  Fetched vec8s[kCount];
  Fetched steps[kRounds];  // Only for a k of blocks, the threads also take the rows' steps, one each, block by block.

  static int row(int i) { return thread / kPerRow + i * (THREADS / kPerRow); }
  static int vec8() { return thread % kPerRow; }
  static bool is_wanted(int i) { return or(BLOCK_N * kPerRow % THREADS == 0, row(i) < BLOCK_N); }

  [ForceInline] __init(Input<Unit> buffer, Block block) {
    static_assert(THREADS % kPerRow == 0, "threads fetch whole rows");
    [ForceUnroll] for (int i = 0; i < kCount; ++i) vec8s[i] = block.fetch_nearest_vec8(buffer, row(i), vec8() * kVec8);
    steps = {};
  }

  [ForceInline] [mutating] void fetch_steps(Block block) {
    [ForceUnroll] for (int i = 0; i < kRounds; ++i) {
      const int number = thread + i * THREADS;
      steps[i] = block.nearest_codes(k, number % BLOCK_N, number / BLOCK_N * kBlockElements, kVec4);
    }
  }

  [ForceInline] void store(int at, uint format, bool is_k) {
    [ForceUnroll] for (int i = 0; i < kCount; ++i) {
      if (is_wanted(i)) store_chunk(at + row(i) * kStagePitch + vec8(), staged_vec8(vec8s[i], format, is_k));
    }
  }

  [ForceInline] void store_steps(int at) {
    [ForceUnroll] for (int i = 0; i < kRounds; ++i) {
      const uint step = asuint(step_of(steps[i], key_format));
      store_words(at + i * THREADS / 4, kBlocks * BLOCK_N - i * THREADS, step, thread);
    }
  }
};

struct Stage {
  int at;

  // Each of these gives the chunk at which the rows for one fragment of S begin.
  int k(int fragment) { return at + fragment * MMA_N * kStagePitch; }
  int v(int fragment) { return k(fragment) + BLOCK_N * kStagePitch; }
  [ForceInline] int q(int fragment) { return k(fragment); }
  [ForceInline] int d_out(int fragment) { return v(fragment); }
  int lse(int fragment) { return at + 2 * BLOCK_N * kStagePitch + fragment * kPitchC; }
  [ForceInline] int steps(int fragment) { return lse(fragment); }
  int delta(int fragment) { return lse(fragment) + BLOCK_N / 4; }
  int row_factor(int fragment) { return delta(fragment) + BLOCK_N / 4; }

  [mutating] void flip() { at = kStageChunks - at; }

  [ForceInline] void fill(Prefetch k_or_q, Prefetch v_or_d_out) {
    k_or_q.store(k(0), key_format, true);
    v_or_d_out.store(v(0), value_format, false);
    if (has_blocks(key_format)) k_or_q.store_steps(steps(0));
    synchronize();
  }
};

[ForceInline] Prefetch fetch_k(Head head, int first) {
  const Block block = k_block(head.sequence, head.kv_number, first);
  Prefetch fetched = Prefetch(k, block);
  if (has_blocks(key_format)) fetched.fetch_steps(block);
  return fetched;
}

[ForceInline] Prefetch fetch_v(Head head, int first) {
  return Prefetch(v, v_block(head.sequence, head.kv_number, first));
}

// A TileIterator says which columns of S a group goes through, and which of those need no mask. All the group's
// subgroups branch alike, which drivers can see and make use of.
struct TileIterator {
  Range rows;
  Range columns;
  Range unmasked;
  bool holds_range;
  Range held_range;

  __init(Tile tile) {
    const Band band = tile.sequence.band;
    rows = {tile.first, tile.first + BLOCK_M};
    const int origin = origin_of_tiles(band);
    const Range tiles = tiles_of(band, rows);
    columns = {origin + tiles.lo * BLOCK_N, origin + tiles.hi * BLOCK_N};
    unmasked = unmasked_columns(tile);
    holds_range = false;
    held_range = {};
  }

  bool is_empty() { return columns.hi <= columns.lo; }

  Walk walk(Head head) { return walk_of(head, rows, columns); }

  // Where the only mask is one range for each row, a lane keeps its row's, so that a partial tile waits for no load.
  [mutating] void hold_sole_range(Head head) {
    if (masked == 0) return;
    holds_range = and(range_count() == 1, !or(has_dense_mask(), is_present(params.masks.blocks)));
    const int row = lesser(rows.lo + subgroup_first_row() + lane() % MMA_M, length_of(head.sequence.rows) - 1);
    if (holds_range) held_range = key_range(head.sequence, head.number, row, 0);
  }

  // The steps of a run that begin before the result need no mask.
  int end_of_unmasked(Run run) {
    return select(or(run.is_partial, run.first < unmasked.lo), 0, lesser(run.end, unmasked.hi - BLOCK_N + 1));
  }

  // Returns the subgroup's first fragment of a step.
  [ForceInline] FragmentInfo info(Head head, Run run, int first, bool is_unmasked = false) {
    FragmentInfo at = {head, rows.lo + subgroup_first_row(), first, run.is_partial, false, {}, 0};
    if (is_unmasked) return at;
    Range shown = unmasked;
    if (masked != 0) shown.hi = select(and(run.is_partial, has_masks()), 0, shown.hi);
    at.needs_mask = or(first < shown.lo, first + BLOCK_N > shown.hi);
    if (masked == 0 || !at.needs_mask) return at;
    if (holds_range) {
      const int2 word = place_of_word(0, at.first_row, first);
      at.bits.words[0] = band_bits(head.sequence.band, word.x, word.y) & bits_of_range(held_range, word.y);
    } else {
      at.bits = tile_bits(head, at.first_row, first);
    }
    return at;
  }
};
