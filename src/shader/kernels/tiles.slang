// The two matrix products, tiled in registers, in under 16 KiB of shared memory and with no subgroup operations.
//
// A group owns LINES lines (rows, or keys for dk and dv) and COLUMNS columns of their result, and steps along the other
// axis by STEP. Each thread holds 8 of the lines, as two quads, with 8 of the columns and kHeld of a step's others.
// Both products add outer products of quads staged in shared memory: at 8 by 8, four loads feed 64 multiply-adds.
#pragma once

#include "shader/kernels/block.slang"

// Conditions for fetching the next stage during the arithmetic, which hides its wait but takes registers.
#ifndef EARLY_SQUARES
#define EARLY_SQUARES false
#define EARLY_STRIPS false
#endif

static const int kDown = LINES / 8;
static const int kAcross = COLUMNS / 8;
static const int kHeld = STEP / kAcross;
static const int kDepth = 16;  // of what is staged at once
static const int kOwnQuads = LINES / 4;
static const int kOtherQuads = (STEP > COLUMNS ? STEP : COLUMNS) / 4;

// Four depths of a stage. The gaps put what neighbouring threads store on different banks. Each index is an array's own,
// since WebGPU clamps indices, and a clamped sum for every depth would take a register each.
struct Layers<let kQuads : int> {
  float4 at[4][kQuads + 2];
  float4 gap[2];
};

groupshared Layers<kOwnQuads> own_stage[kDepth / 4];
groupshared Layers<kOtherQuads> other_stage[kDepth / 4];

float4 own_at(uint depth, uint quad) { return own_stage[depth / 4].at[depth % 4][quad]; }
float4 other_at(uint depth, uint quad) { return other_stage[depth / 4].at[depth % 4][quad]; }
void set_own(uint depth, uint quad, float4 values) { own_stage[depth / 4].at[depth % 4][quad] = values; }
void set_other(uint depth, uint quad, float4 values) { other_stage[depth / 4].at[depth % 4][quad] = values; }

static int thread;

// Threads lie in squares of four, within which NVIDIA's GPUs share a load between any two that ask for the same quad.
int down() { return (thread >> 1 & 1) | (thread / (2 * kAcross) & (kDown / 2 - 1)) << 1; }
int across() { return (thread & 1) | (thread >> 2 & (kAcross / 2 - 1)) << 1; }

int4 held_lines(int side) { return down() + kDown * (4 * side + int4(0, 1, 2, 3)); }
int held_other(int j) { return across() + kAcross * j; }

// One number for each of a thread's lines.
typealias PerLine = float4[2];

// A thread's share of a matrix whose rows are the group's lines.
struct Patch<let kWidth : int> {
  PerLine at[kWidth];

  // Adds the product of the two stages.
  [mutating] void add_staged() {
    const int own_quad = down();
    const int other_quad = across();
    [ForceUnroll] for (int depth = 0; depth < kDepth; ++depth) {
      const float4 low = own_at(depth, own_quad);
      const float4 high = own_at(depth, kDown + own_quad);
      [ForceUnroll] for (int quad = 0; quad < kWidth / 4; ++quad) {
        const float4 others = other_at(depth, quad * kAcross + other_quad);
        [ForceUnroll] for (int j = 0; j < 4; ++j) {
          at[4 * quad + j][0] = fma(low, float4(others[j]), at[4 * quad + j][0]);
          at[4 * quad + j][1] = fma(high, float4(others[j]), at[4 * quad + j][1]);
        }
      }
    }
  }

  [mutating] void scale_lines(PerLine factors) {
    [ForceUnroll] for (int j = 0; j < kWidth; ++j) at[j] = {at[j][0] * factors[0], at[j][1] * factors[1]};
  }

  [mutating] void scale(float factor) { scale_lines({float4(factor), float4(factor)}); }

  // Drops the first column and appends `last`. A loop can thus visit every column without indexing registers.
  [mutating] void rotate(PerLine last) {
    [ForceUnroll] for (int j = 1; j < kWidth; ++j) at[j - 1] = at[j];
    at[kWidth - 1] = last;
  }
};

typealias Products = Patch<kHeld>;
typealias Sums = Patch<8>;

// Four lines by four columns, which one thread fetches and stages transposed. In octets, a fetch serves two stages.
struct Square {
  Fetched lines[4];

