// The gather kernels take these arguments beside Params.
#pragma once

#include <vector>

#include "core/format.hpp"
#include "cuda/method.hpp"
#include "cuda/params.hpp"

namespace anyattn::cuda::gather {

inline constexpr int kChunkBytes = 16;

// This says how k or v is stored, and how a tile of it lies in shared memory.
struct StoredRows {
  Matrix matrix;  // Its strides count bytes, as column_stride does.
  int64_t column_stride;
  core::Format format;
  int columns;
  int bytes;        // A row has this many.
  int slice_bytes;  // A block reads at most this many of them.
  // Most rows are copied as they are, in the aligned chunks that they touch. The others are decoded to the compute type
  // on their way, element by element.
  bool is_copied;
  Divisor chunks;  // A row of the tile has this many. They are odd, which spreads the rows over the banks.
  int tile_offset;
};

struct Arguments {
  Schedule schedule;
  StoredRows k, v;
  int q_pitch;  // This counts the bytes of a row of Q's tile, which comes first.
  Scales scales;
  KeyIndices indices;
};

// forward.cu is compiled once for each element type.
template <class T>
std::vector<Method> methods();

}  // namespace anyattn::cuda::gather
