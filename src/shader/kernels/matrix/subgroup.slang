// A subgroup holds MMA_M rows of its group's tile, as fragments of MMA_N columns. It has one fragment's worth of shared
// memory as scratch, through which values pass between its lanes and its fragments.
#pragma once

#include "shader/kernels/block.slang"
#include "shader/kernels/scores.slang"

static const int kFragments = BLOCK_N / MMA_N;  // A subgroup's part of one tile of S is this many fragments.

// Shared memory is counted in chunks of 16 bytes, and a pitch is the chunks from one row to the next.
static const int kPitchC = MMA_N / 4;
static const int kChunksC = MMA_M * kPitchC;
static const int kPitchA = MMA_N / 8;
static const int kChunksA = MMA_M * kPitchA;
static const int kStagePitch = HEAD_DIM / 8 + 1;       // It is odd, so that a fragment's rows lie on different banks.
static const int kBlocks = HEAD_DIM / kBlockElements;
// dk and dv stage each query's lse, delta and factor, and forward from a quantised cache each key's steps.
static const int kStageChunks = 2 * BLOCK_N * kStagePitch + (kQuantised ? kBlocks : 3) * BLOCK_N / 4;

// Shared memory holds two stages, the positions, and each subgroup's scratch.
static const int kPositions = 2 * kStageChunks;
static const int kChunks = kPositions + (1 + THREADS / LANES) * kChunksC;
groupshared uint4 smem[kChunks];

#ifdef METAL
#include "shader/kernels/matrix/metal_mma.slang"
#else
#include "shader/kernels/matrix/mma.slang"
#endif

static int thread;          // Threads are counted subgroup by subgroup.
static bool layouts_agree;  // Element e of a FragmentC and of a FragmentA lie at the same place in the matrix.

int lane() { return thread % LANES; }
int scratch() { return kPositions + (1 + thread / LANES) * kChunksC; }
int subgroup_first_row() { return thread / LANES * MMA_M; }

// Returns the fragment in which each element is its row * MMA_N + its column.
[ForceInline] FragmentC positions() { return load_c(kPositions, kPitchC); }

static const int kFragmentRows = MMA_M;

// The lanes hold the bits of the subgroup's part of a tile. Each word is for one query and up to 32 keys.
static const int kTileWords = kTransposed ? BLOCK_N : MMA_M * ((BLOCK_N + 31) / 32);

struct TileBits {
  uint words[(kTileWords + LANES - 1) / LANES];

  // Puts -inf where the bits are 0, in the tile's fragments from number `first` on. The words pass through the scratch,
  // and a pitch of 0 gives each element its query's.
  [ForceInline] void mask<let count : int>(inout FragmentC s[count], int first) {
    static_assert(kTileWords <= 4 * kChunksC, "the words fit the scratch");
    synchronize_subgroup();
    [ForceUnroll] for (int i = 0; i < (kTileWords + LANES - 1) / LANES; ++i) {
      store_words(scratch() + i * LANES / 4, LANES, words[i], lane());
    }
    synchronize_subgroup();
    const FragmentC at = positions();
    [ForceUnroll] for (int f = 0; f < count; ++f) {
      const uint column = (first + f) * MMA_N;
      FragmentC result;
      if (kTransposed) {
        result = load_c(scratch() + column / 4, 0);
      } else {
        result = load_c_transposed(scratch() + column / 32 * MMA_M / 4, 0);
      }
      EACH_ELEMENT(e) {
        const uint bit = kTransposed ? 1U << uint(at[e]) / MMA_N : 1U << uint(at[e]) % MMA_N << column % 32;
        result[e] = select((asuint(result[e]) & bit) != 0, s[f][e], params.minus_infinity);
      }
      s[f] = result;
    }
  }
};

// Returns the query and the first key of the lane's word `i`.
int2 place_of_word(int i, int first_row, int first_column) {
  const int word = (lane() + i * LANES) % kTileWords;
  if (kTransposed) return {first_column + word, first_row};
  return {first_row + word % MMA_M, first_column + word / MMA_M * 32};
}

[ForceInline] TileBits tile_bits(Head head, int first_row, int first_column) {
  static_assert(kTransposed || kTileWords <= LANES, "each word has a lane");
  TileBits bits = {};
  [ForceUnroll] for (int i = 0; i < (kTileWords + LANES - 1) / LANES; ++i) {
    const int2 word = place_of_word(i, first_row, first_column);
    bits.words[i] = shown_bits(head.sequence, head.number, word.x, word.y, kTransposed ? MMA_M : lesser(BLOCK_N, 32));
  }
  return bits;
}