  // `side` threads hold the block's lines in turn, and `number` counts the squares of kDepth columns.
  [mutating] void fetch(Input<uint4> buffer, Block block, int side, int number, int first_column) {
    const int first = number / 4 % side + number / 4 / side * 4 * side;
    [ForceUnroll] for (int i = 0; i < 4; ++i) {
      if (uses_octets()) {
        lines[i] = block.fetch_nearest_octet(buffer, first + i * side, first_column + number % 4 * kOctet);
      } else {
        lines[i] = block.fetch_nearest(buffer, first + i * side, first_column + number % 4 * kQuad);
      }
    }
  }

  [mutating] void take_second_quads() {
    [ForceUnroll] for (int i = 0; i < 4; ++i) lines[i] = lines[i].second_quad();
  }

  float4[4] columns(Block block) {
    const float4 a = block.decoded(lines[0]);
    const float4 b = block.decoded(lines[1]);
    const float4 c = block.decoded(lines[2]);
    const float4 d = block.decoded(lines[3]);
    return {float4(a.x, b.x, c.x, d.x), float4(a.y, b.y, c.y, d.y), float4(a.z, b.z, c.z, d.z), float4(a.w, b.w, c.w, d.w)};
  }
};

// The squares of both factors. The first threads stage one's, and the last threads the other's. Where some thread
// stages both, all fetch both, which costs less than a branch.
struct Squares {
  Square of_own;
  Square of_other;

  static bool takes_own() { return LINES == THREADS || thread < LINES; }
  static bool takes_other() { return STEP == THREADS || thread >= THREADS - STEP; }

  [mutating] void fetch(Input<uint4> own_buffer, Block own, Input<uint4> other_buffer, Block other, int column) {
    if (uses_octets() && (column & kDepth) != 0) {
      of_own.take_second_quads();
      of_other.take_second_quads();
      return;
    }
    if (LINES + STEP > THREADS) {
      of_own.fetch(own_buffer, own, kDown, thread & (LINES - 1), column);
      of_other.fetch(other_buffer, other, kAcross, thread & (STEP - 1), column);
      return;
    }
    if (takes_own()) {
      of_own.fetch(own_buffer, own, kDown, thread & (LINES - 1), column);
    } else {
      of_own.fetch(other_buffer, other, kAcross, thread & (STEP - 1), column);
    }
    of_other = of_own;
  }

  // `width` of the kDepth are within the blocks, and the rest become zeros.
  void stage(Block own, Block other, int width) {
    const int depth = thread % 4 * 4;
    if (takes_own()) {
      const float4 columns[4] = of_own.columns(own);
      [ForceUnroll] for (int i = 0; i < 4; ++i) set_own(depth + i, thread / 4, columns[i]);
    }
    if (takes_other()) {
      const float4 columns[4] = of_other.columns(other);
      [ForceUnroll] for (int i = 0; i < 4; ++i) set_other(depth + i, (thread & (STEP - 1)) / 4, columns[i]);
    }
    if (uses_octets() || depth < width) return;
    [ForceUnroll] for (int i = 0; i < 4; ++i) {
      if (takes_own()) set_own(depth + i, thread / 4, 0);
      if (takes_other()) set_other(depth + i, (thread & (STEP - 1)) / 4, 0);
    }
  }
};

// own * other^T, over `columns`. The products of lines past a block's end are for the caller to hide.
Products multiply(Input<uint4> own_buffer, Block own, Input<uint4> other_buffer, Block other, int columns) {
  Products products = {};
  Squares squares = {};
  if (EARLY_SQUARES) squares.fetch(own_buffer, own, other_buffer, other, 0);
  [loop] for (int column = 0; column < columns; column += kDepth) {
    if (!EARLY_SQUARES) squares.fetch(own_buffer, own, other_buffer, other, column);
    synchronize();
    squares.stage(own, other, columns - column);
    synchronize();
    if (EARLY_SQUARES) squares.fetch(own_buffer, own, other_buffer, other, column + kDepth);
    products.add_staged();
  }
  return products;
}

// Stages the weights of the kDepth others from `first` on.
void stage_weights(Products weights, int first) {
  [ForceUnroll] for (int j = 0; j < kHeld; ++j) {
    if (first == j * kAcross / kDepth * kDepth) {
      set_own(across() + j * kAcross % kDepth, down(), weights.at[j][0]);
      set_own(across() + j * kAcross % kDepth, kDown + down(), weights.at[j][1]);
    }
  }
}

