// These are the two GEMMs of the portable kernels, tiled in registers. They need under 16 KiB of shared memory and no
// subgroup operations.
//
//   gemm_nt   C = A Bᵀ, summed over the head dim, makes a tile of BLOCK_M by BLOCK_N scores.
//   gemm_nn   C += A B, where A is such a tile, adds to BLOCK_M rows and BLOCK_D columns of a result.
//
// Each thread holds 8 rows of C, as two vec4s, by kHeld columns of the scores or 8 columns of the result. Both GEMMs
// add outer products of vec4s that are staged in shared memory: at 8 by 8, four loads feed 64 multiply-adds.
#pragma once

#include "shader/kernels/block.slang"

// Under these conditions each GEMM fetches its next stage during the arithmetic. That hides the wait, but takes
// registers.
#ifndef PREFETCH_NT
#define PREFETCH_NT false
#define PREFETCH_NN false
#endif

static const int kThreadRows = BLOCK_M / 8;
static const int kThreadColumns = BLOCK_D / 8;
static const int kHeld = BLOCK_N / kThreadColumns;
static const int kDepth = 16;  // A stage holds this much of the axis that is summed over.

// This holds four depths of a stage. The gaps put what neighbouring threads store on different banks. Each index has an
// array of its own, since WebGPU clamps indices, and a clamped sum for every depth would take a register each.
struct Layers<let kVec4s : int> {
  float4 at[4][kVec4s + 2];
  float4 gap[2];
};

static const int kVec4sOfA = BLOCK_M / 4;
static const int kVec4sOfB = (BLOCK_N > BLOCK_D ? BLOCK_N : BLOCK_D) / 4;
groupshared Layers<kVec4sOfA> a_stage[kDepth / 4];
groupshared Layers<kVec4sOfB> b_stage[kDepth / 4];

float4 a_at(uint depth, uint vec4) { return a_stage[depth / 4].at[depth % 4][vec4]; }
float4 b_at(uint depth, uint vec4) { return b_stage[depth / 4].at[depth % 4][vec4]; }
void set_a(uint depth, uint vec4, float4 values) { a_stage[depth / 4].at[depth % 4][vec4] = values; }
void set_b(uint depth, uint vec4, float4 values) { b_stage[depth / 4].at[depth % 4][vec4] = values; }

static int thread;

// Threads lie in squares of four, within which NVIDIA's GPUs serve two requests for the same vec4 with one load.
int thread_row() { return (thread >> 1 & 1) | (thread / (2 * kThreadColumns) & (kThreadRows / 2 - 1)) << 1; }
int thread_column() { return (thread & 1) | (thread >> 2 & (kThreadColumns / 2 - 1)) << 1; }

// Side 0 is the first four of the thread's rows, and side 1 the rest.
int4 held_rows(int side) { return thread_row() + kThreadRows * (4 * side + int4(0, 1, 2, 3)); }
int held_column(int j) { return thread_column() + kThreadColumns * j; }

// This holds one number for each of a thread's rows.
typealias PerRow = float4[2];

// A RegisterTile is a thread's part of C. at[j][side] holds four rows of its column j.
struct RegisterTile<let kWidth : int> {
  PerRow at[kWidth];

  // Adds the product of the two stages.
  [mutating] void add_staged() {
    const int first_a = thread_row();
    const int first_b = thread_column();
    [ForceUnroll] for (int depth = 0; depth < kDepth; ++depth) {
      const float4 a_low = a_at(depth, first_a);
      const float4 a_high = a_at(depth, kThreadRows + first_a);
      [ForceUnroll] for (int vec4 = 0; vec4 < kWidth / 4; ++vec4) {
        const float4 b = b_at(depth, vec4 * kThreadColumns + first_b);
        [ForceUnroll] for (int j = 0; j < 4; ++j) {
          at[4 * vec4 + j][0] = fma(a_low, float4(b[j]), at[4 * vec4 + j][0]);
          at[4 * vec4 + j][1] = fma(a_high, float4(b[j]), at[4 * vec4 + j][1]);
        }
      }
    }
  }

  [mutating] void scale_rows(PerRow factors) {
    [ForceUnroll] for (int j = 0; j < kWidth; ++j) at[j] = {at[j][0] * factors[0], at[j][1] * factors[1]};
  }

  [mutating] void scale(float factor) { scale_rows({float4(factor), float4(factor)}); }

  // Drops the first column and appends `last`. A loop can thus visit every column without indexing registers.
  [mutating] void rotate(PerRow last) {
    [ForceUnroll] for (int j = 1; j < kWidth; ++j) at[j - 1] = at[j];
    at[kWidth - 1] = last;
  }
};

typealias ScoreTile = RegisterTile<kHeld>;
typealias ResultTile = RegisterTile<8>;

