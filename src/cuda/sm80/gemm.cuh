// These GEMMs are one warp wide. An operand loads the four registers that hold 16 of its outer indices over one 32-byte
// step of the inner index.
#pragma once

#include "cuda/sm80/shared_tile.cuh"

namespace anyattn::cuda::sm80 {

template <class T>
inline constexpr int kStepDepth = 32 / sizeof(T);

// This says which operand of the GEMM a load serves, since each wants its registers paired differently.
enum class Hand : uint8_t { left, right };

// The inner index runs along the tile's rows in memory; the outer index counts rows from `first`.
template <class T, int kRows, int kColumns, Banks kBanks = Banks::padded>
struct InnerAlongRows {
  static constexpr int kDepth = kColumns;
  static constexpr bool kInRegisters = false;
  const SharedTile<T, kRows, kColumns, kBanks>& tile;
  int first;

  template <Hand kHand>
  ANYATTN_DEVICE void load(uint32_t (&to)[4], int block, int step) const {
    const int matrix = lane_index() / 8;
    const int outer_half = kHand == Hand::left ? matrix % 2 : matrix / 2;
    const int inner_half = kHand == Hand::left ? matrix / 2 : matrix % 2;
    ptx::ldmatrix(to, tile.address(first + 8 * outer_half + lane_index() % 8, inner_half * tile.kVector, 16 * block,
                                   step * kStepDepth<T>));
  }
};

// The inner index runs down the tile; the outer index counts columns from `first`.
template <class T, int kRows, int kColumns, Banks kBanks = Banks::padded>
struct InnerDownColumns {
  static constexpr int kDepth = kRows;
  static constexpr bool kInRegisters = false;
  const SharedTile<T, kRows, kColumns, kBanks>& tile;
  int first;

  template <Hand kHand>
  ANYATTN_DEVICE void load(uint32_t (&to)[4], int block, int step) const {
    if constexpr (kIsF32<T>) {
      // The halves are the even and the odd rows, which is how a Fragment holds the other operand.
      const float* const corner = &tile.at[lane_column()][first + lane_row()];
      constexpr int kPitch = sizeof tile.at[0] / sizeof(float);
#pragma unroll
      for (int index = 0; index < 4; ++index) {
        const int outer_half = kHand == Hand::left ? index % 2 : index / 2;
        const int inner_half = kHand == Hand::left ? index / 2 : index % 2;
        to[index] = __float_as_uint(corner[(8 * step + inner_half) * kPitch + 16 * block + 8 * outer_half]);
      }
    } else {
      const int matrix = lane_index() / 8;
      const int outer_half = kHand == Hand::left ? matrix % 2 : matrix / 2;
      const int inner_half = kHand == Hand::left ? matrix / 2 : matrix % 2;
      ptx::ldmatrix_transposed(
          to, tile.address(8 * inner_half + lane_index() % 8, first + 8 * outer_half, 16 * step, 16 * block));
    }
  }
};

// This left operand is like InnerAlongRows, but its partner is InnerDownColumns, so f32 needs even and odd halves.
template <class T, int kRows, int kColumns>
struct InnerAlongRowsInPairs : InnerAlongRows<T, kRows, kColumns> {
  template <Hand kHand>
  ANYATTN_DEVICE void load(uint32_t (&to)[4], int block, int step) const {
    if constexpr (kIsF32<T>) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint2 pair = *reinterpret_cast<const uint2*>(
            &this->tile.at[this->first + lane_row() + 16 * block + 8 * half][lane_column() + 8 * step]);
        to[half] = pair.x;
        to[half + 2] = pair.y;
      }
    } else {
      InnerAlongRows<T, kRows, kColumns>::template load<kHand>(to, block, step);
    }
  }
};

// This left operand stays in registers. Its partner must be InnerDownColumns.
template <class T, class Tile>
struct InRegisters {
  static constexpr int kDepth = Tile::kColumns;
  static constexpr bool kInRegisters = true;
  const Tile& tile;

