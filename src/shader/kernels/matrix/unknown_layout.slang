// In this file the device chooses which lane holds which element of a fragment, and does not tell. Values therefore
// pass between a subgroup's lanes and its fragments through shared memory, where it has one fragment's worth of scratch.
#pragma once

#include "shader/kernels/matrix/cooperative.slang"

typealias FragmentC = CoopMat<float, MemoryScope.Subgroup, MMA_M, MMA_N, CoopMatMatrixUse.MatrixAccumulator>;
typealias FragmentA = CoopMat<Element, MemoryScope.Subgroup, MMA_M, MMA_N, CoopMatMatrixUse.MatrixA>;
typealias FragmentB = CoopMat<Element, MemoryScope.Subgroup, MMA_N, MMA_N, CoopMatMatrixUse.MatrixB>;

// Only the driver knows how many elements a thread holds. Use this on short-lived fragments alone, since a compiler may
// keep two copies of one that is both indexed and carried round a loop.
#define EACH_ELEMENT(e) [unroll] for (int e = 0; e < FragmentC.GetLength(); ++e)

// The scratch begins with the positions, a matrix in which each element is its row * MMA_N + its column.
static const int kScratchChunks = (1 + kSubgroups) * kChunksC;
int scratch() { return kScratch + (1 + subgroup()) * kChunksC; }

// Inputs pass through the scratch, so the stages are free from the start.
static const int kInputChunks = 0;
void release_stages() {}

void prepare_layout() {
  for (int chunk = thread; chunk < kChunksC; chunk += THREADS) {
    store_chunk(kScratch + chunk, asuint(float4(0, 1, 2, 3) + 4 * chunk));
  }
  synchronize();
}

[ForceInline] FragmentC load_c(int at, int pitch) { return load_matrix<FragmentC, kRowMajor>(at, pitch); }
[ForceInline] FragmentB load_b(int at) { return load_matrix<FragmentB, kRowMajor>(at, kStagePitch); }
[ForceInline] FragmentB load_b_transposed(int at) { return load_matrix<FragmentB, kColumnMajor>(at, kStagePitch); }
[ForceInline] FragmentC repeated_row(int at) { return load_c(at, 0); }

[ForceInline] FragmentC mma<let depth : int>(FragmentA a[depth], FragmentB b[depth], FragmentC c) {
  [ForceUnroll] for (int i = 0; i < depth; ++i) c = coopMatMulAdd<float, false>(a[i], b[i], c);
  return c;
}

[ForceInline] FragmentC plus(FragmentC a, FragmentC b) { return a + b; }
[ForceInline] FragmentC minus(FragmentC a, FragmentC b) { return a - b; }
[ForceInline] FragmentC times(FragmentC a, FragmentC b) { return a * b; }

struct Places {
  FragmentC positions;

  [ForceInline] int row(int e) { return uint(positions[e]) / MMA_N; }
  [ForceInline] int column(int e) { return uint(positions[e]) % MMA_N; }
};

[ForceInline] Places places() { return {load_c(kScratch, kPitchC)}; }

static const bool kHoldsPairs = false;

// This says which of the subgroup's scores in a step are shown.
struct Shown {
  bool hides_some;
  TileBits bits;

  static Shown all() { return {false, {}}; }
  static Shown by_bits(TileBits bits) { return {true, bits}; }

  static Shown by_band(Band band, int first_row, int first_column) {
    TileBits bits = {};
    [ForceUnroll] for (int i = 0; i < kLaneWords; ++i) {
      const int2 word = place_of_word(i, first_row, first_column);
      bits.words[i] = band_bits(band, word.x, word.y);
    }
    return {true, bits};
  }

  // Puts -inf in place of the others, in the step's fragments from number `first` on. The words pass through the
  // scratch, and a pitch of 0 gives each element its query's.
  [ForceInline] void apply<let count : int>(inout FragmentC s[count], int first) {
    static_assert(kTileWords <= 4 * kChunksC, "the words fit the scratch");
    if (!hides_some) return;
    synchronize_subgroup();
    [ForceUnroll] for (int i = 0; i < kLaneWords; ++i) {
      store_words(scratch() + i * LANES / 4, LANES, bits.words[i], lane());
    }
    synchronize_subgroup();
    const Places at = places();
    [ForceUnroll] for (int f = 0; f < count; ++f) {
      const uint column = (first + f) * MMA_N;
      FragmentC result;
      if (kTransposed) {
        result = repeated_row(scratch() + column / 4);
      } else {
        result = load_matrix<FragmentC, kColumnMajor>(scratch() + column / 32 * MMA_M / 4, 0);
      }
      EACH_ELEMENT(e) {
        const uint bit = kTransposed ? 1U << at.row(e) : 1U << at.column(e) << column % 32;
        result[e] = select((asuint(result[e]) & bit) != 0, s[f][e], params.minus_infinity);
      }
      s[f] = result;
    }
  }
};

[ForceInline] void spill(FragmentC c) {
  synchronize_subgroup();
  const int at = scratch();
  const uint pitch = kPitchC;
  spirv_asm {
    OpCooperativeMatrixStoreKHR &smem[at] $c $(int(kRowMajor)) $pitch
        Aligned|MakePointerAvailable|NonPrivatePointer !16 $kGroupScope
  };
  synchronize_subgroup();
}

