// A subgroup holds MMA_M rows of its group's tile, as fragments of MMA_N columns.
#pragma once

#include "shader/kernels/block.slang"
#include "shader/kernels/matrix/element.slang"
#include "shader/kernels/scores.slang"

// HEAD_DIM is the largest that a program takes. Its code for the fragments past these columns is dropped.
[vk::constant_id(kHeadColumns)] const uint head_columns = 0;
[vk::constant_id(kValueColumns)] const uint value_columns = 0;
[vk::constant_id(kWideResult)] const uint wide_result = 0;

bool has_f32_result() { return kPlanes > 1 || wide_result != 0 || splits != 0; }

// This many adjacent subgroups hold the same rows, and divide the columns of Q and O among themselves.
#ifndef D_PARTS
#define D_PARTS 1
#endif

#define MMA_M (BLOCK_M * LANES * D_PARTS / THREADS)

static const int kFragments = BLOCK_N / MMA_N;  // A subgroup's part of one tile of S is this many fragments.
static const int kSubgroups = THREADS / LANES;
static const int kInputFragments = HEAD_DIM / D_PARTS / MMA_N;
static const int kResultFragments = BLOCK_D / D_PARTS / MMA_N;

// Shared memory is counted in chunks of 16 bytes, and a pitch is the chunks from one row to the next.
static const int kPitchC = MMA_N / 4;
static const int kChunksC = MMA_M * kPitchC;
static const int kPitchA = MMA_N / 8;
static const int kChunksA = MMA_M * kPitchA;
static const int kPlaneChunks = HEAD_DIM / 8;
static const int kStagePitch = kPlanes * kPlaneChunks + 1;  // It is odd, so that rows lie on different banks.
static const int kBlocks = HEAD_DIM / kBlockElements;
// dk and dv stage each query's lse, delta and factor, and forward from a quantised cache each key's steps.
static const int kStageChunks = 2 * BLOCK_N * kStagePitch + (kQuantised ? kBlocks : 3) * BLOCK_N / 4;

// Shared memory holds the stages, and then whatever the layout needs as scratch.
static const int kScratch = STAGES * kStageChunks > kInputChunks ? STAGES * kStageChunks : kInputChunks;
groupshared uint4 smem[kScratch + kScratchChunks];

static int thread;  // Threads are counted subgroup by subgroup.

int lane() { return thread % LANES; }
int subgroup() { return thread / LANES; }
int subgroup_first_row() { return subgroup() / D_PARTS * MMA_M; }
int part() { return subgroup() % D_PARTS; }

// The lanes hold the bits of the subgroup's part of a tile. Each word is for one query and up to 32 keys.
static const int kTileWords = kTransposed ? BLOCK_N : MMA_M * ((BLOCK_N + 31) / 32);
static const int kLaneWords = (kTileWords + LANES - 1) / LANES;

struct TileBits {
  uint words[kLaneWords];
};

// Returns the row or column of S that is the query of the lane's word `i`, and the word's first key.
int2 place_of_word(int i, int first_row, int first_column) {
  const int word = (lane() + i * LANES) % kTileWords;
  if (kTransposed) return {first_column + word, first_row};
  return {query_of(first_row + word % MMA_M), first_column + word / MMA_M * 32};
}

TileBits tile_bits(Head head, int first_row, int first_column) {
  TileBits bits = {};
  [ForceUnroll] for (int i = 0; i < kLaneWords; ++i) {
    const int2 word = place_of_word(i, first_row, first_column);
    bits.words[i] = shown_bits(head.sequence, head.number, word.x, word.y, kTransposed ? MMA_M : lesser(BLOCK_N, 32));
  }
  return bits;
}

void synchronize_subgroup() { GroupMemoryBarrierWithWaveSync(); }

// A lane answers for kHeldRows of the subgroup's rows, and held_row() says which.
typealias HeldRows = float[kHeldRows];
#define EACH_HELD_ROW(i) [ForceUnroll] for (int i = 0; i < kHeldRows; ++i)

#if defined(METAL) || defined(NVIDIA)
#include "shader/kernels/matrix/known_layout.slang"
#else
#include "shader/kernels/matrix/unknown_layout.slang"
#endif
#include "shader/kernels/matrix/fragment_scores.slang"

// All the group's threads call this first.
void start_subgroups() {
  static_assert((kScratch + kScratchChunks) * 16 <= SHARED_KIB << 10, "too much shared memory");
  round_to_nearest();
  // A thread's place in its subgroup need not follow from its place in the group.
  thread = WaveGetWaveIndex() % kSubgroups * LANES + WaveGetLaneIndex() % LANES;
  prepare_layout();
}

