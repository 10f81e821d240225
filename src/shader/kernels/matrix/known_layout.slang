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
int pair_at(int held, int block) { return held * kFragmentBlocks + block; }
int row_of_pair(int pair) { return pair / kFragmentBlocks; }
int block_of_pair(int pair) { return pair % kFragmentBlocks; }

int held_row(int i) { return 8 * i + quad_row(); }
bool is_first_holder() { return place_in_quad() == 0; }

// Where subgroups divide the columns, each passes its part of S to the other.
static const int kScratchChunks = kSubgroups * (D_PARTS - 1) * kFragments * kChunksC;

void prepare_layout() {}

struct FragmentC {
  float elements[2 * kPairs];

  __init(float value) { EACH_ELEMENT(e) elements[e] = value; }

  __subscript(int e) -> float {
    get { return elements[e]; }
    set { elements[e] = newValue; }
  }

  float2 pair(int number) { return {elements[2 * number], elements[2 * number + 1]}; }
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
  int row(int e) { return held_row(row_of_pair(e / 2)); }
  int column(int e) { return 2 * place_in_quad() + (8 * block_of_pair(e / 2) + e % 2); }
};

Places places() { return {}; }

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

// Gives the columns of S that the band shows to one of its rows.
Range columns_of_row(Band band, int row) {
  const Range seen = kTransposed ? rows_of_key(band, row) : keys_of_row(band, query_of(row));
  const bool exists = kTransposed ? and(row >= band.start, row < band.keys) : query_of(row) < band.rows;
  return {seen.lo, select(exists, seen.hi, 0)};
}

// This says which of a lane's scores in a step are shown. Each word is for 32 columns, and has a byte for each block, in
// which each held row has two bits. It is applied in every step, since a branch among the products would cost more.
struct Shown {
  static const int kWords = (BLOCK_N + 31) / 32;
  uint words[kWords];

  __init(uint every_word) {
    [ForceUnroll] for (int word = 0; word < kWords; ++word) words[word] = every_word;
  }

  static Shown all() { return Shown(~0U); }

  // `bits` has one bit for each of a word's columns.
  [mutating] void add_row(int word, int held, uint bits) {
    words[word] |= (bits >> 2 * place_in_quad() & 0x03030303U) << 2 * held;
  }

  static Shown by_band(Band band, int first_row, int first_column) {
    Shown shown = Shown(0);
    EACH_HELD_ROW(i) {
      const Range seen = columns_of_row(band, first_row + held_row(i));
      [ForceUnroll] for (int word = 0; word < kWords; ++word) {
        shown.add_row(word, i, bits_of_range(seen, first_column + 32 * word));
      }
    }
    return shown;
  }

  static Shown by_bits(TileBits bits) {
    Shown shown = Shown(0);
    if (kTransposed) {
      [ForceUnroll] for (int block = 0; block < BLOCK_N / 8; ++block) {
        [ForceUnroll] for (int side = 0; side < 2; ++side) {
          const uint keys = WaveReadLaneAt(bits.words[block / 4], block % 4 * 8 + 2 * place_in_quad() + side);
          EACH_HELD_ROW(i) shown.words[block / 4] |= (keys >> held_row(i) & 1) << (block % 4 * 8 + 2 * i + side);
        }
      }
      return shown;
    }
    [ForceUnroll] for (int word = 0; word < kWords; ++word) {
      const uint own = bits.words[word * MMA_M / LANES];
      EACH_HELD_ROW(i) shown.add_row(word, i, WaveReadLaneAt(own, word * MMA_M % LANES + held_row(i)));
    }
    return shown;
  }

  // Puts -inf in place of the others, in the step's fragments from number `first` on.
  void apply<let count : int>(inout FragmentC s[count], int first) {
    [ForceUnroll] for (int f = 0; f < count; ++f) {
      EACH_ELEMENT(e) {
        const int block = (first + f) * kFragmentBlocks + block_of_pair(e / 2);
        const uint bit = 1U << (block % 4 * 8 + 2 * row_of_pair(e / 2) + e % 2);
        s[f][e] = select((words[block / 4] & bit) != 0, s[f][e], params.minus_infinity);
      }
    }
  }
};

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

  // This asks only about the lane's own elements.
  bool is_exceeded_by(FragmentC c) {
    bool exceeds = false;
    EACH_HELD_ROW(i) {
      float2 most = c.pair(pair_at(i, 0));
      [ForceUnroll] for (int block = 0; block < kFragmentBlocks; ++block) most = max(most, c.pair(pair_at(i, block)));
      exceeds = or(exceeds, max(most.x, most.y) > held[i]);
    }
    return exceeds;
  }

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
FragmentA rounded(FragmentC c) {
  Planes pairs[kPairs];
  [ForceUnroll] for (int pair = 0; pair < kPairs; ++pair) pairs[pair] = planes_of(c.pair(pair));
  return fragment_of_pairs(pairs);
}

