// These functions apply the score modifiers to a fragment. Only some variants of a kernel have them.
#pragma once

#include "cuda/tile/dropout.cuh"
#include "cuda/tile/masks.cuh"
#include "cuda/tile/relative_bias.cuh"
#include "rules/score.h"

namespace anyattn::cuda {

// This stands in where a kernel has not copied the bias to shared memory.
struct NoBiasBuffer {
  template <class Place>
  ANYATTN_DEVICE void fetch(const Place&) const {}
  template <class Visit>
  ANYATTN_DEVICE void each(const Visit&) const {}
};

// A last multiplication and addition may be left pending, for the softmax to fold into its own.
struct PendingMap {
  float gain = 1;  // It is positive.
  float offsets[2] = {};

  ANYATTN_DEVICE float operator()(float score, int r) const { return fmaf(score, gain, offsets[r]); }

  ANYATTN_DEVICE float times_minus(float score, int r, float factor, float shift) const {
    return fmaf(score, gain * factor, fmaf(offsets[r], factor, -shift));
  }
};

struct NothingPending {
  ANYATTN_DEVICE float operator()(float score, int) const { return score; }
  ANYATTN_DEVICE float times_minus(float score, int, float factor, float shift) const {
    return fmaf(score, factor, -shift);
  }
};

template <class Tile, class Element, class Place, class Visit>
ANYATTN_DEVICE void each_bias_in_pairs(const ScoreOperand<Element, Place>& bias, const Visit& visit) {
  const int columns = bias.columns() - lane_column();
#pragma unroll
  for (int r = 0; r < Tile::kLaneRows; ++r) {
    const Element* const row = bias.at(r, lane_column());
#pragma unroll
    for (int c = 0; c < Tile::kLaneColumns; c += 2) {
      const bool exists = column_step(c) < columns;
      float2 pair;
      if constexpr (kIsF32<Element>) {
        pair = exists ? __ldg(reinterpret_cast<const float2*>(row + column_step(c))) : float2{};
      } else {
        pair = ptx::unpack<Element>(exists ? __ldg(reinterpret_cast<const uint32_t*>(row + column_step(c))) : 0);
      }
      visit(r, c, pair.x);
      visit(r, c + 1, pair.y);
    }
  }
}

// Calls visit(r, c, bias) for each of the lane's elements.
template <class Element, class Tile, class Place, class Visit>
ANYATTN_DEVICE void each_bias(const Place& patch, const Visit& visit) {
  const ScoreOperand<Element, Place> bias{patch.params.bias, patch};
  if constexpr (Place::kQueriesDown) {
    if (patch.params.bias_in_pairs && (bias.columns() >= Tile::kColumns || bias.columns() % 2 == 0))
      return each_bias_in_pairs<Tile>(bias, visit);
  }
  bias.template each<Tile>(
      [&](int r, int c, const Element* element, bool exists) { visit(r, c, load_float(element, exists)); });
}

// Tells whether f32 holds every distance between a query and a key exactly.
ANYATTN_DEVICE bool has_near_distances(const Params& params, int q_offset) {
  constexpr int kNear = 1 << 22;
  return max(params.q_len, params.kv_len) < kNear && q_offset > -kNear && q_offset < kNear;
}

template <class Place, class Tile>
ANYATTN_DEVICE void add_alibi(Tile& scores, const Place& patch) {
  float slopes[Tile::kLaneRows];
  float firsts[Tile::kLaneRows];
  int offset = patch.sequence.band.offset;
  if constexpr (Place::kOneHead) offset = patch.head.q_offset;
#pragma unroll
  for (int r = 0; r < Tile::kLaneRows; ++r) {
    if constexpr (Place::kOneHead) {
      slopes[r] = patch.head.alibi_slope;
    } else {
      slopes[r] = alibi_slope_of(patch.params, patch.sequence.batch_index, patch.head_index(r));
    }
    firsts[r] = static_cast<float>(offset) + static_cast<float>(query_at(patch, r, 0) - key_at(patch, r, 0));
  }
  const auto add = [&](const auto& distance) {
    scores.each([&](float& score, int r, int c) { score = fmaf(-slopes[r], fabsf(distance(r, c)), score); });
  };
  // Both passes must round alike, so only exact distances may be found by steps from the first.
  if (has_near_distances(patch.params, offset)) {
    add([&](int r, int c) {
      return firsts[r] + static_cast<float>(Place::kQueriesDown ? -column_step(c) : column_step(c));
    });
  } else {
    add([&](int r, int c) { return rules::signed_distance(offset, query_at(patch, r, c), key_at(patch, r, c)); });
  }
}

// This rounds as modify_scores does.
template <class Place, class Tile>
ANYATTN_DEVICE void scale_and_add_alibi(Tile& scores, const Place& patch) {
  scores.each([&](float& score, int, int) { score = __fmul_rn(score, patch.params.scale); });
  add_alibi(scores, patch);
}

// Turns products q . k into modified scores, and tells on_derivative(r, c, derivative) about the softcap. The bias is
// in `buffer` if the kernel has one and params.bias_in_vectors is set.
template <class Place, class Tile, class Buffer, class OnDerivative>
ANYATTN_DEVICE void modify_scores(Tile& scores, const Place& patch, const Buffer& buffer,
                                  const OnDerivative& on_derivative) {
  using T = typename Place::Element;
  const Params& params = patch.params;
  const bool has_softcap = params.softcap != 0;
  const bool has_relative_bias = params.relative_bias.middle != nullptr;
  if (has_softcap) {
    const float factor = params.softcap_factor;
    scores.each([&](float& score, int r, int c) {
      const float tanh_value = kIsF32<T> ? tanhf(score * factor) : ptx::coarse_tanh(score * factor);
      on_derivative(r, c, rules::softcap_derivative(tanh_value));
      score = rules::softcapped(tanh_value, params.softcap);
    });
  }
  if (params.bias.data != nullptr) {
    const float factor = has_softcap ? 1 : params.scale;
    const auto add = [&](int r, int c, float bias) { scores(r, c) = fmaf(scores(r, c), factor, bias); };
    if (!std::is_same_v<Buffer, NoBiasBuffer> && params.bias_in_vectors) {
      buffer.each(add);
    } else if (kIsF32<T> || params.bias.dtype == core::DType::f32) {
      each_bias<F32, Tile>(patch, add);
    } else {
      each_bias<T, Tile>(patch, add);
    }
  } else if (!has_softcap) {
    // The first bias always takes the scale in a fused multiply-add, so that every kernel rounds alike.
    const float factor = has_relative_bias ? 1 : params.scale;
    scores.each([&](float& score, int, int) { score = __fmul_rn(score, factor); });
  }
  if (__builtin_expect(has_relative_bias, 0))
    add_relative_bias(scores, patch, has_softcap || params.bias.data != nullptr ? 1 : params.scale);
  if (params.alibi_slopes.data != nullptr) add_alibi(scores, patch);
}

// Gives what a score must still be multiplied by. Without modifiers, the exponential's own multiply takes the scale.
template <Variant kVariant>
ANYATTN_DEVICE float score_unit(const Params& params) {
  return modifies_scores(kVariant) ? 1.0F : params.scale;
}

// Turns Q K^T into scores in score_unit, with -inf for what is hidden.
template <Variant kVariant, class Place, class Tile, class Buffer = NoBiasBuffer>
ANYATTN_DEVICE void finish_scores(Tile& scores, const Place& patch, const ElementBits<Tile>& mask,
                                  const Buffer& bias_buffer = {}) {
  if constexpr (kVariant >= Variant::general) modify_scores(scores, patch, bias_buffer, [](int, int, float) {});
  if constexpr (kVariant == Variant::alibi) scale_and_add_alibi(scores, patch);
  if constexpr (kVariant == Variant::relative) add_relative_bias(scores, patch, patch.params.scale);
  hide(scores, patch, mask);
}

template <Variant kVariant, class Place, class Tile>
ANYATTN_DEVICE void finish_scores(Tile& scores, const Place& patch) {
  finish_scores<kVariant>(scores, patch, read_mask<Tile>(patch));
}

// Beside a huge bias, one rounding that differs from forward's could overflow the exponential without the bound.
ANYATTN_DEVICE float probability_of(float score, float lse) {
  return ptx::exp2(ptx::min_keeping_nan(score - lse, 0) * kLog2E);
}

}  // namespace anyattn::cuda
