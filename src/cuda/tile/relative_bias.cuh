// The relative bias is the same along each diagonal of the scores, and in all of a tile that lies beyond its radius.
#pragma once

#include "cuda/ptx/sm80.cuh"
#include "cuda/tile/patch.cuh"
#include "rules/score.h"

namespace anyattn::cuda {

ANYATTN_DEVICE float relative_bias_at(const Params& params, int head, int distance) {
  const RelativeBias& bias = params.relative_bias;
  return __ldg(bias.middle + head * bias.head + rules::clamped(distance, -bias.radius, bias.radius) * bias.column);
}

// Gives a distance from which steps within a fragment still lead to the right column.
ANYATTN_DEVICE int distance_for_steps(const Params& params, int q_offset, int query, int key) {
  constexpr int kWidestFragment = 256;
  return rules::relative_distance(params.relative_bias.radius + kWidestFragment, q_offset, query, key);
}

// This is the relative bias of a fragment whose rows are consecutive, and of one head. Making it begins a load, so a
// kernel does that before it waits for the scores. The whole warp calls each method.
template <class Tile, bool kQueriesDown>
class RelativeTile {
 public:
  ANYATTN_DEVICE RelativeTile(const Params& params, const Head& head, int first_down, int first_across)
      : head_(head.index),
        corner_(distance_for_steps(params, head.q_offset, kQueriesDown ? first_down : first_across,
                                   kQueriesDown ? first_across : first_down)),
        at_corner_(relative_bias_at(params, head_, corner_)) {}

  template <class Place>
  ANYATTN_DEVICE explicit RelativeTile(const Place& patch)
      : RelativeTile(patch.params, patch.head, patch.first_down, patch.first_across) {}

  ANYATTN_DEVICE bool is_constant(const Params& params) const {
    constexpr int kQueries = kQueriesDown ? Tile::kRows : Tile::kColumns;
    constexpr int kKeys = kQueriesDown ? Tile::kColumns : Tile::kRows;
    const int radius = params.relative_bias.radius;
    return __all_sync(kWholeWarp, corner_ - (kQueries - 1) >= radius || corner_ + (kKeys - 1) <= -radius);
  }

  ANYATTN_DEVICE float constant() const { return at_corner_; }

  // These two make each score into score * factor + bias.
  ANYATTN_DEVICE void add_each(Tile& scores, const Params& params, float factor) const {
    const int own = distance(lane_row() - lane_column());
    scores.each([&](float& score, int r, int c) {
      score = fmaf(score, factor, relative_bias_at(params, head_, own + kSign * (row_step(r) - column_step(c))));
    });
  }

  ANYATTN_DEVICE void add(Tile& scores, const Params& params, float factor) const {
    if (!is_constant(params)) return add_each(scores, params, factor);
    scores.each([&](float& score, int, int) { score = fmaf(score, factor, at_corner_); });
  }

  // Adds dS to one part of params.relative_sums. No two lanes add to one column, so the sums of a part that only one
  // warp uses have a fixed order.
  ANYATTN_DEVICE void add_gradient(const Tile& ds, const Params& params, int part) const {
    const int radius = params.relative_bias.radius;
    const RelativeSums& sums = params.relative_sums;
    float* const middle = sums.data + (int64_t{head_} * sums.parts + part) * (2 * radius + 1) + radius;
    const auto add_to_end = [&](int end, float value) {
      ptx::add_to_global(middle + end, lanes_sum<32>(value), lane_index() == 0);
    };
    if (is_constant(params)) return add_to_end(corner_ > 0 ? radius : -radius, sum_of_lane(ds));
    float before = 0, after = 0;
#pragma unroll
    for (int first = -Tile::kColumns / 8; first < Tile::kLaneRows; first += 4) {
      const float sum = sums_of_diagonals(ds, first);
      const int column = distance(8 * (first + lane_index() % 4) + lane_row());
      before += column <= -radius ? sum : 0;
      after += column > -radius && column >= radius ? sum : 0;
      ptx::add_to_global(middle + column, sum, column > -radius && column < radius);
    }
    add_to_end(-radius, before);
    add_to_end(radius, after);
  }

