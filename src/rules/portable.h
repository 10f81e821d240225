// The rules are scalar functions in a C-like subset (no templates, references or 64-bit integers), so that host
// code, CUDA kernels and shader languages can all compile the one copy.
#pragma once

#ifdef __CUDACC__
#define ANYATTN_RULE __host__ __device__ __forceinline__
#else
#define ANYATTN_RULE inline
#endif

#ifdef __SLANG__
typedef uint unsigned;
#endif

namespace anyattn::rules {

ANYATTN_RULE int lesser(int a, int b) { return a < b ? a : b; }
ANYATTN_RULE int greater(int a, int b) { return a > b ? a : b; }
ANYATTN_RULE int clamped(int value, int lo, int hi) { return lesser(greater(value, lo), hi); }

}  // namespace anyattn::rules