  template <Hand>
  ANYATTN_DEVICE void load(uint32_t (&to)[4], int block, int step) const {
    if constexpr (kIsF32<T>) {
#pragma unroll
      for (int index = 0; index < 4; ++index) {
        to[index] = __float_as_uint(tile(2 * block + index % 2, 2 * step + index / 2));
      }
    } else {
      tile.template pack_operand<T>(to, block, step);
    }
  }
};

template <class T, int kRows, int kColumns, Banks kBanks>
ANYATTN_DEVICE auto rows_of(const SharedTile<T, kRows, kColumns, kBanks>& tile, int first = 0) {
  return InnerAlongRows<T, kRows, kColumns, kBanks>{tile, first};
}

template <class T, int kRows, int kColumns>
ANYATTN_DEVICE auto paired_rows_of(const SharedTile<T, kRows, kColumns>& tile, int first) {
  return InnerAlongRowsInPairs<T, kRows, kColumns>{{tile, first}};
}

template <class T, int kRows, int kColumns, Banks kBanks>
ANYATTN_DEVICE auto columns_of(const SharedTile<T, kRows, kColumns, kBanks>& tile, int first = 0) {
  return InnerDownColumns<T, kRows, kColumns, kBanks>{tile, first};
}

template <class T, class Tile>
ANYATTN_DEVICE auto in_registers(const Tile& tile) {
  return InRegisters<T, Tile>{tile};
}

// An f32 is the sum of two TF32 numbers, to within 2^-22.
struct SplitOperand {
  uint32_t high[4];
  uint32_t low[4];

  ANYATTN_DEVICE explicit SplitOperand(const uint32_t (&whole)[4]) {
#pragma unroll
    for (int index = 0; index < 4; ++index) {
      high[index] = (whole[index] + 0x1000U) & 0xffffe000U;
      low[index] = __float_as_uint(__uint_as_float(whole[index]) - __uint_as_float(high[index]));
    }
  }
};

// Computes sums (16 x 16) += left * right, for one step.
template <class T>
ANYATTN_DEVICE void gemm_step(float (*sums)[4], const uint32_t (&left)[4], const uint32_t (&right)[4]) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if constexpr (kIsF32<T>) {
      // Tensor cores truncate what they add, so the running sum is kept outside them.
      const SplitOperand a(left);
      const SplitOperand b(right);
      float part[4] = {};
      ptx::mma<T>(part, a.low, b.high[2 * half], b.high[2 * half + 1]);
      ptx::mma<T>(part, a.high, b.low[2 * half], b.low[2 * half + 1]);
      ptx::mma<T>(part, a.high, b.high[2 * half], b.high[2 * half + 1]);
#pragma unroll
      for (int index = 0; index < 4; ++index) sums[half][index] += part[index];
    } else {
      ptx::mma<T>(sums[half], left, right[2 * half], right[2 * half + 1]);
    }
  }
}

template <class T, class Tile, class Left, class Right>
ANYATTN_DEVICE void add_step(Tile& sum, const Left& left, const Right& right, int step) {
  static_assert(Left::kDepth == Right::kDepth && Tile::kColumns % 16 == 0);
  uint32_t a[Tile::kRows / 16][4];
#pragma unroll
  for (int row = 0; row < Tile::kRows / 16; ++row) left.template load<Hand::left>(a[row], row, step);
#pragma unroll
  for (int column = 0; column < Tile::kColumns / 16; ++column) {
    uint32_t b[4];
    right.template load<Hand::right>(b, column, step);
#pragma unroll
    for (int row = 0; row < Tile::kRows / 16; ++row) gemm_step<T>(&sum.blocks[row][2 * column], a[row], b);
  }
}

// Adds to sum[i][j] the dot product of left's outer index i and right's outer index j.
template <class T, class Tile, class Left, class Right>
ANYATTN_DEVICE void gemm(Tile& sum, const Left& left, const Right& right) {
  // Unrolled in full, f32's many temporaries would be hoisted until they spill.
  constexpr int kSteps = Left::kDepth / kStepDepth<T>;
  constexpr int kF32Steps = Tile::kRows * Tile::kColumns < 32 * 64 ? 2 : 1;
#pragma unroll(kIsF32<T> && !Left::kInRegisters ? kF32Steps : kSteps)
  for (int step = 0; step < kSteps; ++step) add_step<T>(sum, left, right, step);
}