// A thread's share of kDepth lines by COLUMNS columns. An octet's quads go to the two places that one thread reads, so that
// neighbours store to different banks.
struct Strip {
  static const int kLinesAtOnce = THREADS / (COLUMNS / 4);
  Fetched quads[kDepth / kLinesAtOnce];

  [mutating] void fetch(Input<uint4> buffer, Block block, int first_line, int first_column) {
    if (uses_octets()) {
      [ForceUnroll] for (int i = 0; i < kDepth / kLinesAtOnce; i += 2) {
        quads[i] = block.fetch_nearest_octet(buffer, first_line + thread / kAcross + i * kLinesAtOnce,
                                             first_column + thread % kAcross * kOctet);
      }
      return;
    }
    [ForceUnroll] for (int i = 0; i < kDepth / kLinesAtOnce; ++i) {
      quads[i] = block.fetch_nearest(buffer, first_line + thread / (COLUMNS / 4) + i * kLinesAtOnce,
                             first_column + thread % (COLUMNS / 4) * 4);
    }
  }

  void stage(Block block) {
    if (uses_octets()) {
      [ForceUnroll] for (int i = 0; i < kDepth / kLinesAtOnce; i += 2) {
        set_other(thread / kAcross + i * kLinesAtOnce, thread % kAcross, block.decoded(quads[i]));
        set_other(thread / kAcross + i * kLinesAtOnce, kAcross + thread % kAcross, block.decoded(quads[i].second_quad()));
      }
      return;
    }
    [ForceUnroll] for (int i = 0; i < kDepth / kLinesAtOnce; ++i) {
      set_other(thread / (COLUMNS / 4) + i * kLinesAtOnce, thread % (COLUMNS / 4), block.decoded(quads[i]));
    }
  }
};

// Adds weights * other. Lines past the block's end must have weights of 0.
void accumulate(inout Sums sums, Products weights, Input<uint4> buffer, Block other, int first_column) {
  Strip strip = {};
  if (EARLY_STRIPS) strip.fetch(buffer, other, 0, first_column);
  [loop] for (int first = 0; first < STEP; first += kDepth) {
    if (!EARLY_STRIPS) strip.fetch(buffer, other, first, first_column);
    synchronize();
    stage_weights(weights, first);
    strip.stage(other);
    synchronize();
    if (EARLY_STRIPS && first + kDepth < STEP) strip.fetch(buffer, other, first + kDepth, first_column);
    sums.add_staged();
  }
}

// Shows each thread's numbers to the others that hold its lines, as shared_part(0) to shared_part(kAcross - 1).
void share(PerLine part) {
  synchronize();
  set_own(across(), down(), part[0]);
  set_own(across(), kDown + down(), part[1]);
  synchronize();
}

float4 shared_part(int number, int side) { return own_at(number, side * kDown + down()); }

// The sum of the parts of all the threads that hold the same lines.
PerLine summed_across(PerLine part) {
  share(part);
  PerLine whole = {};
  for (int number = 0; number < kAcross; ++number) {
    whole = {whole[0] + shared_part(number, 0), whole[1] + shared_part(number, 1)};
  }
  return whole;
}

// Brings the thread's next line to the front.
PerLine rotated(PerLine lines) { return {float4(lines[0].yzw, lines[1].x), lines[1].yzwx}; }

// Stores the thread's first line, and brings the next to the front. A factor of 0 gives 0 even from NaN.
void store_line(Output<uint> buffer, Block result, inout Sums sums, int line, int first_column, float factor) {
  [ForceUnroll] for (int quad = 0; quad < 2; ++quad) {
    const int column = first_column + (uses_octets() ? kOctet * across() + kQuad * quad : kQuad * held_other(quad));
    float4 values;
    [ForceUnroll] for (int j = 0; j < 4; ++j) values[j] = select(factor == 0, 0, sums.at[4 * quad + j][0].x * factor);
    if (result.holds(line, column)) store_quad(buffer, result.format, result.offset(line, column), values);
  }
  [ForceUnroll] for (int j = 0; j < 8; ++j) sums.at[j] = rotated(sums.at[j]);
}
