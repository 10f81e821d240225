// The arguments that sm90 kernels take beside Params.
#pragma once

#include <cuda.h>

#include "cuda/params.hpp"

namespace anyattn::cuda::sm90 {

// The copy engine moves boxes of this many columns: 128 bytes, the span of its swizzle.
inline constexpr int kPanelColumns = 64;

// A piece of a page must be whole groups of the swizzle's rows.
inline constexpr int kSwizzleRows = 8;

// Each map has four axes: column, row, and two that together add any offset to the base, in steps of 16 and of 2^35
// bytes, modulo 2^64. A sequence of n rows is placed so that it ends where the row axis does, and the engine itself
// then fills the rows past n with zeros. The base must be real memory: the engine reads it in place of what is out of
// bounds.
inline constexpr int kLog2FineStep = 4;
inline constexpr int kLog2CoarseStep = 35;

struct Maps {
  CUtensorMap q, k, v, d_out;
  int page_piece;  // the rows of k's and v's boxes, where they are paged: the row axis is then one page
};

struct Tour {
  Schedule schedule;
  unsigned* next;  // a zeroed counter from which blocks take work after their first; null: they take it in turn
};

// What one part of a kernel needs. A kernel takes one for each of its parts, side by side.
struct Errand {
  Maps maps;
  Tour tour;
};

inline constexpr int kMostParts = 3;

}  // namespace anyattn::cuda::sm90
