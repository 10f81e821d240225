// These loaders bring the operands of the GEMMs to the stage. Each fetches into registers and stages from there, so
// that arithmetic can lie between the two.
#pragma once

#include "shader/kernels/portable/stage.slang"

// A row past the block's end stands for the nearest one, which spares its loads a branch.
uint start_of(Block block, int row) { return block.offset(block.nearest_row(row), 0); }

// Fetches a vec4 or a vec8 of the row that begins at `start`. Past the row's end it reads the last one again.
Fetched fetch_at(Input<Unit> buffer, Block block, uint start, int column, int count) {
  // Drivers compile twice as fast if this tests the constant by itself, since they then drop it before they inline it.
  if (unaligned_kv != 0) {
    if (block.is_unaligned()) {
      return {gather(buffer, block.format, start, block.column_stride, column, block.columns, count), 0};
    }
  }
  const uint nearest = lesser(column, block.columns - count);
  if (is_quantised(block.format)) return fetch_codes(buffer, block.format, start, nearest, kVec4);
  // Where a fetch is a whole chunk, the row's part of the index stays out of the loop over columns.
  const uint shift = select(block.format == kF32, 2U, 3U);
  const uint in_row = (start & ((1U << shift) - count)) + nearest;
  return {chunk_at(buffer, (start >> shift) + (in_row >> shift)), in_row & ((1U << shift) - count)};
}

// One thread fetches four columns of each of these rows. A fetch of vec8s serves two stages.
struct FetchedRows<let kCount : int> {
  uint starts[kCount];
  Fetched rows[kCount];

  __init(Block block, int first, int spacing) {
    [ForceUnroll] for (int i = 0; i < kCount; ++i) {
      starts[i] = start_of(block, first + i * spacing);
      rows[i] = {};
    }
  }

  [mutating] void fetch(Input<Unit> buffer, Block block, int first_column) {
    const int count = kVec4 << vec8_loads;
    [ForceUnroll] for (int i = 0; i < kCount; ++i) {
      rows[i] = fetch_at(buffer, block, starts[i], first_column + thread % 4 * count, count);
    }
  }

  [mutating] void take_second_halves() {
    [ForceUnroll] for (int i = 0; i < kCount; ++i) rows[i] = rows[i].second_half();
  }
};

typealias Square = FetchedRows<4>;

// Every four threads take the four rows that one side of a line has for one of `spacing` threads.
Square square_of(Block block, uint spacing, uint number) {
  return Square(block, number / 4 % spacing + number / 4 / spacing * 4 * spacing, spacing);
}

float4[4] transposed(Square square, Block block) {
  const float4 a = block.decoded(square.rows[0]);
  const float4 b = block.decoded(square.rows[1]);
  const float4 c = block.decoded(square.rows[2]);
  const float4 d = block.decoded(square.rows[3]);
  return {float4(a.x, b.x, c.x, d.x), float4(a.y, b.y, c.y, d.y), float4(a.z, b.z, c.z, d.z),
          float4(a.w, b.w, c.w, d.w)};
}

// A B that has too few rows to give each thread a square is not transposed. Line j % 4 of a layer then has, on side
// j / 4, four depths of each thread's column j.
#define STAGES_B_BY_ROWS (BLOCK_N < BLOCK_M)

// This brings kDepth columns of A and B to the stage for gemm_nt, and each thread fills its part of one layer. The
// first threads stage A, and the last threads B. Where some thread stages both, all fetch both, which costs less than a
// branch.
struct NtLoader {
  static const int kRowsOfB = STAGES_B_BY_ROWS ? BLOCK_N * 4 / THREADS : 4;
  Square of_a;
  FetchedRows<kRowsOfB> of_b;

  static bool stages_a() { return BLOCK_M == THREADS || thread < BLOCK_M; }
  static bool stages_b() { return STAGES_B_BY_ROWS || BLOCK_N == THREADS || thread >= THREADS - BLOCK_N; }

  __init(Block a, Block b) {
    of_a = square_of(a, kThreadRows, thread % BLOCK_M);
#if STAGES_B_BY_ROWS
    of_b = FetchedRows<kRowsOfB>(b, thread / 4, THREADS / 4);
#else
    of_b = square_of(b, kThreadColumns, thread % BLOCK_N);
#endif
#if BLOCK_M + BLOCK_N <= THREADS
    if (stages_b()) of_a = of_b;
#endif
  }

