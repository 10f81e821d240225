// This file lays out the threads of a portable kernel, and the stage in shared memory through which they multiply.
#pragma once

#include "shader/kernels/block.slang"

static const int kThreadRows = BLOCK_M / 8;
static const int kThreadColumns = BLOCK_D / 8;
static const int kHeld = BLOCK_N / kThreadColumns;
static const int kDepth = 16;  // The stage holds this much of the axis that is summed over.

// A group computes this many of its BLOCK_D columns of a result: all, three quarters or half.
[vk::constant_id(kValueColumns)] const uint result_columns = BLOCK_D;

static uint thread;

// Threads lie in squares of four, within which NVIDIA's GPUs serve two requests for the same vec4 with one load.
int thread_row() { return (thread >> 1 & 1) | (thread / (2 * kThreadColumns) & (kThreadRows / 2 - 1)) << 1; }
int thread_column() { return (thread & 1) | (thread >> 2 & (kThreadColumns / 2 - 1)) << 1; }

// Side 0 is the first four of the thread's rows, and side 1 the rest.
int4 held_rows(int side) { return thread_row() + kThreadRows * (4 * side + int4(0, 1, 2, 3)); }
int held_column(int j) { return thread_column() + kThreadColumns * j; }

// A Line is one depth of A or B, in which each row or column of threads has two vec4s. The gaps put what neighbouring
// threads store on different banks. Each index has an array of its own, since WebGPU clamps indices, and a clamped sum
// for every depth would take a register each.
struct Line<let kVec4s : int> {
  float4 at[2][kVec4s];
  float4 gap[2];
};

// A Layer is four depths of both.
struct Layer {
  Line<kThreadRows> a[4];
  Line<kThreadColumns> b[4];
  float4 gap[2];
};

groupshared Layer layers[kDepth / 4];

float4 a_at(uint depth, uint side, uint row) { return layers[depth / 4].a[depth % 4].at[side][row]; }
void set_a(uint depth, uint side, uint row, float4 values) { layers[depth / 4].a[depth % 4].at[side][row] = values; }
void set_b(uint depth, uint side, uint column, float4 values) {
  layers[depth / 4].b[depth % 4].at[side][column] = values;
}