// One thread fetches these four rows by four columns, and stages them transposed. A fetch of vec8s serves two stages.
struct Fetched4x4 {
  Fetched rows[4];

  // The block's rows are dealt in turn to `spacing` threads. `number` counts the 4 by 4 squares within kDepth columns.
  [mutating] void fetch(Input<Unit> buffer, Block block, int spacing, int number, int first_column) {
    const int first = number / 4 % spacing + number / 4 / spacing * 4 * spacing;
    [ForceUnroll] for (int i = 0; i < 4; ++i) {
      if (uses_vec8()) {
        rows[i] = block.fetch_nearest_vec8(buffer, first + i * spacing, first_column + number % 4 * kVec8);
      } else {
        rows[i] = block.fetch_nearest_vec4(buffer, first + i * spacing, first_column + number % 4 * kVec4);
      }
    }
  }

  [mutating] void take_second_halves() {
    [ForceUnroll] for (int i = 0; i < 4; ++i) rows[i] = rows[i].second_half();
  }

  float4[4] transposed(Block block) {
    const float4 a = block.decoded(rows[0]);
    const float4 b = block.decoded(rows[1]);
    const float4 c = block.decoded(rows[2]);
    const float4 d = block.decoded(rows[3]);
    return {float4(a.x, b.x, c.x, d.x), float4(a.y, b.y, c.y, d.y), float4(a.z, b.z, c.z, d.z),
            float4(a.w, b.w, c.w, d.w)};
  }
};

// This brings kDepth columns of A and B to the stages for gemm_nt. The first threads stage A, and the last threads B.
// Where some thread stages both, all fetch both, which costs less than a branch.
struct NtLoader {
  Fetched4x4 of_a;
  Fetched4x4 of_b;

  static bool stages_a() { return BLOCK_M == THREADS || thread < BLOCK_M; }
  static bool stages_b() { return BLOCK_N == THREADS || thread >= THREADS - BLOCK_N; }

  [mutating] void fetch(Input<Unit> a_buffer, Block a, Input<Unit> b_buffer, Block b, int column) {
    if (uses_vec8() && (column & kDepth) != 0) {
      of_a.take_second_halves();
      of_b.take_second_halves();
      return;
    }
    if (BLOCK_M + BLOCK_N > THREADS) {
      of_a.fetch(a_buffer, a, kThreadRows, thread & (BLOCK_M - 1), column);
      of_b.fetch(b_buffer, b, kThreadColumns, thread & (BLOCK_N - 1), column);
      return;
    }
    if (stages_a()) {
      of_a.fetch(a_buffer, a, kThreadRows, thread & (BLOCK_M - 1), column);
    } else {
      of_a.fetch(b_buffer, b, kThreadColumns, thread & (BLOCK_N - 1), column);
    }
    of_b = of_a;
  }

  // Only `width` of the kDepth columns lie within the blocks. The rest become zeros.
  void stage(Block a, Block b, int width) {
    const int depth = thread % 4 * 4;
    if (stages_a()) {
      const float4 columns[4] = of_a.transposed(a);
      [ForceUnroll] for (int i = 0; i < 4; ++i) set_a(depth + i, thread / 4, columns[i]);
    }
    if (stages_b()) {
      const float4 columns[4] = of_b.transposed(b);
      [ForceUnroll] for (int i = 0; i < 4; ++i) set_b(depth + i, (thread & (BLOCK_N - 1)) / 4, columns[i]);
    }
    if (uses_vec8() || depth < width) return;
    [ForceUnroll] for (int i = 0; i < 4; ++i) {
      if (stages_a()) set_a(depth + i, thread / 4, 0);
      if (stages_b()) set_b(depth + i, (thread & (BLOCK_N - 1)) / 4, 0);
    }
  }
};

// Returns A Bᵀ, summed over `columns`. The caller must mask the products of rows that lie past a block's end.
ScoreTile gemm_nt(Input<Unit> a_buffer, Block a, Input<Unit> b_buffer, Block b, int columns) {
  ScoreTile c = {};
  NtLoader loader = {};
  if (PREFETCH_NT) loader.fetch(a_buffer, a, b_buffer, b, 0);
  [loop] for (int column = 0; column < columns; column += kDepth) {
    if (!PREFETCH_NT) loader.fetch(a_buffer, a, b_buffer, b, column);
    synchronize();
    loader.stage(a, b, columns - column);
    synchronize();
    if (PREFETCH_NT) loader.fetch(a_buffer, a, b_buffer, b, column + kDepth);
    c.add_staged();
  }
  return c;
}

