// What a subgroup does by itself. It owns UNIT_ROWS lines (rows, or keys for dk and dv), and has a unit's worth of
// shared memory through which values pass between its threads and its matrices.
#pragma once

#include "shader/kernels/block.slang"

static const int kUnits = STEP / UNIT;
static const int kSumPitch = UNIT / 4;
static const int kSumCells = UNIT_ROWS * kSumPitch;
static const int kLeftPitch = UNIT / 8;
static const int kLeftCells = UNIT_ROWS * kLeftPitch;
static const int kLinePitch = DIM / 8 + 1;  // odd, so that a unit's lines lie on different banks
static const int kTermCells = 3 * STEP / 4;  // for dk and dv: the lse, delta and factor of a step's rows
static const int kStageCells = 2 * STEP * kLinePitch + kTermCells;

// Shared memory holds two stages, the positions, and each subgroup's scratch.
static const int kPositions = 2 * kStageCells;
static const int kCells = kPositions + (1 + THREADS / LANES) * kSumCells;
groupshared uint4 cells[kCells];

#ifdef METAL
#include "shader/kernels/matrix/metal_unit.slang"
#else
#include "shader/kernels/matrix/unit.slang"
#endif

static int thread;          // counted subgroup by subgroup
static bool layouts_agree;  // element e of a Sum and of a Left are the same place in the matrix

int lane() { return thread % LANES; }
int scratch() { return kPositions + (1 + thread / LANES) * kSumCells; }
int first_own_line() { return thread / LANES * UNIT_ROWS; }

// Each element is its row * UNIT + its column.
[ForceInline] Sum positions() { return load_sum(kPositions, kSumPitch); }

#include "shader/kernels/matrix/pairs.slang"

[ForceInline] void spill(Sum sum) {
  synchronize_subgroup();
  store_sum(sum, scratch(), kSumPitch);
  synchronize_subgroup();
}

float4 spilled(int cell) { return asfloat(load_cell(scratch() + cell)); }

// Thread r gives the value for all of row r.
[ForceInline] Sum spread(float of_row) {
  synchronize_subgroup();
  if (lane() < UNIT_ROWS) {
    [ForceUnroll] for (int i = 0; i < kSumPitch; ++i) store_cell(scratch() + lane() * kSumPitch + i, asuint(of_row));
  }
  synchronize_subgroup();
  return load_sum(scratch(), kSumPitch);
}

// Thread r gets that of row r, in this and the next.
[ForceInline] float row_maximum(Sum sum) {
  spill(sum);
  float4 part = kLowest;
  [ForceUnroll] for (int i = 0; i < kSumPitch; ++i) {
    const float4 values = spilled(lane() % UNIT_ROWS * kSumPitch + i);
    part = select(values > part, values, part);  // max may let a NaN hide the maximum
  }
  return max(max(part.x, part.y), max(part.z, part.w));
}

[ForceInline] float row_total(Sum sum) {
  spill(sum);
  float4 part = 0;
  [ForceUnroll] for (int i = 0; i < kSumPitch; ++i) part += spilled(lane() % UNIT_ROWS * kSumPitch + i);
  return (part.x + part.y) + (part.z + part.w);
}

// Thread i gives the ith run of eight elements.
[ForceInline] Left left_of_octets(uint4 octet) {
  synchronize_subgroup();
  if (lane() < kLeftCells) store_cell(scratch() + lane(), octet);
  synchronize_subgroup();
  return load_left(scratch(), kLeftPitch);
}

uint4 rounded_octet(float4 low, float4 high) {
  return uint4(rounded_pair(low.xy), rounded_pair(low.zw), rounded_pair(high.xy), rounded_pair(high.zw));
}

[ForceInline] Left rounded_in_place(Sum sum) {
  Left left;
  EACH_ELEMENT(e) left[e] = Element(ready_to_convert(sum[e]));
  return left;
}

[ForceInline] Left rounded_through_shared(Sum sum) {
  spill(sum);
  const int cell = lane() % kLeftCells * 2;
  return left_of_octets(rounded_octet(spilled(cell), spilled(cell + 1)));
}

[ForceInline] Left[count] rounded<let count : int>(Sum sums[count]) {
  Left lefts[count];
  if (layouts_agree) {
    [ForceUnroll] for (int u = 0; u < count; ++u) lefts[u] = rounded_in_place(sums[u]);
  } else {
    [ForceUnroll] for (int u = 0; u < count; ++u) lefts[u] = rounded_through_shared(sums[u]);
  }
  return lefts;
}

