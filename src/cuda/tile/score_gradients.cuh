// These functions take a fragment from Q K^T to P, and from dP to dS. lse(r, c) and delta(r, c) give the statistics of
// an element's query row.
#pragma once

#include "cuda/ptx/sm80.cuh"
#include "cuda/tile/scores.cuh"

namespace anyattn::cuda {

// Turns S = Q K^T into P = exp(scale S - lse), where the scores have no modifiers.
template <class Place, class Tile, class Lse>
ANYATTN_DEVICE void plain_probabilities(Tile& s, const Place& patch, const ElementBits<Tile>& mask, const Lse& lse) {
  hide(s, patch, mask);
  const float factor = patch.params.scale * kLog2E;
  s.each([&](float& score, int r, int c) { score = ptx::exp2(fmaf(score, factor, lse(r, c) * -kLog2E)); });
}

// Turns dP = dO V^T into dS = P * (dP - delta), element by element, and then applies any dropout to P.
template <Variant kVariant, class Place, class Tile, class Delta>
ANYATTN_DEVICE void plain_gradients(Tile& p, Tile& dp, const Place& patch, const Delta& delta) {
  if constexpr (kVariant == Variant::dropout) {
    each_with_dropout<Tile>(patch, [&](int r, int c, bool kept) {
      // The hash fills the integer unit, which also does selections, so there is only one.
      const float survivor = kept ? p(r, c) : 0;
      dp(r, c) = fmaf(survivor, dp(r, c) * patch.params.dropout_scale, p(r, c) * -delta(r, c));
      p(r, c) = after_dropout(survivor, true, patch);
    });
  } else {
    dp.each([&](float& value, int r, int c) { value = rules::score_gradient(p(r, c), value, delta(r, c)); });
  }
}

// Tells from a row's lse in RowStats whether it has a RowShift.
ANYATTN_DEVICE bool is_shifted(float lse) { return __float_as_uint(lse) == __float_as_uint(-0.0F); }

// Subtracts the RowShifts, in a tile where some row has one.
template <class Place, class Tile>
ANYATTN_DEVICE void shift_rows(Tile& s, const Place& patch) {
  const Params& params = patch.params;
  const RowShift* const shifts = params.row_stats.shifts + row_stats_index(params, patch.sequence, patch.head.index);
  const int last_row = patch.sequence.band.rows - 1;
  s.each([&](float& score, int r, int c) {
    const float2 shift = __ldca(reinterpret_cast<const float2*>(shifts + min(query_at(patch, r, c), last_row)));
    score = (score - shift.x) - shift.y;
  });
}

// Turns scores less their lse into P. A row with a RowShift has had nothing subtracted.
template <class Place, class Tile>
ANYATTN_DEVICE void positional_probabilities(Tile& s, const Place& patch, const ElementBits<Tile>& mask,
                                             bool has_shifted_row) {
  if (__builtin_expect(has_shifted_row, 0)) {
    shift_rows(s, patch);
    s.each([](float& score, int, int) { score = ptx::min_keeping_nan(score, 0); });
  }
  hide(s, patch, mask);
  s.each([](float& score, int, int) { score = ptx::exp2(score * kLog2E); });
}

enum class GradientOf : uint8_t { scaled_product, bias };

// Turns `s` from Q K^T into P after dropout, and `ds` from dP into the gradient that kOf asks for.
template <Variant kVariant, GradientOf kOf = GradientOf::scaled_product, class Place, class Tile, class Stats,
          class Buffer = NoBiasBuffer>
ANYATTN_DEVICE void score_gradients(Tile& s, Tile& ds, const Place& patch, const ElementBits<Tile>& mask,
                                    const Stats& stats, int first_stat = 0, const Buffer& bias_buffer = {}) {
  const auto lse = stats.lse(first_stat);
  const auto delta = stats.delta(first_stat);
  if constexpr (kVariant < Variant::general) {
    plain_probabilities(s, patch, mask, lse);
    plain_gradients<kVariant>(s, ds, patch, delta);
  } else {
    const Params& params = patch.params;
    ElementBits<Tile> survivors{};
    if (params.dropout_threshold != 0) {
      each_with_dropout<Tile>(patch, [&](int r, int c, bool kept) {
        ds(r, c) = kept ? ds(r, c) * params.dropout_scale : 0;
        survivors.set(r, c, kept);
      });
    }
    // P is multiplied in last, so that the softcap's derivative needs no registers meanwhile.
    ds.each([&](float& value, int r, int c) { value = rules::score_gradient(1, value, delta(r, c)); });
    modify_scores(s, patch, bias_buffer, [&](int r, int c, float derivative) {
      if (kOf == GradientOf::scaled_product) ds(r, c) *= derivative;
    });
    if (__builtin_expect(params.row_stats.shifts != nullptr && stats.has_shifted_row(), 0)) shift_rows(s, patch);
    hide(s, patch, mask);
    s.each([&](float& score, int r, int c) {
      score = probability_of(score, lse(r, c));
      ds(r, c) *= score;
    });
    if (params.dropout_threshold != 0)
      s.each([&](float& p, int r, int c) { p = after_dropout(p, survivors(r, c), patch); });
  }
}

// These are the statistics of a lane's own rows, for a fragment whose rows are queries.
struct LaneRowStats {
  float lses[2];
  float deltas[2];

