// unit.slang for Metal. A thread holds two neighbours of a row as plain numbers, and they form a simdgroup_matrix only to
// be multiplied. Apple does not document which thread holds which; the self-test refuses a device that differs.
#pragma once

#include "shader/kernels/matrix/element.slang"

#ifdef INPUT_Bf16
static const uint kElementFormat = kBf16;
#else
static const uint kElementFormat = kF16;
#endif

// In f32 whatever the input, which widens exactly.
struct Unit {
  float2 held;

  __init(float value) { held = value; }
  static int GetLength() { return 2; }

  __subscript(int e) -> float {
    get { return held[e]; }
    set { held[e] = newValue; }
  }
};

typealias Sum = Unit;
typealias Left = Unit;
typealias Right = Unit;

int held_row() { return lane() / 16 * 4 + lane() / 2 % 4; }
int held_column() { return lane() / 8 % 2 * 4 + lane() % 2 * 2; }

Unit unit_of(float2 held) {
  Unit unit = Unit(0);
  unit.held = held;
  return unit;
}

uint4 load_cell(int at) { return cells[at]; }
void store_cell(int at, uint4 words) { cells[at] = words; }

// Of a row of eight 16-bit elements, those at an even column and the next.
float2 pair_at(int cell, int column) { return widened(cells[cell][column / 2], kElementFormat); }

// `at` and `pitch` count cells of shared memory.
Sum load_sum(int at, int pitch) {
  const float4 quad = asfloat(cells[at + held_row() * pitch + held_column() / 4]);
  return unit_of(held_column() % 4 == 0 ? quad.xy : quad.zw);
}

Left load_left(int at, int pitch) { return unit_of(pair_at(at + held_row() * pitch, held_column())); }
Right load_right(int at, int pitch) { return load_left(at, pitch); }

Right load_transposed(int at, int pitch) {
  const int cell = at + held_column() * pitch;
  return unit_of(float2(pair_at(cell, held_row())[held_row() % 2], pair_at(cell + pitch, held_row())[held_row() % 2]));
}

// One thread stores each cell, since a store to part of a vector may rewrite all of it.
void store_sum(Sum sum, int at, int pitch) {
  const float2 next = WaveReadLaneAt(sum.held, lane() ^ 1);
  if (held_column() % 4 == 0) cells[at + held_row() * pitch + held_column() / 4] = asuint(float4(sum.held, next));
}

float2 simdgroup_product(float2 left, float2 right, float2 sum) {
  __requirePrelude(R"(#include <metal_stdlib>
static inline metal::simdgroup_float8x8 anyattn_matrix(metal::float2 held) {
  metal::simdgroup_float8x8 whole;
  whole.thread_elements()[0] = held.x;
  whole.thread_elements()[1] = held.y;
  return whole;
}
static inline metal::float2 anyattn_product(metal::float2 left, metal::float2 right, metal::float2 sum) {
  metal::simdgroup_float8x8 result;
  metal::simdgroup_multiply_accumulate(result, anyattn_matrix(left), anyattn_matrix(right), anyattn_matrix(sum));
  return metal::float2(result.thread_elements()[0], result.thread_elements()[1]);
}
)");
  __intrinsic_asm "anyattn_product($0, $1, $2)";
}

Sum multiply_add(Left left, Right right, Sum sum) { return unit_of(simdgroup_product(left.held, right.held, sum.held)); }

// These work element by element.
Sum plus(Sum a, Sum b) { return unit_of(a.held + b.held); }
Sum minus(Sum a, Sum b) { return unit_of(a.held - b.held); }
Sum times(Sum a, Sum b) { return unit_of(a.held * b.held); }

void synchronize_subgroup() { GroupMemoryBarrierWithWaveSync(); }
