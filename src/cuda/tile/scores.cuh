// These functions apply the score modifiers, the masks and dropout to a fragment. A plain kernel knows only the band,
// and a general one knows every option.
#pragma once

#include "cuda/tile/fragment.cuh"
#include "cuda/tile/iterator.cuh"
#include "cuda/tile/sequence.cuh"
#include "rules/dropout.h"
#include "rules/score.h"

namespace anyattn::cuda {

// A Patch says where a warp's fragment lies in the score matrix. kDown is the side that runs down its rows. The
// functions below take any type with these members.
template <class T, Side kDown>
struct Patch {
  using Element = T;
  static constexpr bool kQueriesDown = kDown == Side::queries;

  const Params& params;
  const Sequence& sequence;
  int q_head;
  int first_query;
  int first_key;
  VisibleTile tile;

  ANYATTN_DEVICE int head(int) const { return q_head; }

  ANYATTN_DEVICE int query(int r, int c) const {
    return first_query + (kQueriesDown ? lane_row() + row_step(r) : lane_column() + column_step(c));
  }

  ANYATTN_DEVICE int key(int r, int c) const {
    return first_key + (kQueriesDown ? lane_column() + column_step(c) : lane_row() + row_step(r));
  }
};

// Past the tensor's edge this gives its last row or column, whose value hide_outside_band then overwrites.
template <class Element, class Place>
ANYATTN_DEVICE const Element* address_in(const Strided& tensor, const Place& patch, int r, int c) {
  return static_cast<const Element*>(tensor.data) + index_of(tensor, patch.sequence.batch_index, patch.head(r),
                                                             min(patch.query(r, c), patch.params.q_len - 1),
                                                             min(patch.key(r, c), patch.params.kv_len - 1));
}

// Sets the scores outside the band to -inf. Where the fragment's rows are queries, those past the sequence's length may
// be left as they are, since nothing sums across rows.
template <class Place, class Tile>
ANYATTN_DEVICE void hide_outside_band(Tile& scores, const Place& patch) {
  constexpr bool kQueriesDown = Place::kQueriesDown;
  const rules::Band& band = patch.sequence.band;
  if (!patch.tile.edge) return;
#pragma unroll
  for (int r = 0; r < Tile::kLaneRows; ++r) {
    const int index = kQueriesDown ? patch.query(r, 0) : patch.key(r, 0);
    rules::Range seen = kQueriesDown ? rules::keys_of_row(band, index) : rules::rows_of_key(band, index);
    if (!kQueriesDown && !rules::has_key(band, index)) seen = {0, 0};
    const int lo = seen.lo - (kQueriesDown ? patch.key(r, 0) : patch.query(r, 0));
    const unsigned width = max(seen.hi - seen.lo, 0);
#pragma unroll
    for (int c = 0; c < Tile::kLaneColumns; ++c) {
      if (static_cast<unsigned>(column_step(c) - lo) >= width) scores(r, c) = -kInfinity;
    }
  }
}

template <class Element, class Place, class Tile>
ANYATTN_DEVICE void add_bias(Tile& scores, const Place& patch) {
  const Params& params = patch.params;
  if (Place::kQueriesDown && params.bias_in_pairs && patch.first_key + Tile::kColumns <= params.kv_len) {
#pragma unroll
    for (int r = 0; r < Tile::kLaneRows; ++r) {
      const Element* const row = address_in<Element>(params.bias, patch, r, 0);
#pragma unroll
      for (int c = 0; c < Tile::kLaneColumns; c += 2) {
        float2 pair;
        if constexpr (kIsF32<Element>) {
          pair = __ldg(reinterpret_cast<const float2*>(row + column_step(c)));
        } else {
          pair = ptx::unpack<Element>(__ldg(reinterpret_cast<const uint32_t*>(row + column_step(c))));
        }
        scores(r, c) += pair.x;
        scores(r, c + 1) += pair.y;
      }
    }
    return;
  }
  scores.each([&](float& score, int r, int c) { score += load_float(address_in<Element>(params.bias, patch, r, c)); });
}

// Turns products q . k into scaled, softcapped scores, and tells on_derivative(r, c, derivative) about the softcap.
template <class T, class Tile, class OnDerivative>
ANYATTN_DEVICE void scale_and_cap(Tile& scores, const Params& params, const OnDerivative& on_derivative) {
  if (params.softcap == 0) {
    scores.each([&](float& score, int, int) { score = __fmul_rn(score, params.scale); });
    return;
  }
  const float factor = params.softcap_factor;
  scores.each([&](float& score, int r, int c) {
    const float tanh_value = kIsF32<T> ? tanhf(score * factor) : ptx::coarse_tanh(score * factor);
    on_derivative(r, c, rules::softcap_derivative(tanh_value));
    score = rules::softcapped(tanh_value, params.softcap);
  });
}

template <class Place, class Tile>
ANYATTN_DEVICE void add_biases_and_mask(Tile& scores, const Place& patch) {
  const Params& params = patch.params;
  using T = typename Place::Element;
  if (params.bias.data != nullptr) {
    if (kIsF32<T> || params.bias.dtype == core::DType::f32) {
      add_bias<F32>(scores, patch);
    } else {
      add_bias<T>(scores, patch);
    }
  }
  if (params.alibi_slopes.data != nullptr && is_in_batch(params, patch.sequence.batch_index)) {
    scores.each([&](float& score, int r, int c) {
      const float slope = __ldg(&element<float>(params.alibi_slopes, patch.sequence.batch_index, patch.head(r)));
      score += rules::alibi_bias(slope, patch.sequence.band.offset, patch.query(r, c), patch.key(r, c));
    });
  }
  if (patch.tile.masked) {
    scores.each([&](float& score, int r, int c) {
      if (__ldg(address_in<uint8_t>(params.mask, patch, r, c)) == 0) score = -kInfinity;
    });
  }
}

// Gives what a score must still be multiplied by. A plain kernel leaves the scale for the exponential's own multiply.
template <bool kGeneral>
ANYATTN_DEVICE float score_unit(const Params& params) {
  return kGeneral ? 1.0F : params.scale;
}

// Turns Q K^T into scores in score_unit, with -inf for what is hidden.
template <bool kGeneral, class Place, class Tile>
ANYATTN_DEVICE void finish_scores(Tile& scores, const Place& patch) {
  if constexpr (kGeneral) {
    scale_and_cap<typename Place::Element>(scores, patch.params, [](int, int, float) {});
    add_biases_and_mask(scores, patch);
  }
  hide_outside_band(scores, patch);
}

// Beside a huge bias, one rounding that differs from forward's could overflow the exponential without the bound.
ANYATTN_DEVICE float probability_of(float score, float lse) {
  return ptx::exp2(ptx::min_keeping_nan(score - lse, 0) * kLog2E);
}

// Calls visit(value, kept) for each element.
template <class Place, class Tile, class Visit>
ANYATTN_DEVICE void each_with_dropout(Tile& tile, const Place& patch, const Visit& visit) {
  const Params& params = patch.params;
  const uint64_t seed = params.device_seed != nullptr ? __ldg(params.device_seed) : params.seed;
  tile.each([&](float& value, int r, int c) {
    const rules::DropoutStream stream = rules::dropout_stream(
        static_cast<unsigned>(seed), static_cast<unsigned>(seed >> 32U), patch.sequence.batch_index, patch.head(r));
    visit(value, rules::dropout_keeps(rules::dropout_row_hash(stream, patch.query(r, c)),
                                      rules::dropout_key_hash(stream, patch.key(r, c)), params.dropout_threshold));
  });
}

template <bool kGeneral, class Place, class Tile>
ANYATTN_DEVICE void apply_dropout(Tile& p, const Place& patch) {
  if (!kGeneral || patch.params.dropout_threshold == 0) return;
  each_with_dropout(p, patch,
                    [&](float& value, bool kept) { value = kept ? value * patch.params.dropout_p_scale : 0; });
}

}  // namespace anyattn::cuda