// Stages kDepth columns of A from the registers, beginning with column `first`.
void stage_a(ScoreTile a, int first) {
  [ForceUnroll] for (int j = 0; j < kHeld; ++j) {
    if (first == j * kThreadColumns / kDepth * kDepth) {
      set_a(thread_column() + j * kThreadColumns % kDepth, thread_row(), a.at[j][0]);
      set_a(thread_column() + j * kThreadColumns % kDepth, kThreadRows + thread_row(), a.at[j][1]);
    }
  }
}

// This brings kDepth rows by BLOCK_D columns of B to its stage for gemm_nn. The halves of a vec8 go to the two places
// that one thread reads, so that neighbours store to different banks.
struct NnLoader {
  static const int kRowsAtOnce = THREADS / (BLOCK_D / 4);
  Fetched fetched[kDepth / kRowsAtOnce];

  [mutating] void fetch(Input<Unit> buffer, Block b, int first_row, int first_column) {
    if (uses_vec8()) {
      [ForceUnroll] for (int i = 0; i < kDepth / kRowsAtOnce; i += 2) {
        fetched[i] = b.fetch_nearest_vec8(buffer, first_row + thread / kThreadColumns + i * kRowsAtOnce,
                                          first_column + thread % kThreadColumns * kVec8);
      }
      return;
    }
    [ForceUnroll] for (int i = 0; i < kDepth / kRowsAtOnce; ++i) {
      fetched[i] = b.fetch_nearest_vec4(buffer, first_row + thread / (BLOCK_D / 4) + i * kRowsAtOnce,
                                        first_column + thread % (BLOCK_D / 4) * 4);
    }
  }

  void stage(Block b) {
    if (uses_vec8()) {
      [ForceUnroll] for (int i = 0; i < kDepth / kRowsAtOnce; i += 2) {
        set_b(thread / kThreadColumns + i * kRowsAtOnce, thread % kThreadColumns, b.decoded(fetched[i]));
        set_b(thread / kThreadColumns + i * kRowsAtOnce, kThreadColumns + thread % kThreadColumns,
              b.decoded(fetched[i].second_half()));
      }
      return;
    }
    [ForceUnroll] for (int i = 0; i < kDepth / kRowsAtOnce; ++i) {
      set_b(thread / (BLOCK_D / 4) + i * kRowsAtOnce, thread % (BLOCK_D / 4), b.decoded(fetched[i]));
    }
  }
};

// Adds A B to C, for B's columns from `first_column` on. A must be 0 where it meets rows past B's end.
void gemm_nn(inout ResultTile c, ScoreTile a, Input<Unit> b_buffer, Block b, int first_column) {
  NnLoader loader = {};
  if (PREFETCH_NN) loader.fetch(b_buffer, b, 0, first_column);
  [loop] for (int first = 0; first < BLOCK_N; first += kDepth) {
    if (!PREFETCH_NN) loader.fetch(b_buffer, b, first, first_column);
    synchronize();
    stage_a(a, first);
    loader.stage(b);
    synchronize();
    if (PREFETCH_NN && first + kDepth < BLOCK_N) loader.fetch(b_buffer, b, first + kDepth, first_column);
    c.add_staged();
  }
}

// Shows each thread's numbers to the kThreadColumns threads that hold the same rows, which read them with exchanged().
void exchange(PerRow part) {
  synchronize();
  set_a(thread_column(), thread_row(), part[0]);
  set_a(thread_column(), kThreadRows + thread_row(), part[1]);
  synchronize();
}

float4 exchanged(int column, int side) { return a_at(column, side * kThreadRows + thread_row()); }

// Adds up the parts of all the threads that hold the same rows.
PerRow row_sums(PerRow part) {
  exchange(part);
  PerRow whole = {};
  for (int column = 0; column < kThreadColumns; ++column) {
    whole = {whole[0] + exchanged(column, 0), whole[1] + exchanged(column, 1)};
  }
  return whole;
}

// Brings the thread's next row to the front.
PerRow rotated(PerRow rows) { return {float4(rows[0].yzw, rows[1].x), rows[1].yzwx}; }

// Stores the thread's first row, and brings the next to the front. A factor of 0 gives 0 even from NaN.
void store_row(Output<uint> buffer, Block result, inout ResultTile c, int row, int first_column, float factor) {
  [ForceUnroll] for (int vec4 = 0; vec4 < 2; ++vec4) {
    const int column =
        first_column + (uses_vec8() ? kVec8 * thread_column() + kVec4 * vec4 : kVec4 * held_column(vec4));
    float4 values;
    [ForceUnroll] for (int j = 0; j < 4; ++j) values[j] = select(factor == 0, 0, c.at[4 * vec4 + j][0].x * factor);
    if (result.holds(row, column)) store_vec4(buffer, result.format, result.offset(row, column), values);
  }
  [ForceUnroll] for (int j = 0; j < 8; ++j) c.at[j] = rotated(c.at[j]);
}
