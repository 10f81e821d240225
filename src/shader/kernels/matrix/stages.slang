// All the subgroups of a group read their B operands from a stage in shared memory. A stage holds BLOCK_N rows of K and
// V, or with kTransposed of Q and dO. The next rows are fetched into registers during the arithmetic on these.
#pragma once

#include "shader/kernels/matrix/subgroup.slang"

INPUT(BIND_Q, Unit, q);
INPUT(BIND_K, Unit, k);
INPUT(BIND_V, Unit, v);

// Gives a quantised vec8 of k or v as Elements. Of a block of k it gives the codes, since its values may have too many bits.
uint4 decoded_vec8(Fetched vec8, uint format, bool is_k) {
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

Vec8 nearest_vec8(Input<Unit> buffer, Block block, int row, int column) {
#ifdef INPUT_F32
  return {block.fetch_nearest_vec4(buffer, row, column), block.fetch_nearest_vec4(buffer, row, column + kVec4)};
#else
  return {block.fetch_nearest_vec8(buffer, row, column)};
#endif
}

void stage_vec8(int at, Vec8 vec8, uint format, bool is_k) {
  uint4 chunks[kPlanes] = planes_of(vec8);
  if (is_quantised(format)) chunks[0] = decoded_vec8(vec8[0], format, is_k);
  [ForceUnroll] for (int plane = 0; plane < kPlanes; ++plane) store_chunk(at + plane * kPlaneChunks, chunks[plane]);
}

// This is a thread's part of BLOCK_N rows of one input. Past the ends it takes the last row or vec8 again, which spares
// the load a branch; those meet a P or dS of 0, or the zeros of InputRows. The sequence must have a row.
struct Prefetch {
  static const int kCount = (BLOCK_N - 1) / (THREADS / kPlaneChunks) + 1;
  static const int kRounds = (kBlocks * BLOCK_N + THREADS - 1) / THREADS;
  Vec8 vec8s[kCount];
  Fetched steps[kRounds];  // Only for a k of blocks, the threads also take the rows' steps, one each, block by block.

  // The threads take as many whole rows of `columns` at once as they can.
  static int rows_at_once(int columns) { return THREADS / (columns / kVec8); }
  static int row(int columns, int i) { return uint(thread) / uint(columns / kVec8) + i * rows_at_once(columns); }
  static int vec8(int columns) { return uint(thread) % uint(columns / kVec8); }
  static bool is_needed(int columns, int i) { return i * rows_at_once(columns) < BLOCK_N; }

  static bool is_own(int columns, int i) {
    return and(or(THREADS % (columns / kVec8) == 0, row(columns, 0) < rows_at_once(columns)),
               or((i + 1) * rows_at_once(columns) <= BLOCK_N, row(columns, i) < BLOCK_N));
  }

  [ForceInline] __init(Input<Unit> buffer, Block block, int columns) {
    vec8s = {};
    steps = {};
    const int column = vec8(columns) * kVec8;
    [ForceUnroll] for (int i = 0; i < kCount; ++i) {
      if (is_needed(columns, i)) vec8s[i] = nearest_vec8(buffer, block, row(columns, i), column);
    }
  }

  [ForceInline] [mutating] void fetch_steps(Block block) {
    [ForceUnroll] for (int i = 0; i < kRounds; ++i) {
      const int number = thread + i * THREADS;
      steps[i] = block.nearest_codes(k, number % BLOCK_N, number / BLOCK_N * kBlockElements, kVec4);
    }
  }

  [ForceInline] void store(int at, int columns, uint format, bool is_k) {
    [ForceUnroll] for (int i = 0; i < kCount; ++i) {
      if (is_needed(columns, i) && is_own(columns, i)) {
        stage_vec8(at + row(columns, i) * kStagePitch + vec8(columns), vec8s[i], format, is_k);
      }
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

  [mutating] void flip() { at = (STAGES - 1) * kStageChunks - at; }

  [ForceInline] void store_k(Prefetch k_or_q) {
    k_or_q.store(k(0), head_columns, key_format, true);
    if (has_blocks(key_format)) k_or_q.store_steps(steps(0));
  }

  [ForceInline] void store_v(Prefetch v_or_d_out) { v_or_d_out.store(v(0), value_columns, value_format, false); }

  // With two stages, a step needs only this one barrier.
  [ForceInline] void fill(Prefetch k_or_q, Prefetch v_or_d_out) {
    store_k(k_or_q);
    store_v(v_or_d_out);
    synchronize();
  }
};

[ForceInline] Prefetch fetch_k(Head head, int first) {
  const Block block = k_block(head.sequence, head.kv_number, first);
  Prefetch fetched = Prefetch(k, block, head_columns);
  if (has_blocks(key_format)) fetched.fetch_steps(block);
  return fetched;
}

[ForceInline] Prefetch fetch_v(Head head, int first) {
  return Prefetch(v, v_block(head.sequence, head.kv_number, first), value_columns);
}

// A TileIterator says which columns of S a group goes through, and which of those need no mask. All the group's
// subgroups branch alike, which drivers can see and make use of.
struct TileIterator {
  int first_row;
  Range rows;  // With packed GQA these are the rows' queries.
  Range columns;
  Range unmasked;
  bool holds_range;
  Range held_range;

  __init(Tile tile) {
    const Band band = tile.sequence.band;
    first_row = tile.first;
    rows = queries_of({tile.first, tile.first + BLOCK_M});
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
    const int row = lesser(place_of_word(0, first_row + subgroup_first_row(), 0).x, length_of(head.sequence.rows) - 1);
    if (holds_range) held_range = key_range(head.sequence, head.number, row, 0);
  }

  // The steps of a run that begin before the result need no mask.
  int end_of_unmasked(Run run) {
    return select(or(run.is_partial, run.first < unmasked.lo), 0, lesser(run.end, unmasked.hi - BLOCK_N + 1));
  }

  // Returns the subgroup's first fragment of a step.
  [ForceInline] FragmentInfo info(Head head, Run run, int first, bool is_unmasked = false) {
    FragmentInfo at = {head, first_row + subgroup_first_row(), first, run.is_partial, false, {}, 0};
    if (is_unmasked) return at;
    Range shown = unmasked;
    if (masked != 0) shown.hi = select(and(run.is_partial, has_masks()), 0, shown.hi);
    at.needs_mask = or(first < shown.lo, first + BLOCK_N > shown.hi);
    if (masked == 0 || !at.needs_mask) return at;
    if (holds_range) {
      [ForceUnroll] for (int i = 0; i < kLaneWords; ++i) {
        const int2 word = place_of_word(i, at.first_row, first);
        at.bits.words[i] = band_bits(head.sequence.band, word.x, word.y) & bits_of_range(held_range, word.y);
      }
    } else {
      at.bits = tile_bits(head, at.first_row, first);
    }
    return at;
  }
};
