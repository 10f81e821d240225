// Each kernel takes 64 x 64 bf16 matrices through one family's tile operations, and nothing of attention.
#pragma once

#include "cuda/sm90/arguments.hpp"

namespace anyattn::tests {

inline constexpr int kTileSide = 64;

// `result` gets three f32 matrices: s = a b^T, then s b with s in registers, then s^T b with s in shared memory.
// The rows of b from `b_rows` on must read as zeros. a is params.q, and b is params.k.
void multiply_sm80(const cuda::Params& params, int b_rows, float* result);
void multiply_sm90(const cuda::Params& params, const cuda::sm90::TensorMaps& maps, int b_rows, float* result);

}  // namespace anyattn::tests
