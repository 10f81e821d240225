// The STEP lines of two inputs that all subgroups of a group read: k and v, or for dk and dv q and d_out. There are two
// stages, so that a step needs one barrier, and the next step's lines are fetched during this one's arithmetic.
#pragma once

#include "shader/kernels/matrix/subgroup.slang"

INPUT(BIND_Q, uint4, q);
INPUT(BIND_K, uint4, k);
INPUT(BIND_V, uint4, v);

// A thread's share of one input's lines. Past the ends it takes the last line or octet again, which spares the load a
// branch; those meet weights of 0, or the zeros of OwnLines. The sequence must have a line.
struct FetchedLines {
  static const int kOctets = DIM / 8;
  static const int kCount = (STEP * kOctets + THREADS - 1) / THREADS;
  uint4 octets[kCount];

  static int line(int i) { return thread / kOctets + i * (THREADS / kOctets); }
  static int octet() { return thread % kOctets; }
  static bool is_wanted(int i) { return or(STEP * kOctets % THREADS == 0, line(i) < STEP); }

  [ForceInline] __init(Input<uint4> buffer, Block block) {
    static_assert(THREADS % kOctets == 0, "threads fetch whole lines");
    [ForceUnroll] for (int i = 0; i < kCount; ++i) {
      const int nearest = lesser(line(i), block.lines - 1);
      if (block.is_loose()) {
        octets[i] = block.gathered(buffer, nearest, octet() * kOctet, kOctet);
      } else {
        octets[i] = buffer[block.offset(nearest, 0) / kOctet + lesser(octet(), block.columns / kOctet - 1)];
      }
    }
  }

  [ForceInline] void put(int at) {
    [ForceUnroll] for (int i = 0; i < kCount; ++i) {
      if (is_wanted(i)) store_cell(at + line(i) * kLinePitch + octet(), octets[i]);
    }
  }
};

struct Stage {
  int at;

  // Of the unit of lines with this number.
  int first_input(int unit) { return at + unit * UNIT * kLinePitch; }
  int second_input(int unit) { return first_input(unit) + STEP * kLinePitch; }
  int lses(int unit) { return at + 2 * STEP * kLinePitch + unit * kSumPitch; }
  int deltas(int unit) { return lses(unit) + STEP / 4; }
  int factors(int unit) { return deltas(unit) + STEP / 4; }

  [mutating] void turn() { at = kStageCells - at; }

  [ForceInline] void fill(FetchedLines first, FetchedLines second) {
    first.put(first_input(0));
    second.put(second_input(0));
    synchronize();
  }
};

[ForceInline] FetchedLines fetch_keys(Head head, int first) {
  return FetchedLines(k, keys_of(params.views[BIND_K], head.sequence, head.kv_number, first));
}

[ForceInline] FetchedLines fetch_values(Head head, int first) {
  return FetchedLines(v, keys_of(params.views[BIND_V], head.sequence, head.kv_number, first));
}

// Which others a group steps through. All its subgroups branch alike, which drivers can see and make use of.
struct Walk {
  Range others;
  Range unmasked;

  __init(Tile tile) {
    const Band band = tile.sequence.band;
    const Range lines = {tile.first, tile.first + LINES};
    const int origin = origin_of_steps(band);
    const Range steps = steps_of(band, lines);
    others = {origin + steps.lo * STEP, origin + steps.hi * STEP};
    unmasked = kOwnsKeys ? rows_of_every_key(band, lines) : keys_of_every_row(band, lines);
  }

  bool is_empty() { return others.hi <= others.lo; }

  // Rows past the length may take part unmasked, as zeros, and are cleared at the end.
  bool needs_mask(int first) { return or(first < unmasked.lo, first + STEP > unmasked.hi); }
};
