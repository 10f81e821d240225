// This file holds the online softmax of a warp's rows.
#pragma once

#include "cuda/tile/scores.cuh"
#include "rules/softmax.h"

namespace anyattn::cuda {

ANYATTN_DEVICE float finite_or_zero(float value) { return value == -kInfinity ? 0 : value; }

// The alignment lets split-KV move a state in one load or store.
struct alignas(8) SoftmaxState : rules::SoftmaxState {};

// The lanes of a quad share a row of S. With kTransposed the GEMM has made S^T, and every fourth lane shares one.
template <int kRows, bool kTransposed = false>
class OnlineSoftmax {
 public:
  static constexpr int kLaneRows = kRows / (kTransposed ? 4 : 8);

  // A score times `unit` is in natural-log units.
  ANYATTN_DEVICE explicit OnlineSoftmax(float unit) : unit_(unit) {
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) {
      running_max_[r] = -kInfinity;
      shift_[r] = 0;
      sum_[r] = 0;
    }
  }

  // Replaces S by P = exp(S - running max), and adds that to the row sums. Now and then a running max moves, and
  // rescale(corrections) must then multiply the rows of O. The scores are what `pending` makes of S.
  template <class Tile, class Rescale, class Pending = NothingPending>
  ANYATTN_DEVICE void update(Tile& s, const Rescale& rescale, Pending pending = {}) {
    const float factor = unit_ * kLog2E;
    float highest[kLaneRows];
    bool outgrown = huge_;
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) {
      highest[r] = pending(reduce(s, r, [](float a, float b) { return fmaxf(a, b); }), r);
      outgrown |= (highest[r] - running_max_[r]) * factor > kHeadroom;
    }
    if (__builtin_expect(__any_sync(kWholeWarp, outgrown), 0)) {
      float corrections[kLaneRows];
      move_running_max(highest, factor, corrections);
      if (huge_) {
        s.each(
            [&](float& score, int r, int) { score = pending(score, r) - (is_huge(r, factor) ? running_max_[r] : 0); });
        pending = {};
      }
      rescale(corrections);
    }
    s.each([&](float& score, int r, int) { score = ptx::exp2(pending.times_minus(score, r, factor, shift_[r])); });
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) sum_[r] += reduce(s, r, [](float a, float b) { return a + b; });
  }

  // This does update()'s work without looking for the max, and rounds P into the steps of a GEMM's left operand. The
  // sum of P shows afterwards whether the running max was still good. If it was not, this gives false, and has changed
  // only `p`.
  template <class T, class Tile, class Operand, class Pending>
  ANYATTN_DEVICE bool try_update(const Tile& s, Operand& p, const Pending& pending) {
    static_assert(kLaneRows == 2 && Tile::kLaneColumns <= 32);
    // f16 holds such a P, and a larger sum has a term for which update() moves the running max.
    constexpr float kMostSum = 32 << static_cast<int>(kHeadroom);
    const float factor = unit_ * kLog2E;
    float sums[kLaneRows];
#pragma unroll
    for (int c = 0; c < Tile::kLaneColumns; c += 2) {
#pragma unroll
      for (int r = 0; r < kLaneRows; ++r) {
        const float low = ptx::exp2(pending.times_minus(s(r, c), r, factor, shift_[r]));
        const float high = ptx::exp2(pending.times_minus(s(r, c + 1), r, factor, shift_[r]));
        sums[r] = c == 0 ? low + high : sums[r] + low + high;
        p[c / 4][c / 2 % 2 * 2 + r] = ptx::pack<T>(low, high);
      }
    }
    const bool good =
        (sums[0] <= kMostSum) & (sums[1] <= kMostSum) & !huge_ & (fminf(running_max_[0], running_max_[1]) > -kInfinity);
    if (__builtin_expect(!__all_sync(kWholeWarp, good), 0)) return false;
    sum_[0] += sums[0];
    sum_[1] += sums[1];
    return true;
  }

  // The whole warp calls this. A row that is not `used` has seen nothing.
  ANYATTN_DEVICE SoftmaxState state(int r, bool used = true) const {
    return {used ? __fmul_rn(running_max_[r], unit_) : -kInfinity, lanes_sum<kLanes, kLaneStep>(used ? sum_[r] : 0)};
  }

 private:
  static constexpr int kLanes = kTransposed ? 32 : 4, kLaneStep = kTransposed ? 4 : 1;
  // A row's running max moves only once the true one has outgrown it by a factor of 2^8, so most tiles rescale nothing.
  static constexpr float kHeadroom = 8;
  // Above this, score * factor - shift no longer cancels well enough in one fused step.
  static constexpr float kHugeShift = 4096;

  // Reduces a row in several chains, so that one's latency hides the others'.
  template <class Tile, class Combine>
  ANYATTN_DEVICE static float reduce(const Tile& tile, int r, const Combine& combine) {
    constexpr int kChains = 4 / kLaneRows;
    float chains[kChains];
#pragma unroll
    for (int c = 0; c < Tile::kLaneColumns; ++c)
      chains[c % kChains] = c < kChains ? tile(r, c) : combine(chains[c % kChains], tile(r, c));
#pragma unroll
    for (int c = kChains - 1; c > 0; --c) chains[c / 2] = combine(chains[c / 2], chains[c]);
    return chains[0];
  }

  ANYATTN_DEVICE bool is_huge(int r, float factor) const {
    return fabsf(finite_or_zero(running_max_[r]) * factor) > kHugeShift;
  }

  // Each row decides for itself, so that its bits never depend on its neighbours.
  ANYATTN_DEVICE void move_running_max(const float (&highest)[kLaneRows], float factor,
                                       float (&corrections)[kLaneRows]) {
    bool huge = false;
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) {
      const float maximum = lanes_max<kLanes, kLaneStep>(highest[r]);
      const float growth = (maximum - running_max_[r]) * factor;
      corrections[r] = growth > kHeadroom ? ptx::exp2(-growth) : 1;
      sum_[r] *= corrections[r];
      if (growth > kHeadroom) running_max_[r] = maximum;
      shift_[r] = is_huge(r, factor) ? 0 : finite_or_zero(running_max_[r]) * factor;
      huge |= is_huge(r, factor);
    }
    huge_ = __any_sync(kWholeWarp, huge);
  }

  float unit_;
  float running_max_[kLaneRows];  // It is in the scores' units.
  float shift_[kLaneRows];        // This is the running max in log2 units, or 0 where that is huge.
  float sum_[kLaneRows];          // It sums only this lane's columns.
  bool huge_ = false;
};

}  // namespace anyattn::cuda
