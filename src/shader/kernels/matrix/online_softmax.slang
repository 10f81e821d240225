// This is the online softmax of a subgroup's rows. Reducing a row and rescaling O take time, so the running max is raised
// only when some P would grow too large.
#pragma once

#include "shader/kernels/matrix/subgroup.slang"

static const float kHeadroom = 8;  // P stays below this power of 2.

// With m in bits, S needs only one fused operation before its exponential. Rounding m is too coarse for that in f32, and
// beyond this many bits. Such a row has m subtracted from its S in every step, as if the max were being raised.
static const bool kFuses = kPlanes == 1;
static const float kMostFusedBits = 512;

float bits_per_score() { return deferred_scale() * kLog2E; }

FragmentC larger(FragmentC a, FragmentC b) {
  EACH_ELEMENT(e) a[e] = max(a[e], b[e]);
  return a;
}

FragmentC largest_of(FragmentC s[kFragments]) {
  FragmentC largest = s[0];
  [ForceUnroll] for (int f = 0; f < kFragments; ++f) largest = larger(largest, s[f]);
  return largest;
}

FragmentC powers_of_2(FragmentC exponents) {
  EACH_ELEMENT(e) exponents[e] = exp2(exponents[e]);
  return exponents;
}

RowValues in_every_row(float value) {
  HeldRows values;
  EACH_HELD_ROW(i) values[i] = value;
  return RowValues(values);
}

struct OnlineSoftmax {
  HeldRows m;        // The running max is never -inf.
  RowValues offset;  // This is m in bits, or 0 where m is subtracted beforehand. Without kFuses it is m itself.
  RowValues limit;   // A score above this calls for raise_max.
  RowSums l;

  static OnlineSoftmax empty() {
    return {in_every_row(kLowest).held, in_every_row(0), in_every_row(params.minus_infinity), RowSums(0.0F)};
  }

  bool must_raise_for(FragmentC s[kFragments]) {
    return WaveActiveAnyTrue(limit.is_exceeded_by(largest_of(s)));
  }

  // Raises the running max, and rescales l and O to match.
  [mutating] void raise_max(inout FragmentC s[kFragments], inout ResultRows o) {
    const HeldRows largest = row_max(largest_of(s));
    HeldRows factors;
    HeldRows offsets;
    HeldRows limits;
    HeldRows subtracted;
    EACH_HELD_ROW(i) {
      const float new_m = max(m[i], largest[i]);
      factors[i] = scaled_exp(m[i] - new_m);
      m[i] = new_m;
      const bool is_coarse = kFuses && !(abs(new_m * bits_per_score()) < kMostFusedBits);
      offsets[i] = select(is_coarse, 0, new_m * (kFuses ? bits_per_score() : 1));
      subtracted[i] = select(is_coarse, new_m, 0);
      // Rounding could otherwise lift the limit far above a huge m.
      const float room = select(abs(new_m * bits_per_score()) < 1e6F, kHeadroom / bits_per_score(), 0);
      limits[i] = select(is_coarse, params.minus_infinity, new_m + room);
    }
    offset = RowValues(offsets);
    limit = RowValues(limits);
    const RowValues rescale = RowValues(factors);
    l.scale(rescale);
    o.scale(rescale.fragment());
    if (!kFuses) return;
    const FragmentC coarse = RowValues(subtracted).fragment();
    [ForceUnroll] for (int f = 0; f < kFragments; ++f) s[f] = minus(s[f], coarse);
  }

  // Returns P = exp(S − m), and adds it to l.
  [mutating] FragmentC probabilities(FragmentC s) {
    const FragmentC bits = FragmentC(bits_per_score());
    FragmentC p;
    if (kFuses) {
      p = powers_of_2(minus(times(s, bits), offset.fragment()));
    } else {
      p = powers_of_2(times(minus(s, offset.fragment()), bits));
    }
    l.add(p);
    return p;
  }
};