  [mutating] void fetch(Input<Unit> a_buffer, Block a, Input<Unit> b_buffer, Block b, int column) {
    if (uses_vec8() && (column & kDepth) != 0) {
      of_a.take_second_halves();
      of_b.take_second_halves();
      return;
    }
#if BLOCK_M + BLOCK_N <= THREADS
    if (stages_a()) {
      of_a.fetch(a_buffer, a, column);
    } else {
      of_a.fetch(b_buffer, b, column);
    }
    of_b = of_a;
#else
    of_a.fetch(a_buffer, a, column);
    of_b.fetch(b_buffer, b, column);
#endif
  }

  static void store_a(uint i, float4 values) {
    layers[thread % 4].a[i].at[thread / 4 / kThreadRows][thread / 4 % kThreadRows] = values;
  }

  static void store_b(uint i, float4 values) {
#if STAGES_B_BY_ROWS
    const uint j = thread / 4 / kThreadColumns + i * THREADS / 4 / kThreadColumns;
    layers[thread % 4].b[j % 4].at[j / 4][thread / 4 % kThreadColumns] = values;
#else
    layers[thread % 4].b[i].at[thread % BLOCK_N / 4 / kThreadColumns][thread / 4 % kThreadColumns] = values;
#endif
  }

  // Only `width` of the kDepth columns lie within the blocks. The rest become zeros.
  void stage(Block a, Block b, int width) {
    if (stages_a()) {
      const float4 columns[4] = transposed(of_a, a);
      [ForceUnroll] for (int i = 0; i < 4; ++i) store_a(i, columns[i]);
    }
#if STAGES_B_BY_ROWS
    [ForceUnroll] for (int i = 0; i < kRowsOfB; ++i) store_b(i, b.decoded(of_b.rows[i]));
#else
    if (stages_b()) {
      const float4 columns[4] = transposed(of_b, b);
      [ForceUnroll] for (int i = 0; i < 4; ++i) store_b(i, columns[i]);
    }
#endif
    if (uses_vec8() || width >= kDepth) return;
    [loop] for (int i = 0; i < select(int(thread % 4 * 4) < width, 0, 4); ++i) {
      if (stages_a()) store_a(i, 0);
      if (stages_b() && i < kRowsOfB) store_b(i, 0);
    }
  }
};

// A thread holds four columns of a result on side 0, and this many on side 1.
int columns_on_side_1() { return result_columns / kThreadColumns - kVec4; }

bool splits_vec8s() { return and(uses_vec8(), result_columns == BLOCK_D); }

// Gives the first column of a result that a column of threads holds on one side. The halves of a vec8 go to the two
// sides of one thread, so that neighbours store to different banks.
int result_column(int side, int thread_column) {
  if (splits_vec8s()) return kVec8 * thread_column + kVec4 * side;
  return select(side == 0, kVec4 * thread_column, kVec4 * kThreadColumns + columns_on_side_1() * thread_column);
}

// This brings kDepth rows of B to the stage for gemm_nn. A thread takes both sides of one column of threads, in each of
// its rows.
struct NnLoader {
  Fetched fetched[kDepth / kThreadRows][2];

  static uint depth(int i) { return thread / kThreadColumns + i * kThreadRows; }
  static uint column() { return thread % kThreadColumns; }

  [mutating] void fetch(Input<Unit> buffer, Block block, int first_row, int first_column) {
    [ForceUnroll] for (int i = 0; i < kDepth / kThreadRows; ++i) {
      const uint start = start_of(block, first_row + depth(i));
      const int count = select(splits_vec8s(), kVec8, kVec4);
      fetched[i][0] = fetch_at(buffer, block, start, first_column + result_column(0, column()), count);
      fetched[i][1] = fetched[i][0].second_half();
      if (and(count == kVec4, columns_on_side_1() != 0)) {
        fetched[i][1] = fetch_at(buffer, block, start, first_column + (result_column(1, column()) & -kVec4), kVec4);
      }
    }
  }

  float4 decoded(Block block, int i, int side) {
    const float4 values = block.decoded(fetched[i][side]);
    if (or(side == 0, columns_on_side_1() != 2)) return values;
    return select(bool4(column() % 2 == 0), values, values.zwzw);
  }

  void stage(Block block) {
    [ForceUnroll] for (int i = 0; i < kDepth / kThreadRows; ++i) {
      set_b(depth(i), 0, column(), decoded(block, i, 0));
      if (columns_on_side_1() != 0) set_b(depth(i), 1, column(), decoded(block, i, 1));
    }
  }
};
