// e4m3 spans only 2^18, so each tile of P is scaled by its own max. A tile's P V is then weighted as it is added to O
// in f32, which is also the second level of the sum: the FP8 tensor cores keep only about 14 bits.
#pragma once

#include "cuda/fp8/transpose.cuh"
#include "cuda/tile/softmax.cuh"

namespace anyattn::cuda::fp8 {

class TileSoftmax {
 public:
  using Scores = Fragment<16, kTileKeys>;
  using Weights = sm90::RegisterOperand<BF16, kTileKeys / 2>;

  // Rounds the tile's weights into `p`, and gives the factors by which its rows of P V count. A score times `factor`,
  // which is positive, is in log2 units. Now and then O's unit moves, and rescale(corrections) must multiply its rows.
  // after_keys(n) is called once the weights of n keys are done, for each multiple of 16.
  template <bool kInOrder, class Rescale, class AfterKeys>
  ANYATTN_DEVICE float2 update(Scores& s, float factor, Weights& p, const Rescale& rescale,
                               const AfterKeys& after_keys) {
    float highest[2], levels[2], shifts[2];
    find_maxima(s, highest);
#pragma unroll
    for (int r = 0; r < 2; ++r) levels[r] = shifts[r] = fmaf(highest[r], factor, -kLog2Largest);
    const auto is_unusual = [&](int r) {
      return !(fabsf(levels[r]) < kHugeLevel) | (levels[r] > level_[r] + kHeadroom);
    };
    if (__builtin_expect(__any_sync(kWholeWarp, is_unusual(0) | is_unusual(1)), 0)) {
      float corrections[2];
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        const bool is_huge = !(fabsf(levels[r]) < kHugeLevel);
        const float taken = is_huge ? finite_or_zero(highest[r]) : 0;
#pragma unroll
        for (int c = 0; c < Scores::kLaneColumns; ++c) s(r, c) -= taken;
        if (is_huge) shifts[r] = -kLog2Largest;
        const float level = levels[r] - level_[r] > kHeadroom ? levels[r] : level_[r];
        corrections[r] = ptx::exp2(level_[r] - level);
        sum_[r] *= corrections[r];
        level_[r] = level;
      }
      rescale(corrections);
    }

    // With kInOrder, the empty statements keep the compiler from moving the exponentials past those calls.
    after_keys(0);
    if (kInOrder) asm volatile("" : "+f"(shifts[0]), "+f"(shifts[1])::"memory");
    float sums[2][2];
#pragma unroll
    for (int c = 0; c < Scores::kLaneColumns; c += 4) {
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        float weights[4];
#pragma unroll
        for (int n = 0; n < 4; ++n) {
          weights[n] = ptx::exp2(fmaf(s(r, c + n), factor, -shifts[r]));
          sums[r][n % 2] = c + n < 2 ? weights[n] : sums[r][n % 2] + weights[n];
        }
        uint32_t& codes = p.steps[c / 8][c / 4 % 2 * 2 + r];
        codes = ptx::pack_e4m3(weights[0], weights[1], weights[2], weights[3]);
        if (kInOrder) asm volatile("" : "+r"(codes)::"memory");
      }
      after_keys(4 * c + 16);
    }
    const float2 counts{ptx::exp2(levels[0] - level_[0]), ptx::exp2(levels[1] - level_[1])};
    sum_[0] = fmaf(sums[0][0] + sums[0][1], counts.x, sum_[0]);
    sum_[1] = fmaf(sums[1][0] + sums[1][1], counts.y, sum_[1]);
    return counts;
  }

  // The whole warp calls this.
  ANYATTN_DEVICE SoftmaxState state(int r, bool used) const {
    const float sum = lanes_sum<4>(used ? sum_[r] : 0);
    return {sum == 0 ? -kInfinity : level_[r] * (1 / kLog2E), sum};
  }

 private:
  static constexpr float kLog2Largest = 8;  // A tile's largest weight is 2 to this power.
  static constexpr float kHeadroom = 24;
  static constexpr float kHugeLevel = 0x1p20F;  // Above this, a rounded shift could put that weight out of range.

  // Hopper compares three integers in one instruction, but only two floats. The greatest float has the greatest bits as
  // a signed integer, unless all are negative. Then it has the least as an unsigned one.
  ANYATTN_DEVICE static void find_maxima(const Scores& s, float (&highest)[2]) {
    int bits[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) bits[r] = reduce_bits(s, r, [](int a, int b, int c) { return __vimax3_s32(a, b, c); });
    if (__builtin_expect(__any_sync(kWholeWarp, (bits[0] | bits[1]) < 0), 0)) {
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        const int least = reduce_bits(s, r, [](int a, int b, int c) -> int { return __vimin3_u32(a, b, c); });
        if (bits[r] < 0) bits[r] = least;
      }
    }
#pragma unroll
    for (int r = 0; r < 2; ++r) highest[r] = __int_as_float(bits[r]);
  }

  template <class OfThree>
  ANYATTN_DEVICE static int reduce_bits(const Scores& s, int r, const OfThree& of_three) {
    const auto at = [&](int c) { return __float_as_int(s(r, c)); };
    int chains[2] = {of_three(at(0), at(1), at(2)), of_three(at(3), at(4), at(5))};
#pragma unroll
    for (int c = 6; c < Scores::kLaneColumns; c += 2) chains[c / 2 % 2] = of_three(chains[c / 2 % 2], at(c), at(c + 1));
    int bits = of_three(chains[0], chains[1], chains[1]);
#pragma unroll
    for (int distance = 1; distance < 4; distance *= 2)
      bits = of_three(bits, bits, __shfl_xor_sync(kWholeWarp, bits, distance));
    return bits;
  }

  float level_[2] = {rules::kLowest, rules::kLowest};  // O and the sum count in units of 2 to this power.
  float sum_[2] = {};                                  // It sums only this lane's columns.
};

}  // namespace anyattn::cuda::fp8