 private:
  static constexpr int kSign = kQueriesDown ? -1 : 1;

  // An element's diagonal is its row of the fragment less its column.
  ANYATTN_DEVICE int distance(int diagonal) const { return corner_ + kSign * diagonal; }

  ANYATTN_DEVICE static float sum_of_lane(const Tile& ds) {
    float chains[4];
#pragma unroll
    for (int n = 0; n < Tile::kLaneRows * Tile::kLaneColumns; ++n) {
      const float value = ds(n % Tile::kLaneRows, n / Tile::kLaneRows);
      chains[n % 4] = n < 4 ? value : chains[n % 4] + value;
    }
    return (chains[0] + chains[1]) + (chains[2] + chains[3]);
  }

  // Sums the lane's even or odd elements of the 8 x 8 blocks whose row less their column is `group`.
  ANYATTN_DEVICE static float sum_of_group(const Tile& ds, int group, int odd) {
    float sum = -0.0F;
#pragma unroll
    for (int r = 0; r < Tile::kLaneRows; ++r) {
      if (r >= group && r - group < Tile::kColumns / 8) sum += ds(r, 2 * (r - group) + odd);
    }
    return sum;
  }

  // Gives each lane the sum of diagonal 8 * (first + its place in the quad) + lane_row(). Each column of a block first
  // turns, so that a row holds one diagonal, and the quad then adds up four such rows at once.
  ANYATTN_DEVICE static float sums_of_diagonals(const Tile& ds, int first) {
    float rows[4];
#pragma unroll
    for (int n = 0; n < 4; ++n) {
      rows[n] = -0.0F;
#pragma unroll
      for (int odd = 0; odd < 2 && first + n < Tile::kLaneRows; ++odd) {
        const int column = lane_column() + odd;
        const float own = lane_row() < column ? sum_of_group(ds, first + n + 1, odd) : sum_of_group(ds, first + n, odd);
        rows[n] += __shfl_sync(kWholeWarp, own, lane_index() + 4 * column);
      }
    }
    const auto trade = [](float lower, float upper, int apart) {
      const bool is_upper = (lane_index() & apart) != 0;
      return (is_upper ? upper : lower) + __shfl_xor_sync(kWholeWarp, is_upper ? lower : upper, apart);
    };
    return trade(trade(rows[0], rows[1], 1), trade(rows[2], rows[3], 1), 2);
  }

  int head_;
  int corner_;  // This is the distance of the fragment's first element.
  float at_corner_;
};

// Makes each score into score * factor + bias.
template <class Place, class Tile>
ANYATTN_DEVICE void add_relative_bias(Tile& scores, const Place& patch, float factor) {
  const Params& params = patch.params;
  if constexpr (Place::kOneHead) {
    RelativeTile<Tile, Place::kQueriesDown>(patch).add(scores, params, factor);
  } else {
    const int offset = patch.sequence.band.offset;
    scores.each([&](float& score, int r, int c) {
      const int distance = distance_for_steps(params, offset, patch.down(r), across(patch, 0)) + column_step(c);
      score = fmaf(score, factor, relative_bias_at(params, patch.head_index(r), distance));
    });
  }
}

// A main kernel calls this with its dS. Its blocks spread their atomics over the parts.
template <class Place, class Tile>
ANYATTN_DEVICE void add_relative_gradient(const Tile& ds, const Place& patch) {
  const RelativeSums& sums = patch.params.relative_sums;
  if (sums.data != nullptr)
    RelativeTile<Tile, Place::kQueriesDown>(patch).add_gradient(ds, patch.params, blockIdx.x & (sums.parts - 1));
}

}  // namespace anyattn::cuda
