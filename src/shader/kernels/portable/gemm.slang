// These are the two GEMMs of the portable kernels, tiled in registers. They need under 16 KiB of shared memory and no
// subgroup operations.
//
//   gemm_nt   C = A Bᵀ, summed over the head dim, makes a tile of BLOCK_M by BLOCK_N scores.
//   gemm_nn   C += A B, where A is such a tile, adds to BLOCK_M rows and BLOCK_D columns of a result.
//
// Each thread holds 8 rows of C, as two vec4s, by kHeld columns of the scores or 8 columns of the result. Both GEMMs
// add outer products of vec4s that are staged in shared memory: at 8 by 8, four loads feed 64 multiply-adds.
// Each fetches its next stage during the arithmetic.
#pragma once

#include "shader/kernels/portable/loaders.slang"

// Small groups take a stage in two halves, which compiles sooner, and runs faster in a grid of one wave.
static const int kLayersAtOnce = THREADS == 64 ? 2 : 4;

// This holds one number for each of a thread's rows.
typealias PerRow = float4[2];

// A RegisterTile is a thread's part of C. at[j][side] holds four rows of its column j.
struct RegisterTile<let kWidth : int> {
  PerRow at[kWidth];

  // Adds the outer products of a layer's four depths to the first kColumns.
  [mutating] void add_layer<let kColumns : int, let kByRows : bool>(uint layer) {
    const int row = thread_row();
    const int column = thread_column();
    float4 b[kWidth];
    if (kByRows) {
      [ForceUnroll] for (int j = 0; j < kWidth; ++j) b[j] = layers[layer].b[j % 4].at[j / 4][column];
    }
    [ForceUnroll] for (int depth = 0; depth < 4; ++depth) {
      const float4 a_low = layers[layer].a[depth].at[0][row];
      const float4 a_high = layers[layer].a[depth].at[1][row];
      [ForceUnroll] for (int j = 0; j < kColumns; ++j) {
        if (!kByRows && j % 4 == 0) b[0] = layers[layer].b[depth].at[j / 4][column];
        const float4 factor = kByRows ? b[j][depth] : b[0][j % 4];
        at[j][0] = fma(a_low, factor, at[j][0]);
        at[j][1] = fma(a_high, factor, at[j][1]);
      }
    }
  }

  // Adds the product of what is staged, which is 0 past the first `depths`.
  [mutating] void add_staged<let kColumns : int, let kByRows : bool>(int depths) {
    uint first = 0;
    [loop] do {
      [ForceUnroll] for (int i = 0; i < kLayersAtOnce; ++i) add_layer<kColumns, kByRows>(first + i);
      first += kLayersAtOnce;
    } while (kLayersAtOnce < kDepth / 4 && int(4 * first) < lesser(depths, kDepth));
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

// Returns A Bᵀ, summed over `columns`. The caller must mask the products of rows that lie past a block's end.
ScoreTile gemm_nt(Input<Unit> a_buffer, Block a, Input<Unit> b_buffer, Block b, int columns) {
  ScoreTile c = {};
  NtLoader loader = NtLoader(a, b);
  loader.fetch(a_buffer, a, b_buffer, b, 0);
  [loop] for (int column = 0; column < columns; column += kDepth) {
    synchronize();
    loader.stage(a, b, columns - column);
    synchronize();
    // Where the arithmetic is not a loop, the last fetch is wasted, which costs less than a branch round it.
    const int next = column + kDepth;
    if (kLayersAtOnce == kDepth / 4 || next < columns) loader.fetch(a_buffer, a, b_buffer, b, next);
    c.add_staged<kHeld, STAGES_B_BY_ROWS>(columns - column);
  }
  return c;
}

// Stages a thread's rows at the depth that is its column j.
void set_rows_of_a(int j, PerRow rows) {
  const uint column = thread_column();
  [ForceUnroll] for (int side = 0; side < 2; ++side) {
    layers[column / 4 + j * kThreadColumns / 4].a[column % 4].at[side][thread_row()] = rows[side];
  }
}

// Stages kDepth columns of A from the registers, beginning with column `first`.
void stage_a(ScoreTile a, int first) {
  static const int kAtOnce = kDepth / kThreadColumns;
  [ForceUnroll] for (int part = 0; part < BLOCK_N / kDepth; ++part) {
    if (first != part * kDepth) continue;
    [ForceUnroll] for (int j = 0; j < kAtOnce; ++j) set_rows_of_a(j, a.at[part * kAtOnce + j]);
  }
}

// Adds A B to C, for B's columns from `first_column` on. A must be 0 past its first `depths` columns, and where it
// meets rows past B's end.
void gemm_nn(inout ResultTile c, ScoreTile a, Input<Unit> b_buffer, Block b, int first_column, int depths) {
  const int rows = lesser(depths, BLOCK_N);
  NnLoader loader = {};
  loader.fetch(b_buffer, b, 0, first_column);
  [loop] for (int first = 0; first < rows; first += kDepth) {
    synchronize();
    stage_a(a, first);
    loader.stage(b);
    synchronize();
    if (first + kDepth < rows) loader.fetch(b_buffer, b, first + kDepth, first_column);
    if (result_columns == BLOCK_D) c.add_staged<8, false>(rows - first);
    if (result_columns == BLOCK_D / 4 * 3) c.add_staged<6, false>(rows - first);
    if (result_columns == BLOCK_D / 2) c.add_staged<4, false>(rows - first);
  }
}

// Does the same, and stops at B's end.
void gemm_nn(inout ResultTile c, ScoreTile a, Input<Unit> b_buffer, Block b, int first_column) {
  gemm_nn(c, a, b_buffer, b, first_column, b.rows);
}

// Shows each thread's numbers to the kThreadColumns threads that hold the same rows, which read them with exchanged().
void exchange(PerRow part) {
  synchronize();
  set_rows_of_a(0, part);
  synchronize();
}

float4 exchanged(int column, int side) { return a_at(column, side, thread_row()); }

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

void store_vec2(Output<uint> buffer, uint format, uint offset, float2 values) {
  if (format == kF32) {
    buffer[offset] = asuint(values.x);
    buffer[offset + 1] = asuint(values.y);
  } else {
    buffer[offset / 2] = narrowed(values.x, format) | (narrowed(values.y, format) << 16);
  }
}

// Stores the thread's first row, and brings the next to the front. A factor of 0 gives 0 even from NaN.
void store_row(Output<uint> buffer, Block result, inout ResultTile c, int row, int first_column, float factor) {
  [ForceUnroll] for (int side = 0; side < 2; ++side) {
    const int column = first_column + result_column(side, thread_column());
    float4 values;
    [ForceUnroll] for (int j = 0; j < 4; ++j) values[j] = select(factor == 0, 0, c.at[4 * side + j][0].x * factor);
    if (!result.holds(row, column)) continue;
    if (side == 0 || result_columns == BLOCK_D) {
      store_vec4(buffer, result.format, result.offset(row, column), values);
    } else if (result_columns > BLOCK_D / 2) {
      store_vec2(buffer, result.format, result.offset(row, column), values.xy);
    }
  }
  [ForceUnroll] for (int j = 0; j < 8; ++j) c.at[j] = rotated(c.at[j]);
}
