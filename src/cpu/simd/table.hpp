// The routines of the instruction set that the including file chose.
#pragma once

#include "cpu/simd/convert.hpp"
#include "cpu/simd/few_rows.hpp"
#include "cpu/simd/modifiers.hpp"
#include "cpu/simd/multiply.hpp"
#include "cpu/simd/softmax.hpp"

namespace anyattn::cpu::HWY_NAMESPACE {

inline Factor advance_softmax_in_place(const ScoreTile& scores, const RunningSoftmax& state, std::byte* room) {
  advance_softmax(scores, state);
  return left_in_place(scores.values.matrix(scores.rows, scores.keys), room);
}

inline constexpr Routines kRoutines{.load = load,
                                    .store = store,
                                    .add_scaled = add_scaled,
                                    .dot_rows = dot_rows,
                                    .advance_softmax = advance_softmax,
                                    .advance_softmax_and_pack = advance_softmax_in_place,
                                    .finish_softmax = finish_softmax,
                                    .differentiate_softmax = differentiate_softmax,
                                    .scale = scale,
                                    .softcap = softcap,
                                    .differentiate_softcap = differentiate_softcap,
                                    .add_bias = add_bias,
                                    .add_alibi = add_alibi,
                                    .apply_mask = apply_mask,
                                    .hide_outside = hide_outside,
                                    .drop = drop,
                                    .visible_span = visible_span,
                                    .multiply_keys = multiply_keys,
                                    .multiply_values = multiply_values,
                                    .multiplier = kVectorMultiplier};

}  // namespace anyattn::cpu::HWY_NAMESPACE
