// Backward's arithmetic on a fragment. lse(r, c) and delta(r, c) give the terms of an element's query row.
#pragma once

#include "cuda/ptx/sm80.cuh"
#include "cuda/tile/scores.cuh"

namespace anyattn::cuda {

// A plain kernel's products q . k become probabilities.
template <class Place, class Tile, class Lse>
ANYATTN_DEVICE void plain_probabilities(Tile& scores, const Place& patch, const Lse& lse) {
  hide_outside_band(scores, patch);
  const float factor = patch.params.scale * kLog2E;
  scores.each([&](float& score, int r, int c) { score = ptx::exp2(fmaf(score, factor, lse(r, c) * -kLog2E)); });
}

// A plain kernel's products d_out . v become the gradients of the scores.
template <class Tile, class Delta>
ANYATTN_DEVICE void plain_gradients(const Tile& probabilities, Tile& d_weights, const Delta& delta) {
  d_weights.each(
      [&](float& value, int r, int c) { value = rules::score_gradient(probabilities(r, c), value, delta(r, c)); });
}

// Whether a row's lse in RowTerms says that it has a RowShift.
ANYATTN_DEVICE bool is_shifted(float lse) { return __float_as_uint(lse) == __float_as_uint(-0.0F); }

// For a tile in which some row has a RowShift.
template <class Place, class Tile>
ANYATTN_DEVICE void shift_rows(Tile& scores, const Place& patch) {
  const Params& params = patch.params;
  const RowShift* const shifts = params.row_terms.shifts + row_terms_index(params, patch.sequence, patch.head(0));
  const int last_row = patch.sequence.band.rows - 1;
  scores.each([&](float& score, int r, int c) {
    const float2 shift = __ldca(reinterpret_cast<const float2*>(shifts + min(patch.query(r, c), last_row)));
    score = (score - shift.x) - shift.y;
  });
}

enum class GradientOf : uint8_t { scaled_product, bias };

// `scores` goes from q . k to the probabilities, and `gradients` from d_out . v to the gradient that is asked for.
template <bool kGeneral, GradientOf kOf = GradientOf::scaled_product, class Place, class Tile, class Terms>
ANYATTN_DEVICE void score_gradients(Tile& scores, Tile& gradients, const Place& patch, const Terms& terms,
                                    int first_term = 0) {
  const auto lse = terms.lse(first_term);
  const auto delta = terms.delta(first_term);
  if constexpr (!kGeneral) {
    plain_probabilities(scores, patch, lse);
    plain_gradients(scores, gradients, delta);
  } else {
    const Params& params = patch.params;
    if (params.dropout_threshold != 0) {
      each_with_dropout(gradients, patch,
                        [&](float& value, bool kept) { value = kept ? value * params.dropout_scale : 0; });
    }
    // The probability is multiplied in last, so that the softcap's derivative needs no registers meanwhile.
    gradients.each([&](float& value, int r, int c) { value = rules::score_gradient(1, value, delta(r, c)); });
    scale_and_cap<typename Place::Element>(scores, params, [&](int r, int c, float derivative) {
      if (kOf == GradientOf::scaled_product) gradients(r, c) *= derivative;
    });
    add_biases_and_mask(scores, patch);
    if (__builtin_expect(params.row_terms.shifts != nullptr && terms.has_shifted_row(), 0)) shift_rows(scores, patch);
    hide_outside_band(scores, patch);
    scores.each([&](float& score, int r, int c) {
      score = probability_of(score, lse(r, c));
      gradients(r, c) *= score;
    });
  }
}

// The terms of a lane's own rows, for a fragment with queries down.
struct LaneRowTerms {
  float lses[2];
  float deltas[2];

  LaneRowTerms() = default;

  ANYATTN_DEVICE LaneRowTerms(const Params& params, const Sequence& sequence, int head, int first_query) {
    const int64_t index = row_terms_index(params, sequence, head) + first_query + lane_row();
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const bool used = first_query + lane_row() + row_step(r) < sequence.band.rows;
      lses[r] = used ? params.row_terms.lse[index + row_step(r)] : kInfinity;
      deltas[r] = used ? params.row_terms.delta[index + row_step(r)] : 0;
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

// A tile's terms in shared memory, for fragments with keys down.
template <int kQueries>
struct alignas(16) SharedRowTerms {
  float lses[kQueries];
  float deltas[kQueries];

  // Begins to copy them, with zeros past the sequence. The block's first kQueries / 4 threads do the work.
  ANYATTN_DEVICE void fetch(const RowTerms& terms, int64_t first, int rows_left) {
    const int row = 4 * threadIdx.x;
    if (row >= kQueries) return;
    ptx::copy_async(ptx::shared_address(lses + row), terms.lse + first + row, row < rows_left);
    ptx::copy_async(ptx::shared_address(deltas + row), terms.delta + first + row, row < rows_left);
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
  ANYATTN_DEVICE static auto by_column(const float* terms) {
    const auto* const pairs = reinterpret_cast<const float2*>(terms + lane_column());
    return [pairs](int, int c) {
      const float2 pair = pairs[c / 2 * 4];
      return c % 2 == 0 ? pair.x : pair.y;
    };
  }
};

}  // namespace anyattn::cuda