#include "shader/kernels/matrix/fragment_scores.slang"

[ForceInline] void spill(FragmentC c) {
  synchronize_subgroup();
  store_c(c, scratch(), kPitchC);
  synchronize_subgroup();
}

float4 spilled(int chunk) { return asfloat(load_chunk(scratch() + chunk)); }

// Returns the fragment whose row r is filled with the value that lane r gives.
[ForceInline] FragmentC broadcast_rows(float value) {
  synchronize_subgroup();
  if (lane() < MMA_M) {
    [ForceUnroll] for (int i = 0; i < kPitchC; ++i) store_chunk(scratch() + lane() * kPitchC + i, asuint(value));
  }
  synchronize_subgroup();
  return load_c(scratch(), kPitchC);
}

// In this reduction and the next, lane r gets the result of row r.
[ForceInline] float row_max(FragmentC c) {
  spill(c);
  float4 part = kLowest;
  [ForceUnroll] for (int i = 0; i < kPitchC; ++i) {
    const float4 values = spilled(lane() % MMA_M * kPitchC + i);
    part = select(values > part, values, part);  // max() may let a NaN hide the maximum.
  }
  return max(max(part.x, part.y), max(part.z, part.w));
}

[ForceInline] float row_sum(FragmentC c) {
  spill(c);
  float4 part = 0;
  [ForceUnroll] for (int i = 0; i < kPitchC; ++i) part += spilled(lane() % MMA_M * kPitchC + i);
  return (part.x + part.y) + (part.z + part.w);
}

// Lane i gives the fragment's ith vec8, in row-major order.
[ForceInline] FragmentA fragment_of_vec8s(uint4 vec8) {
  synchronize_subgroup();
  if (lane() < kChunksA) store_chunk(scratch() + lane(), vec8);
  synchronize_subgroup();
  return load_a(scratch(), kPitchA);
}

uint4 rounded_vec8(float4 low, float4 high) {
  return uint4(rounded_pair(low.xy), rounded_pair(low.zw), rounded_pair(high.xy), rounded_pair(high.zw));
}

[ForceInline] FragmentA rounded_in_place(FragmentC c) {
  FragmentA a;
  EACH_ELEMENT(e) a[e] = Element(ready_to_convert(c[e]));
  return a;
}

[ForceInline] FragmentA rounded_through_shared(FragmentC c) {
  spill(c);
  const int chunk = lane() % kChunksA * 2;
  return fragment_of_vec8s(rounded_vec8(spilled(chunk), spilled(chunk + 1)));
}

// Rounds P or dS to 16 bits, to be the A operand of the next product.
[ForceInline] FragmentA[count] rounded<let count : int>(FragmentC c[count]) {
  FragmentA a[count];
  if (layouts_agree) {
    [ForceUnroll] for (int f = 0; f < count; ++f) a[f] = rounded_in_place(c[f]);
  } else {
    [ForceUnroll] for (int f = 0; f < count; ++f) a[f] = rounded_through_shared(c[f]);
  }
  return a;
}

// Finds out which lane holds which element of a fragment. All the group's threads call this first.
[ForceInline] void discover_layouts() {
  static_assert(kChunks * 16 <= SHARED_KIB << 10, "too much shared memory");
  static_assert(BLOCK_M * LANES == THREADS * MMA_M, "each subgroup holds MMA_M rows");
  round_to_nearest();
  // A thread's place in its subgroup need not follow from its place in the group.
  thread = WaveGetWaveIndex() % (THREADS / LANES) * LANES + WaveGetLaneIndex() % LANES;
  const float4 run = float4(0, 1, 2, 3);
  for (int chunk = thread; chunk < kChunksC; chunk += THREADS) store_chunk(kPositions + chunk, asuint(run + 4 * chunk));
  synchronize();
  const FragmentC in_c = positions();
  const FragmentA in_a = fragment_of_vec8s(rounded_vec8(run + 8 * lane(), run + 8 * lane() + 4));
  bool agree = FragmentC.GetLength() == FragmentA.GetLength();
  if (agree) EACH_ELEMENT(e) agree = and(agree, in_c[e] == float(in_a[e]));
#ifdef ROUNDS_THROUGH_SHARED
  layouts_agree = false;
#else
  layouts_agree = WaveActiveAllTrue(agree);
#endif
}

#ifdef METAL  // All of Metal's fragments have one type, and so one layout.
#define FOR_KNOWN_LAYOUTS(work) \
  layouts_agree = true;         \
  work;
