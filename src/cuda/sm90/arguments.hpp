// The sm90 kernels take these arguments beside Params.
#pragma once

#include <cuda.h>

#include "cuda/instance.hpp"
#include "cuda/params.hpp"

namespace anyattn::cuda::sm90 {

// TMA moves boxes of this many columns, which make 128 bytes, the span of its swizzle.
inline constexpr int kPanelColumns = 64;

// wgmma has no true f32, so an f32 operand is first split into this many bf16 planes, which add up to it. Each panel of
// a row is followed by the same panel of the smaller planes.
inline constexpr int kF32Planes = 3;

constexpr int columns_of_planes(int columns) {
  return (columns + kPanelColumns - 1) / kPanelColumns * kPanelColumns * kF32Planes;
}

// Each tensor map has four axes: column, row, and two that together add any offset to the base, in steps of 16 and of
// 2^35 bytes, modulo 2^64. A sequence of n rows is placed so that it ends where the row axis does, and TMA itself then
// fills the rows past n with zeros. The base must be real memory, since TMA reads it in place of what is out of bounds.
inline constexpr int kLog2FineStep = 4;
inline constexpr int kLog2CoarseStep = 35;

// Forward's map of q has one more axis before the rows, along the packed GQA heads.
struct TensorMaps {
  CUtensorMap q, k, v, d_out;
  int page_piece;  // Where k and v are paged, their boxes have this many rows, and the row axis is one page.
  bool gathers;    // TMA cannot load k and v, or not fast, so cp.async gathers their rows.
};

// Makes the maps with boxes of the tiling's sizes. The map of an absent matrix stays blank.
TensorMaps make_tensor_maps(const Params& params, const Tiling& tiling, bool packs_heads = false);

struct SchedulerArguments {
  Schedule schedule;
  // Blocks take their work tiles after the first from a zeroed counter, one for each row of the grid, or in turn if
  // this is null.
  unsigned* counters;
  // A block then finds its next work tile as it begins one, which hides the search behind a short one. Otherwise it
  // does so near the end, so that blocks which draw long tiles from the counter end together.
  bool looks_ahead;
};

// A kernel takes one of these for each of its parts, side by side.
struct KernelArguments {
  TensorMaps maps;
  SchedulerArguments scheduler;
};

inline constexpr int kMostParts = 3;

}  // namespace anyattn::cuda::sm90
