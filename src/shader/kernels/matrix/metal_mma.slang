// These are the products on Apple's SIMD-group matrices. A thread's pair forms a simdgroup_matrix only to be multiplied.
#pragma once

// An operand holds f32 whatever the input, which widens exactly.
typealias FragmentA = float2;
typealias FragmentB = float2;

// Apple does not document which thread holds which element.
static const int2 kQuadLanes = {1, 8};
int quad_row() { return lane() / 16 * 4 + lane() / 2 % 4; }
int place_in_quad() { return lane() / 8 % 2 * 2 + lane() % 2; }

uint4 load_chunk(int at) { return smem[at]; }
void store_chunk(int at, uint4 words) { smem[at] = words; }

// One thread stores each chunk, since a store to part of a vector may rewrite all of it.
void store_words(int at, int count, uint word, int number) {
  const uint2 pair = uint2(word, WaveReadLaneAt(word, lane() ^ 1));
  const uint4 words = uint4(pair, WaveReadLaneAt(pair, lane() ^ 2));
  if (number < count && number % 4 == 0) smem[at + number / 4] = words;
}

uint2 load_half_chunk(int at, int side) { return side == 0 ? smem[at].xy : smem[at].zw; }

FragmentA fragment_of_pairs(Planes pairs[kPairs]) { return widened(pairs[0][0], kElementFormat); }

// Returns one of the four pairs of 16-bit elements in a chunk.
float2 staged_pair(int chunk, int number) { return widened(smem[chunk][number], kElementFormat); }

FragmentA load_a(int at, int pitch) { return staged_pair(at + quad_row() * pitch, place_in_quad()); }
FragmentB load_b(int at) { return load_a(at, kStagePitch); }

FragmentB load_b_transposed(int at) {
  const int chunk = at + 2 * place_in_quad() * kStagePitch;
  return {staged_pair(chunk, quad_row() / 2)[quad_row() % 2],
          staged_pair(chunk + kStagePitch, quad_row() / 2)[quad_row() % 2]};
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

FragmentC mma<let depth : int>(FragmentA a[depth], FragmentB b[depth], FragmentC c) {
  float2 sums = c.pair(0);
  [ForceUnroll] for (int i = 0; i < depth; ++i) sums = simdgroup_product(a[i], b[i], sums);
  c[0] = sums.x;
  c[1] = sums.y;
  return c;
}
