// In this file the kernels know which lane holds which element of a fragment, so a fragment of sums is plain numbers
// and rows are reduced by shuffles. A fragment's columns come in blocks of eight. Four lanes, a quad, share each row of
// a block, and each of them holds a pair of neighbours. The self-test refuses a device whose layout differs.
#pragma once

#ifdef METAL
#include "shader/kernels/matrix/metal_mma.slang"
#else
#include "shader/kernels/matrix/nvidia_mma.slang"
#endif

static const int kHeldRows = MMA_M / 8;
static const int kFragmentBlocks = MMA_N / 8;
static const int kPairs = kHeldRows * kFragmentBlocks;
static const bool kHoldsPairs = true;  // Each even element and the next are neighbours in a row.

#define EACH_ELEMENT(e) [ForceUnroll] for (int e = 0; e < 2 * kPairs; ++e)

// Elements 2 * pair and the next lie in held row row_of_pair(pair), and in block block_of_pair(pair).
[ForceInline] int pair_at(int held, int block) { return held * kFragmentBlocks + block; }
[ForceInline] int row_of_pair(int pair) { return pair / kFragmentBlocks; }
[ForceInline] int block_of_pair(int pair) { return pair % kFragmentBlocks; }

int held_row(int i) { return 8 * i + quad_row(); }
bool is_first_holder() { return place_in_quad() == 0; }

// Where subgroups divide the columns, each passes its part of S to the other.
static const int kParkedChunks = (HEAD_DIM - HELD_DIM) / MMA_N * kChunksA;
static const int kScratchChunks = kSubgroups * ((D_PARTS - 1) * kFragments * kChunksC + kParkedChunks);

void prepare_layout() {}

struct FragmentC {
  float elements[2 * kPairs];

  __init(float value) { EACH_ELEMENT(e) elements[e] = value; }

  __subscript(int e) -> float {
    [ForceInline] get { return elements[e]; }
    [ForceInline] set { elements[e] = newValue; }
  }

  [ForceInline] float2 pair(int number) { return {elements[2 * number], elements[2 * number + 1]}; }
};

FragmentC plus(FragmentC a, FragmentC b) {
  EACH_ELEMENT(e) a[e] += b[e];
  return a;
}

FragmentC minus(FragmentC a, FragmentC b) {
  EACH_ELEMENT(e) a[e] -= b[e];
  return a;
}

FragmentC times(FragmentC a, FragmentC b) {
  EACH_ELEMENT(e) a[e] *= b[e];
  return a;
}

struct Places {
  [ForceInline] int row(int e) { return held_row(row_of_pair(e / 2)); }
  [ForceInline] int column(int e) { return 2 * place_in_quad() + (8 * block_of_pair(e / 2) + e % 2); }
};

[ForceInline] Places places() { return {}; }

// Returns the fragment in which every row is the MMA_N numbers from chunk `at` on.
FragmentC repeated_row(int at) {
  float2 pairs[kFragmentBlocks];
  [ForceUnroll] for (int block = 0; block < kFragmentBlocks; ++block) {
    pairs[block] = asfloat(load_half_chunk(at + 2 * block + place_in_quad() / 2, place_in_quad() % 2));
  }
  FragmentC c = FragmentC(0.0F);
  EACH_ELEMENT(e) c[e] = pairs[block_of_pair(e / 2)][e % 2];
  return c;
}

// Puts -inf where the bits are 0, in the tile's fragments from number `first` on.
[ForceInline] void apply_bits<let count : int>(TileBits bits, inout FragmentC s[count], int first) {
  const Places at = places();
  uint words[2 * kPairs] = {};
  [ForceUnroll] for (int f = 0; f < count; ++f) {
    const int column = (first + f) * MMA_N;
    EACH_ELEMENT(e) {
      const int block = block_of_pair(e / 2);
      const int first_word = kTransposed ? column : column / 32 * MMA_M;
      // Each word is fetched for the first element that needs it.
      const int owner = kTransposed ? 2 * block + e % 2 : 2 * pair_at(row_of_pair(e / 2), 0);
      if (e == owner && (kTransposed || f == 0 || column % 32 == 0)) {
        const int word = first_word % LANES + (kTransposed ? at.column(e) : at.row(e));
        words[e] = WaveReadLaneAt(bits.words[first_word / LANES], word) >> (kTransposed ? quad_row() : at.column(0));
      }
      const int bit = kTransposed ? 8 * row_of_pair(e / 2) : column % 32 + 8 * block + e % 2;
      s[f][e] = select((words[owner] & 1U << bit) != 0, s[f][e], params.minus_infinity);
    }
  }
}