// This is gemm() for the first `columns` only, if kAcross warps share the head dim. Each test for the end has all the
// steps of a block of columns behind it, so that their latencies overlap.
template <class T, int kAcross, class Tile, class Left, class Right>
ANYATTN_DEVICE void column_gemm(Tile& sum, const Left& left, const Right& right, int columns) {
  if constexpr (kAcross == 1) {
    gemm<T>(sum, left, right);
  } else {
    constexpr int kSteps = Left::kDepth / kStepDepth<T>;
    constexpr int kBlocks = Tile::kRows / 16;
    uint32_t a[kSteps][kBlocks][4];
#pragma unroll
    for (int index = 0; index < kSteps * kBlocks; ++index)
      left.template load<Hand::left>(a[index / kBlocks][index % kBlocks], index % kBlocks, index / kBlocks);
#pragma unroll
    for (int column = 0; column < Tile::kColumns / 16; ++column) {
      if (column > 0 && 16 * column >= columns) break;
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        uint32_t b[4];
        right.template load<Hand::right>(b, column, step);
#pragma unroll
        for (int row = 0; row < kBlocks; ++row) gemm_step<T>(&sum.blocks[row][2 * column], a[step][row], b);
      }
    }
  }
}

// This is a GEMM over the head dim, which kAcross neighbouring warps share. The operands hold zeros from `depth` on,
// and wide or f32 heads skip those.
template <class T, int kAcross, class Tile, class Left, class Right>
ANYATTN_DEVICE void score_gemm(Tile& sum, const Left& left, const Right& right, int depth, int warp) {
  if constexpr (kIsF32<T> || kAcross > 1) {
    constexpr int kRound = 2 * kStepDepth<T> * kAcross;
    const int steps = (min(depth, Left::kDepth) + kRound - 1) / kRound * 2;
    const int first = warp % kAcross * steps;
#pragma unroll 1
    for (int step = first; step < first + steps; step += 2) {
      add_step<T>(sum, left, right, step);
      add_step<T>(sum, left, right, step + 1);
    }
  } else {
    gemm<T>(sum, left, right);
  }
}

// The warps that share a score_gemm each have a term of its result, and all add those up in the same order. The block
// must synchronise between the two calls.
template <class Tile, int kWarps, int kAcross>
struct ScoreTerms {
  float of_warp[kWarps][Tile::kLaneRows][Tile::kLaneColumns][32];

  ANYATTN_DEVICE void put(Tile& term, int warp) {
    term.each([&](float value, int r, int c) { of_warp[warp][r][c][lane_index()] = value; });
  }

  ANYATTN_DEVICE void add_up(Tile& sum, int warp) const {
    sum.fill(0);
#pragma unroll
    for (int other = 0; other < kAcross; ++other)
      sum.each(
          [&](float& value, int r, int c) { value += of_warp[warp / kAcross * kAcross + other][r][c][lane_index()]; });
  }
};

template <class Tile, int kWarps>
struct ScoreTerms<Tile, kWarps, 1> {
  ANYATTN_DEVICE void put(Tile&, int) {}
  ANYATTN_DEVICE void add_up(Tile&, int) const {}
};

// Gives each of kWarps its share of the columns, in whole blocks.
template <int kWarps>
ANYATTN_DEVICE int columns_for_each(int columns) {
  return (columns + 16 * kWarps - 1) / (16 * kWarps) * 16;
}

// This is one warp's tile of a kRows x kColumns result, with kWarpsDown of the block's kWarps down it.
template <int kRows, int kColumns, int kWarps, int kWarpsDown>
struct WarpTile {
  using Tile = Fragment<kRows / kWarpsDown, kColumns / (kWarps / kWarpsDown)>;

  int row;
  int column;

  ANYATTN_DEVICE explicit WarpTile(int warp)
      : row(warp % kWarpsDown * Tile::kRows), column(warp / kWarpsDown * Tile::kColumns) {}
};

}  // namespace anyattn::cuda::sm80