// A quad loads and stores a run of four blocks of a row together, so that each lane moves 16 bytes.
static const int kRunColumns = 32;
static const int kRunFragments = kRunColumns / MMA_N;

// Inputs pass through the stages' memory, a run at a time. NVIDIA's compiler would copy an A operand that is put
// together in registers before each of its products.
static const int kInputPitch = 4 * kPlanes + 1;
static const int kInputChunks = kSubgroups * MMA_M * kInputPitch;

// The group calls this once all its inputs are in registers.
void release_stages() {
  if (kSubgroups > 1) synchronize(); else synchronize_subgroup();
}

FragmentA[kInputFragments] input_fragments(Input<Unit> buffer, Block block, int first, int count) {
  static const int kRuns = kInputFragments / kRunFragments;
  Vec8 vec8s[kRuns][kHeldRows] = {};
  [ForceUnroll] for (int run = 0; run < kRuns; ++run) {
    const int column = first + run * kRunColumns + kVec8 * place_in_quad();
    if (run * kRunColumns < count) EACH_HELD_ROW(i) vec8s[run][i] = input_vec8(buffer, block, held_row(i), column);
  }
  const int at = subgroup() * MMA_M * kInputPitch;
  FragmentA fragments[kInputFragments];
  [ForceUnroll] for (int run = 0; run < kRuns; ++run) {
    if (run * kRunColumns < count) {
      synchronize_subgroup();
      EACH_HELD_ROW(i) {
        const uint4 chunks[kPlanes] = planes_of(vec8s[run][i]);
        [ForceUnroll] for (int plane = 0; plane < kPlanes; ++plane) {
          store_chunk(at + held_row(i) * kInputPitch + 4 * plane + place_in_quad(), chunks[plane]);
        }
      }
      synchronize_subgroup();
    }
    // Nothing uses the fragments past `count`, so their loads are dropped.
    [ForceUnroll] for (int f = 0; f < kRunFragments; ++f) fragments[run * kRunFragments + f] = load_a(at + f * kPitchA, kInputPitch);
  }
  return fragments;
}

// It is zeros outside the block.
Vec8 input_vec8(Input<Unit> buffer, Block block, int row, int column) {
  Vec8 vec8;
  [ForceUnroll] for (int i = 0; i < kVec8Chunks; ++i) vec8[i] = block.fetch(buffer, row, column + i * kVec4);
  return vec8;
}

// Stores a lane's pairs of a run of one row, from `column` on.
void store_run(Output<uint4> buffer, Block block, int row, int column, float2 pairs[4], float factor) {
  const uint start = block.offset(row, 0);
  [ForceUnroll] for (int b = 0; b < 4; ++b) pairs[b] *= factor;
  if (!has_f32_result()) {
    const uint4 words = transposed_in_quad(
        {rounded_pair(pairs[0]), rounded_pair(pairs[1]), rounded_pair(pairs[2]), rounded_pair(pairs[3])});
    const int own = column + kVec8 * place_in_quad();
    if (block.holds(row, own)) buffer[(start + own) / kVec8] = select(bool4(factor == 0), uint4(0), words);
    return;
  }
  // Of two neighbouring lanes, the first takes both their pairs of one block, and the second those of the next.
  const bool is_second = place_in_quad() % 2 != 0;
  [ForceUnroll] for (int b = 0; b < 4; b += 2) {
    const float2 sent = select(bool2(is_second), pairs[b], pairs[b + 1]);
    const float2 received = {from_quad(sent.x, 0), from_quad(sent.y, 0)};
    const float4 values = select(bool4(is_second), float4(received, pairs[b + 1]), float4(pairs[b], received));
    const int own = column + kVec8 * (b + place_in_quad() % 2) + place_in_quad() / 2 * kVec4;
    if (block.holds(row, own)) store_f32_vec4(buffer, start + own, select(bool4(factor == 0), float4(0), values));
  }
}

void store_fragments(Output<uint4> buffer, Block block, FragmentC fragments[kResultFragments], int first,
                                   int count, HeldRows factors) {
  [ForceUnroll] for (int run = 0; run < kResultFragments / kRunFragments; ++run) {
    if (run * kRunColumns < count) {
      EACH_HELD_ROW(i) {
        float2 pairs[4];
        [ForceUnroll] for (int b = 0; b < 4; ++b) {
          pairs[b] = fragments[run * kRunFragments + b / kFragmentBlocks].pair(pair_at(i, b % kFragmentBlocks));
        }
        store_run(buffer, block, subgroup_first_row() + held_row(i), first + run * kRunColumns, pairs, factors[i]);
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
