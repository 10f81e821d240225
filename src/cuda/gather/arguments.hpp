// The gather kernels take these arguments beside Params.
#pragma once

#include <vector>

#include "core/format.hpp"
#include "cuda/method.hpp"
#include "cuda/params.hpp"

namespace anyattn::cuda::gather {

inline constexpr int kChunkBytes = 16;

// Gives the chunks of a tile's row, which are odd to spread the rows over the banks.
constexpr int chunks_for(int bytes, int alignment) {
  return ((bytes + kChunkBytes - alignment + kChunkBytes - 1) / kChunkBytes / 2 * 2) + 1;
}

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
  Divisor chunks;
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