#else
// A branch within each tile would cost the plain kernels a tenth of their speed, so they get a copy for each case.
// The usual case comes last, since NVIDIA's compiler treats the first copy's branches as divergent.
#define FOR_KNOWN_LAYOUTS(work)           \
  if (general == 0 && !layouts_agree) {   \
    layouts_agree = false;                \
    work;                                 \
    return;                               \
  }                                       \
  if (general == 0) layouts_agree = true; \
  work;
#endif

// The subgroup keeps its rows of an input in registers, as A operands.
struct InputRows {
  FragmentA fragments[HEAD_DIM / MMA_N];

  [ForceInline] __init(Input<Unit> buffer, Block block) {
    uint4 vec8s[HEAD_DIM / MMA_N];
    [ForceUnroll] for (int f = 0; f < HEAD_DIM / MMA_N; ++f) {
      vec8s[f] = block.fetch(buffer, lane() % kChunksA / kPitchA, f * MMA_N + lane() % kPitchA * 8).words;
    }
    [ForceUnroll] for (int f = 0; f < HEAD_DIM / MMA_N; ++f) fragments[f] = fragment_of_vec8s(vec8s[f]);
  }

  // Returns A Bᵀ, where B is the MMA_N staged rows that begin at chunk `b`.
  [ForceInline] FragmentC times_transposed(int b) {
    FragmentC c = FragmentC(0.0F);
    [ForceUnroll] for (int f = 0; f < HEAD_DIM / MMA_N; ++f) {
      c = mma(fragments[f], load_b_transposed(b + f * kPitchA, kStagePitch), c);
    }
    return c;
  }

  // Does the same where B holds the codes of blocks. Each block's products are multiplied in f32 by its d, of which
  // BLOCK_N lie together from chunk `steps` on, so B is never rounded.
  [ForceInline] FragmentC times_transposed_blocks(int b, int steps) {
    static const int kPerBlock = kBlockElements / MMA_N;
    FragmentC c = FragmentC(0.0F);
    [ForceUnroll] for (int block = 0; block < kBlocks; ++block) {
      FragmentC part = FragmentC(0.0F);
      [ForceUnroll] for (int i = 0; i < kPerBlock; ++i) {
        const int f = block * kPerBlock + i;
        part = mma(fragments[f], load_b_transposed(b + f * kPitchA, kStagePitch), part);
      }
      // Loading with a pitch of 0 repeats the keys' numbers in every row.
      c = plus(c, times(part, load_c(steps + block * BLOCK_N / 4, 0)));
    }
    return c;
  }
};

// The subgroup accumulates BLOCK_D columns of its rows of a result, from `first_column` on.
struct ResultRows {
  FragmentC fragments[BLOCK_D / MMA_N];
  int first_column;

  [ForceInline] __init(Index place) {
    first_column = BLOCK_D == HEAD_DIM ? 0 : place.column * BLOCK_D;
    [ForceUnroll] for (int f = 0; f < BLOCK_D / MMA_N; ++f) fragments[f] = FragmentC(0.0F);
  }

  // Adds A B, where B is the MMA_N staged rows that begin at chunk `b`.
  [ForceInline] [mutating] void add_product(FragmentA a, int b) {
    [ForceUnroll] for (int f = 0; f < BLOCK_D / MMA_N; ++f) {
      fragments[f] = mma(a, load_b(b + first_column / 8 + f * kPitchA, kStagePitch), fragments[f]);
    }
  }

  // `block` is the whole group's. Lane r gives the factor of row r, and a factor of 0 gives 0 even from NaN.
  [ForceInline] void store(Output<uint> buffer, Block block, float factor) {
    [ForceUnroll] for (int f = 0; f < BLOCK_D / MMA_N; ++f) {
      spill(fragments[f]);
      store_spilled(buffer, block, first_column + f * MMA_N, factor);
    }
  }
};

void store_spilled(Output<uint> buffer, Block block, int first_column, float lane_factor) {
  [ForceUnroll] for (int first = 0; first < kChunksC; first += LANES) {
    const int chunk = (first + lane()) % kChunksC;
    const float factor = WaveReadLaneAt(lane_factor, chunk / kPitchC);
    const float4 values = select(bool4(factor == 0), float4(0), spilled(chunk) * factor);
    const int row = subgroup_first_row() + chunk / kPitchC;
    const int column = first_column + chunk % kPitchC * 4;
    if (first + lane() < kChunksC && block.holds(row, column)) {
      const uint offset = block.offset(row, column);
      if (block.format == kF32) {
        store_vec4(buffer, kF32, offset, values);
      } else {
        buffer[offset / 2] = rounded_pair(values.xy);
        buffer[offset / 2 + 1] = rounded_pair(values.zw);
      }
    }
  }
}
