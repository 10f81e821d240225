// All the subgroups of a group read their B operands from a stage in shared memory. A stage holds BLOCK_N rows of K and
// V, or with kTransposed of Q and dO. There are two stages, so that a tile needs only one barrier, and the next tile's
// rows are fetched into registers during this one's arithmetic.
#pragma once

#include "shader/kernels/matrix/subgroup.slang"

INPUT(BIND_Q, uint4, q);
INPUT(BIND_K, uint4, k);
INPUT(BIND_V, uint4, v);

// This is a thread's part of BLOCK_N rows of one input. Past the ends it takes the last row or vec8 again, which spares
// the load a branch; those meet a P or dS of 0, or the zeros of InputRows. The sequence must have a row.
struct Prefetch {
  static const int kPerRow = HEAD_DIM / 8;
  static const int kCount = (BLOCK_N * kPerRow + THREADS - 1) / THREADS;
  uint4 vec8s[kCount];

  static int row(int i) { return thread / kPerRow + i * (THREADS / kPerRow); }
  static int vec8() { return thread % kPerRow; }
  static bool is_wanted(int i) { return or(BLOCK_N * kPerRow % THREADS == 0, row(i) < BLOCK_N); }

  [ForceInline] __init(Input<uint4> buffer, Block block) {
    static_assert(THREADS % kPerRow == 0, "threads fetch whole rows");
    [ForceUnroll] for (int i = 0; i < kCount; ++i) {
      vec8s[i] = block.fetch_nearest_vec8(buffer, row(i), vec8() * kVec8).words;
    }
  }

  [ForceInline] void store(int at) {
    [ForceUnroll] for (int i = 0; i < kCount; ++i) {
      if (is_wanted(i)) store_chunk(at + row(i) * kStagePitch + vec8(), vec8s[i]);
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
  int delta(int fragment) { return lse(fragment) + BLOCK_N / 4; }
  int row_factor(int fragment) { return delta(fragment) + BLOCK_N / 4; }

  [mutating] void flip() { at = kStageChunks - at; }

  [ForceInline] void fill(Prefetch k_or_q, Prefetch v_or_d_out) {
    k_or_q.store(k(0));
    v_or_d_out.store(v(0));
    synchronize();
  }
};

[ForceInline] Prefetch fetch_k(Head head, int first) {
  return Prefetch(k, k_block(head.sequence, head.kv_number, first));
}

[ForceInline] Prefetch fetch_v(Head head, int first) {
  return Prefetch(v, v_block(head.sequence, head.kv_number, first));
}

// A TileIterator says which columns of S a group goes through, and which of those need no mask. All the group's
// subgroups branch alike, which drivers can see and make use of.
struct TileIterator {
  Range columns;
  Range unmasked;

  __init(Tile tile) {
    const Band band = tile.sequence.band;
    const Range rows = {tile.first, tile.first + BLOCK_M};
    const int origin = origin_of_tiles(band);
    const Range tiles = tiles_of(band, rows);
    columns = {origin + tiles.lo * BLOCK_N, origin + tiles.hi * BLOCK_N};
    unmasked = kTransposed ? rows_of_every_key(band, rows) : keys_of_every_row(band, rows);
  }

  bool is_empty() { return columns.hi <= columns.lo; }

  // Queries past the length may take part unmasked, as zeros, and are cleared at the end.
  bool needs_mask(int first) { return or(first < unmasked.lo, first + BLOCK_N > unmasked.hi); }
};
