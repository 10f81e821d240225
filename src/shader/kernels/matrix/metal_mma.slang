// This is mma.slang for Metal. A thread holds two neighbours of a row as plain numbers, and they form a
// simdgroup_matrix only to be multiplied. Apple does not document which thread holds which; the self-test refuses a
// device that differs.
#pragma once

#include "shader/kernels/matrix/element.slang"

// A fragment holds f32 whatever the input, which widens exactly.
struct Fragment {
  float2 held;

  __init(float value) { held = value; }
  static int GetLength() { return 2; }

  __subscript(int e) -> float {
    get { return held[e]; }
    set { held[e] = newValue; }
  }
};

typealias FragmentC = Fragment;
typealias FragmentA = Fragment;
typealias FragmentB = Fragment;

int held_row() { return lane() / 16 * 4 + lane() / 2 % 4; }
int held_column() { return lane() / 8 % 2 * 4 + lane() % 2 * 2; }

Fragment fragment_of(float2 held) {
  Fragment fragment = Fragment(0);
  fragment.held = held;
  return fragment;
}

uint4 load_chunk(int at) { return smem[at]; }
void store_chunk(int at, uint4 words) { smem[at] = words; }

// One thread stores each chunk, since a store to part of a vector may rewrite all of it.
void store_words(int at, int count, uint word, int number) {
  const uint2 pair = uint2(word, WaveReadLaneAt(word, lane() ^ 1));
  const uint4 words = uint4(pair, WaveReadLaneAt(pair, lane() ^ 2));
  if (number < count && number % 4 == 0) smem[at + number / 4] = words;
}

// Returns the elements at an even column and the next, from a row of eight 16-bit elements.
float2 pair_at(int chunk, int column) { return widened(smem[chunk][column / 2], kElementFormat); }

// `at` and `pitch` count chunks of shared memory.
FragmentC load_c(int at, int pitch) {
  const float4 vec4 = asfloat(smem[at + held_row() * pitch + held_column() / 4]);
  return fragment_of(held_column() % 4 == 0 ? vec4.xy : vec4.zw);
}

FragmentC load_c_transposed(int at, int pitch) {
  const int chunk = at + held_column() * pitch + held_row() / 4;
  return fragment_of(asfloat(uint2(smem[chunk][held_row() % 4], smem[chunk + pitch][held_row() % 4])));
}

FragmentA load_a(int at, int pitch) { return fragment_of(pair_at(at + held_row() * pitch, held_column())); }
FragmentB load_b(int at, int pitch) { return load_a(at, pitch); }

FragmentB load_b_transposed(int at, int pitch) {
  const int chunk = at + held_column() * pitch;
  return fragment_of(float2(pair_at(chunk, held_row())[held_row() % 2],
                            pair_at(chunk + pitch, held_row())[held_row() % 2]));
}

// Here too one thread stores each chunk.
void store_c(FragmentC c, int at, int pitch) {
  const float2 next = WaveReadLaneAt(c.held, lane() ^ 1);
  if (held_column() % 4 == 0) smem[at + held_row() * pitch + held_column() / 4] = asuint(float4(c.held, next));
}

float2 simdgroup_product(float2 a, float2 b, float2 c) {
  __requirePrelude(R"(#include <metal_stdlib>
static inline metal::simdgroup_float8x8 anyattn_matrix(metal::float2 held) {
  metal::simdgroup_float8x8 whole;
  whole.thread_elements()[0] = held.x;
  whole.thread_elements()[1] = held.y;
  return whole;
}
static inline metal::float2 anyattn_product(metal::float2 a, metal::float2 b, metal::float2 c) {
  metal::simdgroup_float8x8 result;
  metal::simdgroup_multiply_accumulate(result, anyattn_matrix(a), anyattn_matrix(b), anyattn_matrix(c));
  return metal::float2(result.thread_elements()[0], result.thread_elements()[1]);
}
)");
  __intrinsic_asm "anyattn_product($0, $1, $2)";
}

FragmentC mma(FragmentA a, FragmentB b, FragmentC c) { return fragment_of(simdgroup_product(a.held, b.held, c.held)); }

// These work element by element.
FragmentC plus(FragmentC a, FragmentC b) { return fragment_of(a.held + b.held); }
FragmentC minus(FragmentC a, FragmentC b) { return fragment_of(a.held - b.held); }
FragmentC times(FragmentC a, FragmentC b) { return fragment_of(a.held * b.held); }

void synchronize_subgroup() { GroupMemoryBarrierWithWaveSync(); }