// One call of mma() sums the products of this many pairs of fragments. Only planes gain from more than one.
static const int kDepth = kPlanes == 1 ? 1 : 2;

// The subgroup keeps its rows of an input in registers, as A operands. It has `count` columns from `first` on.
struct InputRows {
  FragmentA fragments[kInputFragments];
  int first;
  int count;

  __init(Input<Unit> buffer, Block block, int columns) {
    count = columns / D_PARTS;
    first = part() * count;
    fragments = input_fragments(buffer, block, first, count);
  }

  // Returns A Bᵀ, where B is the `width` * MMA_N staged rows that begin at chunk `b`.
  FragmentC[width] times_transposed<let width : int>(int b) {
    FragmentC c[width];
    [ForceUnroll] for (int i = 0; i < width; ++i) c[i] = FragmentC(kPlanes == 1 ? 0.0F : -0.0F);
    [ForceUnroll] for (int f = 0; f < kInputFragments; f += kDepth) {
      if (f * MMA_N < count) {
        [ForceUnroll] for (int i = 0; i < width; ++i) {
          FragmentA left[kDepth];
          FragmentB right[kDepth];
          [ForceUnroll] for (int j = 0; j < kDepth; ++j) {
            left[j] = fragments[f + j];
            right[j] = load_b_transposed(b + i * MMA_N * kStagePitch + first / 8 + (f + j) * kPitchA);
          }
          c[i] = mma(left, right, c[i]);
        }
      }
    }
    return c;
  }

  // Does the same where B is MMA_N rows of the codes of blocks. Each block's products are multiplied in f32 by its d, of
  // which BLOCK_N lie together from chunk `steps` on, so B is never rounded.
  FragmentC times_transposed_blocks(int b, int steps) {
    static const int kPerBlock = kBlockElements / MMA_N;
    FragmentC c = FragmentC(0.0F);
    [ForceUnroll] for (int block = 0; block < kBlocks; ++block) {
      if (block * kBlockElements < count) {
        FragmentC sum = FragmentC(0.0F);
        [ForceUnroll] for (int i = 0; i < kPerBlock; ++i) {
          const int f = block * kPerBlock + i;
          sum = mma<1>({fragments[f]}, {load_b_transposed(b + f * kPitchA)}, sum);
        }
        c = plus(c, times(sum, repeated_row(steps + block * BLOCK_N / 4)));
      }
    }
    return c;
  }
};

// The subgroup accumulates its rows of a result. It has `count` columns from `first` on.
struct ResultRows {
  FragmentC fragments[kResultFragments];
  int first;
  int count;

  // The groups of `runs` runs divide the columns evenly, and this one has number `run`.
  __init(int columns, int runs, int run) {
    count = divide_up(columns, runs * D_PARTS * MMA_N) * MMA_N;
    first = (select(runs == 1, 0, run) * D_PARTS + part()) * count;
    [ForceUnroll] for (int f = 0; f < kResultFragments; ++f) fragments[f] = FragmentC(0.0F);
  }

  // Adds A B, where B is the `height` * MMA_N staged rows that begin at chunk `b`.
  [mutating] void add_products<let height : int>(FragmentA a[height], int b) {
    static const int kAtOnce = height % kDepth == 0 ? kDepth : 1;
    [ForceUnroll] for (int i = 0; i < height; i += kAtOnce) {
      [ForceUnroll] for (int f = 0; f < kResultFragments; ++f) {
        if (f * MMA_N < count) {
          FragmentA left[kAtOnce];
          FragmentB right[kAtOnce];
          [ForceUnroll] for (int j = 0; j < kAtOnce; ++j) {
            left[j] = a[i + j];
            right[j] = load_b(b + (i + j) * MMA_N * kStagePitch + first / 8 + f * kPitchA);
          }
          fragments[f] = mma(left, right, fragments[f]);
        }
      }
    }
  }

  [mutating] void scale(FragmentC factors) {
    [ForceUnroll] for (int f = 0; f < kResultFragments; ++f) {
      if (f * MMA_N < count) fragments[f] = times(fragments[f], factors);
    }
  }

  // `block` is the whole group's. A factor of 0 gives 0 even from NaN.
  void store(Output<uint4> buffer, Block block, HeldRows factors) {
    block.columns = lesser(block.columns, first + count);
    store_fragments(buffer, block, fragments, first, count, factors);
  }
};

// Counts the runs of BLOCK_D that cover some columns, as the grid does.
int runs_of(int columns) { return divide_up(columns, BLOCK_D); }