// `step` is 0 or 1, and gives the lane whose place in the quad differs in that bit.
uint from_quad(uint word, int step) { return WaveReadLaneAt(word, lane() ^ kQuadLanes[step]); }
float from_quad(float value, int step) { return asfloat(from_quad(asuint(value), step)); }

// Lane j of a quad gets word j of each of its lanes.
uint4 transposed_in_quad(uint4 words) {
  [ForceUnroll] for (int step = 0; step < 2; ++step) {
    const bool is_high = (place_in_quad() >> step & 1) != 0;
    [ForceUnroll] for (int other = 0; other < 2; ++other) {
      const int low = other << (1 - step);
      const int high = low + (1 << step);
      const uint received = from_quad(select(is_high, words[low], words[high]), step);
      words[low] = select(is_high, received, words[low]);
      words[high] = select(is_high, words[high], received);
    }
  }
  return words;
}

// RowValues has one number for each row, which all the lanes that hold the row agree on.
struct RowValues {
  HeldRows held;

  __init(HeldRows values) { held = values; }

  FragmentC fragment() {
    FragmentC c = FragmentC(0.0F);
    EACH_ELEMENT(e) c[e] = held[row_of_pair(e / 2)];
    return c;
  }
};

// max() may let a NaN hide the maximum.
float larger_number(float so_far, float next) { return select(next > so_far, next, so_far); }

HeldRows row_max(FragmentC c) {
  HeldRows largest;
  EACH_HELD_ROW(i) largest[i] = kLowest;
  EACH_ELEMENT(e) largest[row_of_pair(e / 2)] = larger_number(largest[row_of_pair(e / 2)], c[e]);
  [ForceUnroll] for (int step = 0; step < 2; ++step) {
    EACH_HELD_ROW(i) largest[i] = max(largest[i], from_quad(largest[i], step));
  }
  return largest;
}

// Each lane has a sum of its own until the end.
struct RowSums {
  HeldRows sums;

  __init(float start) { EACH_HELD_ROW(i) sums[i] = start; }
  [mutating] void add(FragmentC c) {
    [ForceUnroll] for (int pair = 0; pair < kPairs; ++pair) sums[row_of_pair(pair)] += c.pair(pair).x + c.pair(pair).y;
  }
  [mutating] void scale(RowValues factors) { EACH_HELD_ROW(i) sums[i] *= factors.held[i]; }

  HeldRows totals() {
    HeldRows all = sums;
    [ForceUnroll] for (int step = 0; step < 2; ++step) EACH_HELD_ROW(i) all[i] += from_quad(all[i], step);
    return all;
  }
};

// Rounds P or dS, to be the A operand of the next product.
[ForceInline] FragmentA rounded(FragmentC c) {
  Planes pairs[kPairs];
  [ForceUnroll] for (int pair = 0; pair < kPairs; ++pair) pairs[pair] = planes_of(c.pair(pair));
  return fragment_of_pairs(pairs);
}

// A quad loads four blocks of a row together, so that each lane's load is 16 bytes, and then shares them out.
static const int kQuadFragments = 4 / kFragmentBlocks;

// Gives a vec8 of a row of an input, in each plane. It is zeros outside the block.
uint4[kPlanes] input_vec8(Input<Unit> buffer, Block block, int row, int column) {
  Vec8 vec8;
  [ForceUnroll] for (int i = 0; i < kVec8Chunks; ++i) vec8[i] = block.fetch(buffer, row, column + i * kVec4);
  return planes_of(vec8);
}

[ForceInline] FragmentA[kInputFragments] input_fragments(Input<Unit> buffer, Block block, int first, int count) {
  static const int kRuns = kInputFragments / kQuadFragments;
  uint4 vec8s[kRuns][kHeldRows][kPlanes] = {};
  [ForceUnroll] for (int run = 0; run < kRuns; ++run) {
    if (32 * run < count) {
      EACH_HELD_ROW(i) vec8s[run][i] = input_vec8(buffer, block, held_row(i), first + 32 * run + 8 * place_in_quad());
    }
  }
  FragmentA fragments[kInputFragments];
  [ForceUnroll] for (int run = 0; run < kRuns; ++run) {
    Planes pairs[kQuadFragments][kPairs] = {};
    if (32 * run < count) {
      EACH_HELD_ROW(i) {
        [ForceUnroll] for (int plane = 0; plane < kPlanes; ++plane) {
          const uint4 words = transposed_in_quad(vec8s[run][i][plane]);
          [ForceUnroll] for (int b = 0; b < 4; ++b) {
            pairs[b / kFragmentBlocks][pair_at(i, b % kFragmentBlocks)][plane] = words[b];
          }
        }
      }
    }
    [ForceUnroll] for (int f = 0; f < kQuadFragments; ++f) {
      fragments[run * kQuadFragments + f] = fragment_of_pairs(pairs[f]);
#if HELD_DIM < HEAD_DIM
      if (run * 32 + f * MMA_N >= HELD_DIM) {
        [ForceUnroll] for (int c = 0; c < kPairs / 4; ++c) {
          store_chunk(kScratch + subgroup() * kParkedChunks + (run * kQuadFragments + f - HELD_DIM / MMA_N) * kChunksA + c * LANES + lane(),
                      uint4(pairs[f][4 * c][0], pairs[f][4 * c + 2][0], pairs[f][4 * c + 1][0], pairs[f][4 * c + 3][0]));
        }
      }
#endif
    }
  }
  return fragments;
}

