// This fills the table of routines for the instruction set that the including file chose.
#pragma once

#include "cpu/simd/blocks.hpp"
#include "cpu/simd/convert.hpp"
#include "cpu/simd/decode_gemm.hpp"
#include "cpu/simd/gemm.hpp"
#include "cpu/simd/masks.hpp"
#include "cpu/simd/modifiers.hpp"
#include "cpu/simd/softmax.hpp"

namespace anyattn::cpu::HWY_NAMESPACE {

inline Panel online_softmax_in_place(const ScoreTile& s, const OnlineSoftmax& softmax, std::byte* buffer) {
  online_softmax(s, softmax);
  return a_in_place(s.values.matrix(s.rows, s.keys), buffer);
}

inline constexpr Routines kRoutines{.load = load,
                                    .load_blocks = load_blocks,
                                    .store = store,
                                    .add_scaled = add_scaled,
                                    .dot_rows = dot_rows,
                                    .online_softmax = online_softmax,
                                    .online_softmax_and_pack = online_softmax_in_place,
                                    .finish_softmax = finish_softmax,
                                    .softmax_backward = softmax_backward,
                                    .add_bias = add_bias,
                                    .add_constant = add_constant,
                                    .add_tile = add_tile,
                                    .hide_outside = hide_outside,
                                    .apply_bits = apply_bits,
                                    .apply_dropout = apply_dropout,
                                    .scale = scale,
                                    .softcap = softcap,
                                    .softcap_backward = softcap_backward,
                                    .add_alibi = add_alibi,
                                    .apply_mask = apply_mask,
                                    .visible_bits = visible_bits,
                                    .lower_dense = lower_dense,
                                    .decode_qk = decode_qk,
                                    .decode_pv = decode_pv,
                                    .gemm = kVectorGemm};

}  // namespace anyattn::cpu::HWY_NAMESPACE