// All the group's threads call this first.
[ForceInline] void begin() {
  static_assert(kCells * 16 <= SHARED_KIB << 10, "too much shared memory");
  static_assert(LINES * LANES == THREADS * UNIT_ROWS, "each subgroup owns one unit of lines");
  round_to_nearest();
  // A thread's place in its subgroup need not follow from its place in the group.
  thread = WaveGetWaveIndex() % (THREADS / LANES) * LANES + WaveGetLaneIndex() % LANES;
  const float4 run = float4(0, 1, 2, 3);
  for (int cell = thread; cell < kSumCells; cell += THREADS) store_cell(kPositions + cell, asuint(run + 4 * cell));
  synchronize();
  const Sum of_sum = positions();
  const Left of_left = left_of_octets(rounded_octet(run + 8 * lane(), run + 8 * lane() + 4));
  bool agree = Sum.GetLength() == Left.GetLength();
  if (agree) EACH_ELEMENT(e) agree = and(agree, of_sum[e] == float(of_left[e]));
#ifdef ROUNDS_THROUGH_SHARED
  layouts_agree = false;
#else
  layouts_agree = WaveActiveAllTrue(agree);
#endif
}

#ifdef METAL  // where all the units are of one type
#define FOR_KNOWN_LAYOUTS(work) \
  layouts_agree = true;         \
  work;
#else
// A branch within each step would cost the plain kernels a tenth of their speed, so they get a copy for each case.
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

// The subgroup's lines of an input.
struct OwnLines {
  Left units[DIM / UNIT];

  [ForceInline] __init(Input<uint4> buffer, Block block) {
    uint4 octets[DIM / UNIT];
    [ForceUnroll] for (int u = 0; u < DIM / UNIT; ++u) {
      octets[u] = block.fetch(buffer, lane() % kLeftCells / kLeftPitch, u * UNIT + lane() % kLeftPitch * 8).words;
    }
    [ForceUnroll] for (int u = 0; u < DIM / UNIT; ++u) units[u] = left_of_octets(octets[u]);
  }

  // With the UNIT staged lines at `at`.
  [ForceInline] Sum products(int at) {
    Sum sum = Sum(0.0F);
    [ForceUnroll] for (int u = 0; u < DIM / UNIT; ++u) {
      sum = multiply_add(units[u], load_transposed(at + u * kLeftPitch, kLinePitch), sum);
    }
    return sum;
  }
};

// The subgroup's lines of a result, from `first_column` on.
struct ResultLines {
  Sum units[COLUMNS / UNIT];
  int first_column;

  [ForceInline] __init(Index place) {
    first_column = COLUMNS == DIM ? 0 : place.column * COLUMNS;
    [ForceUnroll] for (int u = 0; u < COLUMNS / UNIT; ++u) units[u] = Sum(0.0F);
  }

  // Adds the UNIT staged lines at `at`, weighted.
  [ForceInline] [mutating] void add(Left weights, int at) {
    [ForceUnroll] for (int u = 0; u < COLUMNS / UNIT; ++u) {
      units[u] = multiply_add(weights, load_right(at + first_column / 8 + u * kLeftPitch, kLinePitch), units[u]);
    }
  }

  // `block` is the whole group's. Thread r gives the factor of line r; one of 0 gives 0 even from NaN.
  [ForceInline] void store(Output<uint> buffer, Block block, float factor) {
    [ForceUnroll] for (int u = 0; u < COLUMNS / UNIT; ++u) {
      spill(units[u]);
      store_spilled(buffer, block, first_column + u * UNIT, factor);
    }
  }
};

void store_spilled(Output<uint> buffer, Block block, int first_column, float own_factor) {
  [ForceUnroll] for (int first = 0; first < kSumCells; first += LANES) {
    const int cell = (first + lane()) % kSumCells;
    const float factor = WaveReadLaneAt(own_factor, cell / kSumPitch);
    const float4 values = select(bool4(factor == 0), float4(0), spilled(cell) * factor);
    const int line = first_own_line() + cell / kSumPitch;
    const int column = first_column + cell % kSumPitch * 4;
    if (first + lane() < kSumCells && block.holds(line, column)) {
      const uint offset = block.offset(line, column);
      if (block.format == kF32) {
        store_quad(buffer, kF32, offset, values);
      } else {
        buffer[offset / 2] = rounded_pair(values.xy);
        buffer[offset / 2 + 1] = rounded_pair(values.zw);
      }
    }
  }
}
