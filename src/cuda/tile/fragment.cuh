// A Fragment is a warp's tile of f32 values, in the layout in which mma and wgmma accumulate.
#pragma once

#include "cuda/ptx/math.cuh"

namespace anyattn::cuda {

ANYATTN_DEVICE int lane_index() { return static_cast<int>(threadIdx.x % 32); }

// Tells the compiler that a value is the same across the warp, so that it can stay in a uniform register.
ANYATTN_DEVICE int warp_uniform(int value) { return __shfl_sync(kWholeWarp, value, 0); }

// Every jump over unused code stalls a warp for its next instructions, so rare steps share one test. A block that
// begins with this keeps its own tests inside.
ANYATTN_DEVICE void begin_rare_steps() { asm volatile(""); }

ANYATTN_DEVICE int warp_index() { return warp_uniform(static_cast<int>(threadIdx.x / 32)); }

template <class Storage>
ANYATTN_DEVICE Storage& shared_storage() {
  extern __shared__ __align__(1024) uint4 dynamic_shared[];
  return *reinterpret_cast<Storage*>(dynamic_shared);
}

// Four neighbouring lanes, a quad, share a row.
ANYATTN_DEVICE int lane_row() { return lane_index() / 4; }
ANYATTN_DEVICE int lane_column() { return lane_index() % 4 * 2; }

// These two reduce over every kStep-th of aligned groups of kLanes lanes.
template <int kLanes, int kStep = 1>
ANYATTN_DEVICE float lanes_max(float value) {
#pragma unroll
  for (int distance = kStep; distance < kLanes; distance *= 2)
    value = fmaxf(value, __shfl_xor_sync(kWholeWarp, value, distance));
  return value;
}

template <int kLanes, int kStep = 1>
ANYATTN_DEVICE float lanes_sum(float value) {
#pragma unroll
  for (int distance = kStep; distance < kLanes; distance *= 2) value += __shfl_xor_sync(kWholeWarp, value, distance);
  return value;
}

// A lane holds kLaneRows x kLaneColumns of the tile. Its (r, c) lies at row lane_row() + row_step(r) and column
// lane_column() + column_step(c).
__host__ __device__ constexpr int row_step(int r) { return 8 * r; }
__host__ __device__ constexpr int column_step(int c) { return c / 2 * 8 + c % 2; }

// These work on each of a lane's values, in any layout.
template <class Tile>
struct LaneValues {
  // Calls visit(value, r, c).
  template <class Visit>
  ANYATTN_DEVICE void each(const Visit& visit) {
#pragma unroll
    for (int c = 0; c < Tile::kLaneColumns; ++c) {
#pragma unroll
      for (int r = 0; r < Tile::kLaneRows; ++r) visit(static_cast<Tile&>(*this)(r, c), r, c);
    }
  }

  ANYATTN_DEVICE void fill(float constant) {
    each([&](float& value, int, int) { value = constant; });
  }

  ANYATTN_DEVICE void scale(float factor) {
    each([&](float& value, int, int) { value *= factor; });
  }

  template <int kCount>
  ANYATTN_DEVICE void scale_rows(const float (&factors)[kCount]) {
    static_assert(kCount == Tile::kLaneRows);
    each([&](float& value, int r, int) { value *= factors[r]; });
  }
};

template <int kRowCount, int kColumnCount>
struct Fragment : LaneValues<Fragment<kRowCount, kColumnCount>> {
  static constexpr int kRows = kRowCount;
  static constexpr int kColumns = kColumnCount;
  static constexpr int kLaneRows = kRows / 8;
  static constexpr int kLaneColumns = kColumns / 4;

  float blocks[kRows / 16][kColumns / 8][4];

  ANYATTN_DEVICE float& operator()(int r, int c) { return blocks[r / 2][c / 2][r % 2 * 2 + c % 2]; }
  ANYATTN_DEVICE float operator()(int r, int c) const { return blocks[r / 2][c / 2][r % 2 * 2 + c % 2]; }

  // Rounds columns [16 step, 16 step + 16) of rows [16 block, 16 block + 16) into the left operand of a 16-bit GEMM.
  template <class T>
  ANYATTN_DEVICE void pack_operand(uint32_t (&operand)[4], int block, int step) const {
#pragma unroll
    for (int index = 0; index < 4; ++index) {
      const float (&source)[4] = blocks[block][2 * step + index / 2];
      operand[index] = ptx::pack<T>(source[index % 2 * 2], source[index % 2 * 2 + 1]);
    }
  }
};

}  // namespace anyattn::cuda