  LaneRowStats() = default;

  ANYATTN_DEVICE LaneRowStats(const Params& params, const Sequence& sequence, int head, int first_query) {
    const int64_t index = row_stats_index(params, sequence, head) + first_query + lane_row();
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const bool used = first_query + lane_row() + row_step(r) < sequence.band.rows;
      lses[r] = used ? params.row_stats.lse[index + row_step(r)] : kInfinity;
      deltas[r] = used ? params.row_stats.delta[index + row_step(r)] : 0;
    }
  }

  ANYATTN_DEVICE auto lse(int = 0) const {
    return [this](int r, int) { return lses[r]; };
  }
  ANYATTN_DEVICE auto delta(int = 0) const {
    return [this](int r, int) { return deltas[r]; };
  }

  // The whole warp calls this.
  ANYATTN_DEVICE bool has_shifted_row() const {
    return __any_sync(kWholeWarp, is_shifted(lses[0]) || is_shifted(lses[1]));
  }
};

// These are a tile's statistics in shared memory, for fragments whose columns are queries.
template <int kQueries>
struct alignas(16) SharedRowStats {
  float lses[kQueries];
  float deltas[kQueries];

  // Begins to copy them, with zeros past the sequence. The block's first kQueries / 4 threads do the work.
  ANYATTN_DEVICE void fetch(const RowStats& stats, int64_t first, int rows_left) {
    const int row = 4 * threadIdx.x;
    if (row >= kQueries) return;
    ptx::cp_async(ptx::shared_address(lses + row), stats.lse + first + row, row < rows_left);
    ptx::cp_async(ptx::shared_address(deltas + row), stats.delta + first + row, row < rows_left);
  }

  ANYATTN_DEVICE auto lse(int first = 0) const { return by_column(lses + first); }
  ANYATTN_DEVICE auto delta(int first = 0) const { return by_column(deltas + first); }

  // The whole warp calls this.
  ANYATTN_DEVICE bool has_shifted_row() const {
    bool shifted = false;
#pragma unroll
    for (int row = 0; row < kQueries; row += 32) shifted |= is_shifted(lses[min(row + lane_index(), kQueries - 1)]);
    return __any_sync(kWholeWarp, shifted);
  }

 private:
  ANYATTN_DEVICE static auto by_column(const float* stats) {
    const auto* const pairs = reinterpret_cast<const float2*>(stats + lane_column());
    return [pairs](int, int c) {
      const float2 pair = pairs[c / 2 * 4];
      return c % 2 == 0 ? pair.x : pair.y;
    };
  }
};

}  // namespace anyattn::cuda