float4 spilled(int chunk) { return asfloat(load_chunk(scratch() + chunk)); }

// Each lane answers for one row.
static const int kHeldRows = 1;
int held_row(int i) { return lane() % MMA_M; }
bool is_first_holder() { return lane() < MMA_M; }

struct RowValues {
  HeldRows held;
  FragmentC whole;

  [ForceInline] __init(HeldRows values) {
    held = values;
    synchronize_subgroup();
    if (is_first_holder()) {
      [ForceUnroll] for (int i = 0; i < kPitchC; ++i) store_chunk(scratch() + lane() * kPitchC + i, asuint(values[0]));
    }
    synchronize_subgroup();
    whole = load_c(scratch(), kPitchC);
  }

  // This asks only about the lane's own elements.
  [ForceInline] bool is_exceeded_by(FragmentC c) {
    const FragmentC values = whole;
    bool exceeds = false;
    EACH_ELEMENT(e) exceeds = or(exceeds, c[e] > values[e]);
    return exceeds;
  }

  [ForceInline] FragmentC fragment() { return whole; }
};

[ForceInline] HeldRows row_max(FragmentC c) {
  spill(c);
  float4 part = kLowest;
  [ForceUnroll] for (int i = 0; i < kPitchC; ++i) {
    const float4 values = spilled(held_row(0) * kPitchC + i);
    part = select(values > part, values, part);  // max() may let a NaN hide the maximum.
  }
  return {max(max(part.x, part.y), max(part.z, part.w))};
}

// Each column has a sum of its own until the end.
struct RowSums {
  FragmentC sums;

  [ForceInline] __init(float start) { sums = FragmentC(start); }
  [ForceInline] [mutating] void add(FragmentC c) { sums = sums + c; }
  [ForceInline] [mutating] void scale(RowValues factors) { sums = sums * factors.whole; }

  [ForceInline] HeldRows totals() {
    spill(sums);
    float4 part = 0;
    [ForceUnroll] for (int i = 0; i < kPitchC; ++i) part += spilled(held_row(0) * kPitchC + i);
    return {(part.x + part.y) + (part.z + part.w)};
  }
};

// Lane i gives the fragment's ith vec8, in row-major order.
[ForceInline] FragmentA fragment_of_vec8s(uint4 vec8) {
  synchronize_subgroup();
  if (lane() < kChunksA) store_chunk(scratch() + lane(), vec8);
  synchronize_subgroup();
  return load_matrix<FragmentA, kRowMajor>(scratch(), kPitchA);
}

uint4 rounded_vec8(float4 low, float4 high) {
  return {rounded_pair(low.xy), rounded_pair(low.zw), rounded_pair(high.xy), rounded_pair(high.zw)};
}

[ForceInline] FragmentA rounded(FragmentC c) {
  spill(c);
  const int chunk = lane() % kChunksA * 2;
  return fragment_of_vec8s(rounded_vec8(spilled(chunk), spilled(chunk + 1)));
}

[ForceInline] FragmentA[kInputFragments] input_fragments(Input<Unit> buffer, Block block, int first, int count) {
  uint4 vec8s[kInputFragments];
  [ForceUnroll] for (int f = 0; f < kInputFragments; ++f) {
    vec8s[f] = block.fetch(buffer, lane() % kChunksA / kPitchA, first + f * MMA_N + lane() % kPitchA * 8).words;
  }
  FragmentA fragments[kInputFragments];
  [ForceUnroll] for (int f = 0; f < kInputFragments; ++f) {
    fragments[f] = FragmentA(Element(0.0F));
    if (f * MMA_N < count) fragments[f] = fragment_of_vec8s(vec8s[f]);
  }
  return fragments;
}

// Each lane stores one vec8.
void store_spilled(Output<uint4> buffer, Block block, int first_column, float lane_factor) {
  const int vec8 = lane() % kChunksA;
  const float factor = WaveReadLaneAt(lane_factor, vec8 / kPitchA);
  const float4 low = select(bool4(factor == 0), float4(0), spilled(2 * vec8) * factor);
  const float4 high = select(bool4(factor == 0), float4(0), spilled(2 * vec8 + 1) * factor);
  const int row = subgroup_first_row() + vec8 / kPitchA;
  const int column = first_column + vec8 % kPitchA * kVec8;
  if (lane() >= kChunksA || !block.holds(row, column)) return;
  const uint offset = block.offset(row, column);
  if (has_f32_result()) {
    store_f32_vec4(buffer, offset, low);
    store_f32_vec4(buffer, offset + kVec4, high);
  } else {
    buffer[offset / kVec8] = rounded_vec8(low, high);
  }
}

[ForceInline] void store_fragments(Output<uint4> buffer, Block block, FragmentC fragments[kResultFragments], int first,
                                   int count, HeldRows factors) {
  [ForceUnroll] for (int f = 0; f < kResultFragments; ++f) {
    if (f * MMA_N < count) {
      spill(fragments[f]);
      store_spilled(buffer, block, first + f * MMA_N, factors[0]);
    }
  }
}