#if HELD_DIM < HEAD_DIM
[ForceInline] FragmentA parked_fragment(int f) {
  Planes pairs[kPairs];
  [ForceUnroll] for (int c = 0; c < kPairs / 4; ++c) {
    const uint4 words = load_chunk(kScratch + subgroup() * kParkedChunks + f * kChunksA + c * LANES + lane()).xzyw;
    [ForceUnroll] for (int j = 0; j < 4; ++j) pairs[4 * c + j][0] = words[j];
  }
  return fragment_of_pairs(pairs);
}
#endif

// Stores a lane's pairs of four blocks of one row, from `column` on.
void store_pairs(Output<uint> buffer, Block block, int row, int column, float2 pairs[4], float factor) {
  [ForceUnroll] for (int b = 0; b < 4; ++b) pairs[b] = select(bool2(factor == 0), float2(0), pairs[b] * factor);
  const uint start = block.offset(row, 0);
  if (kPlanes > 1 || block.format == kF32) {
    [ForceUnroll] for (int b = 0; b < 4; ++b) {
      const int own = column + 8 * b + 2 * place_in_quad();
      if (block.holds(row, own)) store_words(buffer, start + own, asuint(pairs[b]));
    }
    return;
  }
  const uint4 words = transposed_in_quad(
      {rounded_pair(pairs[0]), rounded_pair(pairs[1]), rounded_pair(pairs[2]), rounded_pair(pairs[3])});
  const int own = column + 8 * place_in_quad();
  if (block.holds(row, own)) store_words(buffer, (start + own) / 2, words);
}

// `at` is a multiple of the count, which lets a compiler make one store of them.
void store_words<let count : int>(Output<uint> buffer, uint at, vector<uint, count> words) {
  [ForceUnroll] for (int i = 0; i < count; ++i) buffer[at / count * count + i] = words[i];
}

[ForceInline] void store_fragments(Output<uint> buffer, Block block, FragmentC fragments[kResultFragments], int first,
                                   int count, HeldRows factors) {
  [ForceUnroll] for (int run = 0; run < kResultFragments / kQuadFragments; ++run) {
    if (32 * run < count) {
      EACH_HELD_ROW(i) {
        float2 pairs[4];
        [ForceUnroll] for (int b = 0; b < 4; ++b) {
          pairs[b] = fragments[run * kQuadFragments + b / kFragmentBlocks].pair(pair_at(i, b % kFragmentBlocks));
        }
        store_pairs(buffer, block, subgroup_first_row() + held_row(i), first + 32 * run, pairs, factors[i]);
      }
    }
  }
}

#if D_PARTS > 1
// Gives the chunk that holds four of a lane's elements of a fragment of some subgroup's part of S.
int chunk_of_part(int owner, int f, int vec4) { return kScratch + (owner * kFragments + f) * kChunksC + vec4 * LANES + lane(); }

void publish_part(FragmentC s[kFragments]) {
  [ForceUnroll] for (int f = 0; f < kFragments; ++f) {
    [ForceUnroll] for (int vec4 = 0; vec4 < kPairs / 2; ++vec4) {
      store_chunk(chunk_of_part(subgroup(), f, vec4), asuint(float4(s[f].pair(2 * vec4), s[f].pair(2 * vec4 + 1))));
    }
  }
}

void add_other_part(inout FragmentC s[kFragments]) {
  static_assert(D_PARTS == 2, "both subgroups then get the same bits");
  [ForceUnroll] for (int f = 0; f < kFragments; ++f) {
    [ForceUnroll] for (int vec4 = 0; vec4 < kPairs / 2; ++vec4) {
      const float4 other = asfloat(load_chunk(chunk_of_part(subgroup() ^ 1, f, vec4)));
      [ForceUnroll] for (int i = 0; i < kVec4; ++i) s[f][kVec4 * vec4 + i] += other[i];
    }
  }
}
#endif
