// Tests every refusal of a call's arguments, word for word. None may touch an operand.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <deque>

#include "tests/api/support.hpp"

namespace anyattn::tests {
namespace {

using enum DType;

// Each line changes a valid call in one way, and the call is valid again afterwards.
#define EXPECT_REFUSAL(change, message) \
  EXPECT_EQ(refusal_after([&] { change; }), message)  // NOLINT(bugprone-macro-parentheses): It is a statement.

class Validation : public testing::Test {
 protected:
  // The memory suffices for a valid call, which is all that could reach it.
  View view(const Shape& shape, DType dtype = f32) { return {memory_.emplace_back(4096, kMark).data(), dtype, shape}; }

  View strided(const Shape& shape, const Shape& strides, uint64_t byte_offset = 0) {
    return {view({}).data(), f32, shape, strides, byte_offset};
  }

  static View forged(const View& model, const std::function<void(anyattn_tensor&)>& change) {
    anyattn_tensor tensor = model.c();
    change(tensor);
    return View(tensor);
  }

  void pack() {
    with = {.q = view({5, 4, 8}), .k = view({6, 2, 8}), .v = view({6, 2, 8}), .out = view({5, 4, 8})};
    with.cu_seqlens_q = view({3}, i32);
    with.cu_seqlens_k = view({3}, i32);
  }

  std::string refusal_after(const std::function<void()>& change) {
    memory_.clear();
    options = {};
    with = {.q = view(q_shape), .k = view(k_shape), .v = view(k_shape), .out = view(q_shape), .lse = view({2, 4, 5})};
    with.d_out = view(q_shape);
    with.dq = view(q_shape);
    with.dk = view(k_shape);
    with.dv = view(k_shape);
    change();
    const std::string message = refusal([&] { Attention(Device::open("cpu"), options).run(pass, with); });
    const auto untouched = [](const auto& block) { return std::ranges::count(block, kMark) == std::ssize(block); };
    return std::ranges::all_of(memory_, untouched) ? message : message + ", and memory was written";
  }

  const Shape q_shape{2, 4, 5, 8};
  const Shape k_shape{2, 2, 6, 8};
  Pass pass = Pass::forward;
  Options options;
  Operands with;

 private:
  static constexpr uint8_t kMark = 0x3c;
  std::deque<std::vector<uint8_t>> memory_;
};

TEST_F(Validation, TheUnchangedCallIsValid) {
  EXPECT_REFUSAL(pass = Pass::forward, "the call succeeded, and memory was written");
  EXPECT_REFUSAL(pass = Pass::backward, "the call succeeded, and memory was written");
}

TEST_F(Validation, MalformedTensors) {
  EXPECT_REFUSAL(with.q = {}, "q is missing");
  EXPECT_REFUSAL(with.out = {}, "out is missing");
  EXPECT_REFUSAL(with.k = forged(with.k, [](auto& tensor) { tensor.dtype = 99; }),
                 "k has dtype 99, which is not that of any element");
  EXPECT_REFUSAL(with.k = forged(with.k, [](auto& tensor) { tensor.rank = 5; }),
                 "k has 5 axes, but a tensor has 0 to 4");
  EXPECT_REFUSAL(with.v = forged(with.v, [](auto& tensor) { tensor.shape[2] = -6; }),
                 "v has shape (2, 2, -6, 8), with a negative extent");
  EXPECT_REFUSAL(with.v = strided(k_shape, {int64_t{1} << 56, 0, 0, 1}),
                 "v has shape (2, 2, 6, 8) and strides (72057594037927936, 0, 0, 1), which reach past 2^56 elements");
  EXPECT_REFUSAL(with.q = View(nullptr, f32, q_shape), "q has shape (2, 4, 5, 8) but null data");
  EXPECT_REFUSAL(with.q = strided(q_shape, with.q.strides(), 2),
                 "q is f32, but its address is not a multiple of 4 bytes");
  EXPECT_REFUSAL(with.q = view({4, 5, 8}), "q has shape (4, 5, 8), but needs 4 axes: batch, heads, length, head dim");
  EXPECT_REFUSAL((options.layout = Layout::bshd, with.k = view({6, 8})),
                 "k has shape (6, 8), but needs 4 axes: batch, length, heads, head dim");
}

TEST_F(Validation, OverlappingOutputs) {
  EXPECT_REFUSAL(with.out = strided(q_shape, {160, 40, 7, 1}),
                 "out has shape (2, 4, 5, 8) and strides (160, 40, 7, 1), but an output's elements must not overlap");
  EXPECT_REFUSAL(with.lse = strided({2, 4, 5}, {0, 5, 1}),
                 "lse has shape (2, 4, 5) and strides (0, 5, 1), but an output's elements must not overlap");
  EXPECT_REFUSAL(with.out = with.q, "out and q are the same memory, but an output needs its own");
  const auto within_q = [&](const Shape& strides, uint64_t offset) {
    return View(with.q.data(), f32, q_shape, strides, offset);
  };
  EXPECT_REFUSAL(with.out = within_q({160, 40, 8, 1}, 4 * 319), "out overlaps q, but an output needs its own memory");
  EXPECT_REFUSAL(with.out = within_q({-160, 40, 8, 1}, 4 * 160), "out overlaps q, but an output needs its own memory");
  EXPECT_REFUSAL(with.out = within_q({160, 40, 8, 1}, 4 * 320), "the call succeeded, and memory was written");
  EXPECT_REFUSAL((with.q = within_q({320, 80, 16, 1}, 0), with.out = within_q({320, 80, 16, 1}, 4 * 8)),
                 "the call succeeded, and memory was written");
}

TEST_F(Validation, Sizes) {
  EXPECT_REFUSAL(with.v = view({1, 2, 6, 8}), "k has batch 2, which differs from v's 1");
  EXPECT_REFUSAL(with.v = view({2, 4, 6, 8}), "k has 2 heads, which differs from v's 4");
  EXPECT_REFUSAL(with.k = view({2, 2, 5, 8}), "k has length 5, which differs from v's 6");
  EXPECT_REFUSAL(with.k = view({2, 2, 6, 7}), "k has head dim 7, which differs from q's 8");
  EXPECT_REFUSAL(with.k = with.v = view({2, 3, 6, 8}), "k has 3 heads, which does not divide q's 4");
  EXPECT_REFUSAL(with.k = with.v = view({2, 0, 6, 8}), "k has 0 heads, which does not divide q's 4");
  EXPECT_REFUSAL(with.k = with.v = view({1, 2, 6, 8}), "k has batch 1, which differs from q's 2");
  EXPECT_REFUSAL(with.q = with.k = view({2, 2, 6, 577}), "q has head dim 577, outside 1 to 576");
  EXPECT_REFUSAL(with.q = with.k = view({2, 2, 6, 0}), "q has head dim 0, outside 1 to 576");
  EXPECT_REFUSAL(with.v = view({2, 2, 6, 513}), "v has head dim 513, outside 1 to 512");
  EXPECT_REFUSAL(with.q = view({2, 4, 1 << 30, 8}), "q has length 1073741824, but the limit is 2^30 - 1");
  EXPECT_REFUSAL(with.k = with.v = view({2, 2, 1 << 30, 8}), "k has length 1073741824, but the limit is 2^30 - 1");
  EXPECT_REFUSAL(with.out = view(k_shape), "out has shape (2, 2, 6, 8), but must be (2, 4, 5, 8) to match q and v");
  EXPECT_REFUSAL(with.lse = view({2, 5, 4}), "lse has shape (2, 5, 4), but must be (2, 4, 5) to match q");
}

TEST_F(Validation, DTypes) {
  EXPECT_REFUSAL(with.k = view(k_shape, i32), "k is i32, but must be f32, f16, bf16 or e4m3");
  EXPECT_REFUSAL(with.v = view(k_shape, f16), "the call succeeded, and memory was written");
  EXPECT_REFUSAL(with.q = view(q_shape, e4m3), "k is f32, but must be e4m3, as q is");
  EXPECT_REFUSAL((with.q = view(q_shape, e4m3), with.k = view(k_shape, e4m3)), "v is f32, but must be e4m3, as q is");
  EXPECT_REFUSAL((with.q = view(q_shape, e4m3), with.k = with.v = view(k_shape, e4m3), with.out = view(q_shape, e4m3)),
                 "out is e4m3, but must be f32 or bf16");
  EXPECT_REFUSAL(with.q = view(q_shape, f16), "q is f16, but must be f32, as k is");
  EXPECT_REFUSAL((with.k = with.v = view(k_shape, f16), with.q = view(q_shape, bf16)),
                 "q is bf16, but must be f32 or f16, as k is");
  EXPECT_REFUSAL(with.out = view(q_shape, bf16), "out is bf16, but must be f32");
  EXPECT_REFUSAL(with.lse = view({2, 4, 5}, f16), "lse is f16, but must be f32");
}

TEST_F(Validation, Formats) {
  const auto blocks = [&](const View& k) {
    with = {
        .q = view({1, 1, 2, 32}), .k = k, .v = view({1, 1, 2, 8}), .out = view({1, 1, 2, 8}), .lse = view({1, 1, 2})};
    options.k_format = Format::q8_0;
  };
  const Shape rows{1, 1, 2, 34};
  EXPECT_REFUSAL(blocks(view(rows, u8)), "the call succeeded, and memory was written");
  EXPECT_REFUSAL(with.k = view(k_shape, u8), "k is u8, but k_format does not say q8_0 or q4_0");
  EXPECT_REFUSAL(options.v_format = Format::q4_0, "v is f32, but must be u8, since v_format is q4_0");
  EXPECT_REFUSAL(options.k_format = static_cast<Format>(3), "k_format is 3, which is not q8_0 or q4_0");
  EXPECT_REFUSAL(blocks(view({1, 1, 2, 32}, u8)), "k has rows of 32 bytes, but a q8_0 row is whole blocks of 34");
  EXPECT_REFUSAL(blocks(view({1, 1, 2, 68}, u8)), "k has head dim 64 in 68 bytes of q8_0, which differs from q's 32");
  EXPECT_REFUSAL(
      blocks(View(view({}).data(), u8, rows, {0, 0, 35, 1})),
      "k has strides (0, 0, 35, 1), but a q8_0 row's bytes must be contiguous, and begin at an even address");
  EXPECT_REFUSAL(
      blocks(View(view({}).data(), u8, rows, {0, 0, 68, 2})),
      "k has strides (0, 0, 68, 2), but a q8_0 row's bytes must be contiguous, and begin at an even address");
  EXPECT_REFUSAL(blocks(View(view({}).data(), u8, rows, {0, 0, 34, 1}, 1)),
                 "k holds blocks, but its address is not a multiple of 2 bytes");
  EXPECT_REFUSAL((with.v = view({2, 2, 6, 17 * 18}, u8), options.v_format = Format::q4_0),
                 "v has head dim 544, outside 1 to 512");
}

TEST_F(Validation, Scales) {
  const auto cache = [&] { with.k = with.v = view(k_shape, e4m3); };
  EXPECT_REFUSAL((cache(), options.k_scale = 2, with.v_scales = view({2, 2})),
                 "the call succeeded, and memory was written");
  EXPECT_REFUSAL(options.k_scale = 2, "k_scale is given, but k is f32, and only e4m3 has a scale");
  EXPECT_REFUSAL(with.v_scales = view({2}), "v_scales is given, but v is f32, and only e4m3 has a scale");
  EXPECT_REFUSAL((cache(), options.q_scale = 2), "q_scale is given, but q is f32, and only e4m3 has a scale");
  EXPECT_REFUSAL((cache(), options.k_scale = -1), "k_scale is -1, but must be a positive, finite f32");
  EXPECT_REFUSAL((cache(), options.v_scale = NAN), "v_scale is nan, but must be a positive, finite f32");
  EXPECT_REFUSAL((cache(), options.scale = 1e30, options.k_scale = 0x1p100),
                 "scale, q_scale and k_scale multiply to 1.2676506002282294e+60, which is not a finite f32");
  EXPECT_REFUSAL((cache(), options.k_scale = 2, with.k_scales = view({2})), "k_scale is 2, but k_scales is given too");
  EXPECT_REFUSAL((cache(), with.k_scales = view({4})),
                 "k_scales has shape (4), but must be (2) to match the batch and the KV heads");
  EXPECT_REFUSAL((cache(), with.v_scales = view({2}, f16)), "v_scales is f16, but must be f32");
}

TEST_F(Validation, KeyIndices) {
  EXPECT_REFUSAL(with.key_indices = view({2, 2, 5, 3}, i64), "key_indices is i64, but must be i32");
  EXPECT_REFUSAL(with.key_indices = view({2, 4, 5, 3}, i32),
                 "key_indices has shape (2, 4, 5, 3), but must be (2, 2, 5, 3) to match q and the KV heads");
  EXPECT_REFUSAL(with.key_indices = view({2, 5, 3}, i32),
                 "key_indices has shape (2, 5, 3), but needs 4 axes: batch, KV heads or 1, queries, keys");
  EXPECT_REFUSAL((pack(), with.key_indices = view({1, 4, 3}, i32)),
                 "key_indices has shape (1, 4, 3), but must be (1, 5, 3) to match q and the KV heads");
}

TEST_F(Validation, KeyRanges) {
  EXPECT_REFUSAL(with.key_ranges = view({2, 1, 5, 32}, i32), "the call succeeded, and memory was written");
  EXPECT_REFUSAL(with.key_ranges = view({5, 2}, i64), "key_ranges is i64, but must be i32");
  const std::string last_axis = ", but its last axis must hold a lo and a hi for each of 1 to 16 ranges";
  EXPECT_REFUSAL(with.key_ranges = view({}, i32), "key_ranges has shape ()" + last_axis);
  EXPECT_REFUSAL(with.key_ranges = view({5, 0}, i32), "key_ranges has shape (5, 0)" + last_axis);
  EXPECT_REFUSAL(with.key_ranges = view({5, 3}, i32), "key_ranges has shape (5, 3)" + last_axis);
  EXPECT_REFUSAL(with.key_ranges = view({5, 34}, i32), "key_ranges has shape (5, 34)" + last_axis);
  const std::string broadcast = ", which does not broadcast to (2, 4, 5, 2): batch, heads, queries, bounds";
  EXPECT_REFUSAL(with.key_ranges = view({6, 2}, i32), "key_ranges has shape (6, 2)" + broadcast);
  EXPECT_REFUSAL(with.key_ranges = view({2, 5, 2}, i32), "key_ranges has shape (2, 5, 2)" + broadcast);
  EXPECT_REFUSAL(with.key_ranges = view({3, 1, 1, 2}, i32), "key_ranges has shape (3, 1, 1, 2)" + broadcast);
  const std::string varlen = ", which does not broadcast to (4, 5, 2): heads, total length, bounds";
  EXPECT_REFUSAL((pack(), with.key_ranges = view({5, 4, 2}, i32)), "key_ranges has shape (5, 4, 2)" + varlen);
  EXPECT_REFUSAL((pack(), with.key_ranges = view({1, 4, 5, 2}, i32)), "key_ranges has shape (1, 4, 5, 2)" + varlen);
}

TEST_F(Validation, BlockMasks) {
  const auto patterns = [&](const Shape& shape, DType dtype) {
    with.block_mask = view({1, 1}, i32);
    with.block_patterns = view(shape, dtype);
  };
  EXPECT_REFUSAL(with.block_mask = view({1, 1}, boolean), "block_mask is bool, but must be i32");
  const std::string broadcast =
      ", which does not broadcast to (2, 4, 1, 1): batch, heads, blocks of 64 queries, blocks of 64 keys";
  EXPECT_REFUSAL(with.block_mask = view({5, 6}, i32), "block_mask has shape (5, 6)" + broadcast);
  EXPECT_REFUSAL(with.block_mask = view({2, 1, 1}, i32), "block_mask has shape (2, 1, 1)" + broadcast);
  EXPECT_REFUSAL((pack(), with.block_mask = view({1, 1}, i32)),
                 "block_mask cannot be used with a varlen batch, but key_ranges can");
  EXPECT_REFUSAL(with.block_patterns = view({1, 64, 2}, i32), "block_patterns is given without block_mask");
  EXPECT_REFUSAL(patterns({1, 64, 2}, i64), "block_patterns is i64, but must be i32");
  EXPECT_REFUSAL(patterns({64, 2}, i32),
                 "block_patterns has shape (64, 2), but needs 3 axes: patterns, 64 rows, 2 words");
  EXPECT_REFUSAL(patterns({1, 128, 4}, i32),
                 "block_patterns has shape (1, 128, 4), but must be (1, 64, 2) to match blocks of 64 by 64 bits");
  EXPECT_REFUSAL(patterns({1 << 30, 64, 2}, i32),
                 "block_patterns has a pattern count of 1073741824, but the limit is 2^30 - 1");
}

TEST_F(Validation, RelativeBiases) {
  EXPECT_REFUSAL(with.relative_bias = view({4, 3}, f16), "relative_bias is f16, but must be f32");
  EXPECT_REFUSAL(with.relative_bias = view({3}), "relative_bias has shape (3), but needs 2 axes: heads, distances");
  EXPECT_REFUSAL(with.relative_bias = view({2, 3}),
                 "relative_bias has shape (2, 3), but must be (4, 3) to match q's heads");
  const std::string odd = ", but needs an odd number of columns, for the distances from -R to R";
  EXPECT_REFUSAL(with.relative_bias = view({4, 0}), "relative_bias has shape (4, 0)" + odd);
  EXPECT_REFUSAL(with.relative_bias = view({4, 32}), "relative_bias has shape (4, 32)" + odd);
  pass = Pass::backward;
  EXPECT_REFUSAL(with.d_relative_bias = view({4, 3}), "d_relative_bias is asked for, but there is no relative_bias");
  EXPECT_REFUSAL((with.relative_bias = view({4, 3}), with.d_relative_bias = view({4, 5})),
                 "d_relative_bias has shape (4, 5), but must be (4, 3) to match relative_bias");
  EXPECT_REFUSAL((with.relative_bias = view({4, 3}), with.d_relative_bias = view({4, 3}, bf16)),
                 "d_relative_bias is bf16, but must be f32");
  EXPECT_REFUSAL(with.relative_bias = with.d_relative_bias = view({4, 3}),
                 "d_relative_bias and relative_bias are the same memory, but an output needs its own");
}

TEST_F(Validation, OptionalOperands) {
  EXPECT_REFUSAL(with.q_lengths = view({3}, i32), "q_lengths has shape (3), but must be (2) to match the batch");
  EXPECT_REFUSAL(with.kv_lengths = view({2}, i64), "kv_lengths is i64, but must be i32");
  EXPECT_REFUSAL(with.q_offsets = view({2, 1}, i32), "q_offsets has shape (2, 1), but needs 1 axis: batch");
  EXPECT_REFUSAL(with.mask = view({5, 6}), "mask is f32, but must be bool");
  EXPECT_REFUSAL(with.mask = view({6, 5}, boolean),
                 "mask has shape (6, 5), which does not broadcast to (2, 4, 5, 6): batch, heads, queries, keys");
  EXPECT_REFUSAL(with.bias = view({2, 5, 6}),
                 "bias has shape (2, 5, 6), which does not broadcast to (2, 4, 5, 6): batch, heads, queries, keys");
  EXPECT_REFUSAL(with.bias = view({6}, bf16), "bias is bf16, but must be f32 or f16");
  EXPECT_REFUSAL(with.alibi_slopes = view({2}), "alibi_slopes has shape (2), but must be (4) to match q");
  EXPECT_REFUSAL(with.alibi_slopes = view({4, 2}), "alibi_slopes has shape (4, 2), but must be (2, 4) to match q");
  EXPECT_REFUSAL(with.sinks = view({2}), "sinks has shape (2), but must be (4) to match q's heads");
  EXPECT_REFUSAL(with.sinks = view({4}, bf16), "sinks is bf16, but must be f32");
  EXPECT_REFUSAL(with.seed = view({}, i32), "seed is i32, but must be i64");
  EXPECT_REFUSAL(with.seed = view({2}, i64), "seed has shape (2), but must be (1) to match a single number");
}

TEST_F(Validation, VarlenBatches) {
  EXPECT_REFUSAL(with.cu_seqlens_k = view({3}, i32), "cu_seqlens_k is given without cu_seqlens_q");
  EXPECT_REFUSAL(with.cu_seqlens_q = view({3}, i32),
                 "q has shape (2, 4, 5, 8), but needs 3 axes: total length, heads, head dim");
  EXPECT_REFUSAL((pack(), with.cu_seqlens_q = view({0}, i32)),
                 "cu_seqlens_q is empty, but needs one more entry than there are sequences");
  EXPECT_REFUSAL((pack(), with.cu_seqlens_q = view({3}, i64)), "cu_seqlens_q is i64, but must be i32");
  EXPECT_REFUSAL((pack(), with.cu_seqlens_k = view({4}, i32)),
                 "cu_seqlens_k has shape (4), but must be (3) to match cu_seqlens_q");
  EXPECT_REFUSAL((pack(), with.cu_seqlens_k = {}, with.k = with.v = view({3, 2, 6, 8})),
                 "k has batch 3, which differs from cu_seqlens_q's 2");
  EXPECT_REFUSAL((pack(), with.cu_seqlens_k = {}), "k has the 3 axes of a varlen batch, but cu_seqlens_k is missing");
  EXPECT_REFUSAL((pack(), with.lse = view({5, 4})), "lse has shape (5, 4), but must be (4, 5) to match q");
  EXPECT_REFUSAL((pack(), with.mask = view({6}, boolean)), "mask cannot be used with a varlen batch");
  EXPECT_REFUSAL((pack(), with.bias = view({6})), "bias cannot be used with a varlen batch");
}

TEST_F(Validation, Backward) {
  pass = Pass::backward;
  EXPECT_REFUSAL(with.lse = {}, "lse is missing");
  EXPECT_REFUSAL(with.d_out = {}, "d_out is missing");
  EXPECT_REFUSAL(with.dv = {}, "dv is missing");
  EXPECT_REFUSAL(with.k = with.v = view(k_shape, f16), "q is f32, but must be f16 in backward, as k is");
  EXPECT_REFUSAL(with.dq = view(q_shape, f16), "dq is f16, but must be f32");
  EXPECT_REFUSAL(with.dk = view(q_shape), "dk has shape (2, 4, 5, 8), but must be (2, 2, 6, 8) to match k");
  EXPECT_REFUSAL(with.d_lse = view({2, 4, 6}), "d_lse has shape (2, 4, 6), but must be (2, 4, 5) to match lse");
  EXPECT_REFUSAL(with.dv = with.dk, "dk and dv are the same memory, but an output needs its own");
  EXPECT_REFUSAL(with.dbias = view({6}), "dbias is asked for, but there is no bias");
  EXPECT_REFUSAL((with.bias = view({1, 6}), with.dbias = view({5, 6})),
                 "dbias has shape (5, 6), but must be (1, 6) to match bias");
  EXPECT_REFUSAL(with.dsinks = view({4}), "dsinks is asked for, but there are no sinks");
  EXPECT_REFUSAL(with.v = view(k_shape, f16), "v is f16, but must be f32 in backward, as k is");
  EXPECT_REFUSAL(with.bias = view({6}, f16), "bias is f16, but must be f32");
}

TEST_F(Validation, WhatServesForwardOnly) {
  pass = Pass::backward;
  EXPECT_REFUSAL(with.k = view(k_shape, e4m3), "k is e4m3, but a quantised operand serves forward only");
  EXPECT_REFUSAL((with.v = view({2, 2, 6, 18}, u8), options.v_format = Format::q4_0),
                 "v is q4_0, but a quantised operand serves forward only");
  EXPECT_REFUSAL(with.k_scales = view({2}), "k_scales is given, but k is f32, and only e4m3 has a scale");
  EXPECT_REFUSAL(with.key_indices = view({2, 2, 5, 3}, i32), "key_indices is given, but it serves forward only");
}

TEST_F(Validation, PageTables) {
  const auto pages = [&](const Shape& shape) {
    with.k = with.v = view(shape);
    with.page_table = view({2, 3}, i32);
  };
  EXPECT_REFUSAL(with.page_table = view({2, 3}, i64), "page_table is i64, but must be i32");
  EXPECT_REFUSAL(with.page_table = view({2}, i32), "page_table has shape (2), but needs 2 axes: batch, pages");
  EXPECT_REFUSAL(with.page_table = view({3, 3}, i32), "page_table has batch 3, which differs from q's 2");
  EXPECT_REFUSAL(with.page_table = view({2, 1 << 28}, i32),
                 "page_table has a key count of 1610612736, but the limit is 2^30 - 1");
  EXPECT_REFUSAL(pages({0, 2, 6, 8}), "k has no pages, but page_table lists some");
  EXPECT_REFUSAL(pages({4, 2, 0, 8}), "k has page size 0, but a page needs at least one row");
  EXPECT_REFUSAL((pages({4, 2, 6, 8}), with.mask = view({6}, boolean)),
                 "mask has shape (6), which does not broadcast to (2, 4, 5, 18): batch, heads, queries, keys");
  EXPECT_REFUSAL((pack(), with.page_table = view({2, 3}, i32)),
                 "page_table is given with cu_seqlens_k, but pages go with kv_lengths");
  pass = Pass::backward;
  EXPECT_REFUSAL(pages(k_shape), "page_table is given, but a paged cache serves forward only");
}

TEST_F(Validation, Options) {
  EXPECT_REFUSAL(options.layout = static_cast<Layout>(2), "layout is 2, which is not bhsd or bshd");
  EXPECT_REFUSAL(options.window.left = -1, "window left is -1, but must be 0 or more; omit it for no limit");
  EXPECT_REFUSAL(options.window.right = -2, "window right is -2, but must be 0 or more; omit it for no limit");
  EXPECT_REFUSAL((options.q_offset = 3, with.q_offsets = view({2}, i32)), "q_offset is 3, but q_offsets is given too");
  EXPECT_REFUSAL(options.scale = NAN, "scale is nan, but must be a finite f32");
  EXPECT_REFUSAL(options.scale = -1e39, "scale is -1e+39, but must be a finite f32");
  EXPECT_REFUSAL(options.softcap = -1, "softcap is -1, but must be a positive, finite f32");
  EXPECT_REFUSAL(options.softcap = INFINITY, "softcap is inf, but must be a positive, finite f32");
  EXPECT_REFUSAL(options.dropout = 1, "dropout is 1, outside [0, 1)");
  EXPECT_REFUSAL(options.dropout = -0.1, "dropout is -0.1, outside [0, 1)");
  EXPECT_REFUSAL(options.dropout = NAN, "dropout is nan, outside [0, 1)");
  EXPECT_REFUSAL(options.block_q = -1, "block_q is -1, but must be positive, or 0 for the default");
  EXPECT_REFUSAL(options.block_kv = -1, "block_kv is -1, but must be positive, or 0 for the default");
  EXPECT_REFUSAL(options.threads = -1, "threads is -1, but must be positive, or 0 for the default");
  EXPECT_REFUSAL(options.max_seqlen_q = -1, "max_seqlen_q is -1, but must be positive, or 0 for the default");
  EXPECT_REFUSAL(options.max_seqlen_k = -1, "max_seqlen_k is -1, but must be positive, or 0 for the default");
  EXPECT_TRUE(refusal_after([&] { options.kernel = "none"; }).starts_with("kernel is \"none\", but cpu has only "));
}

}  // namespace
}  // namespace anyattn::tests
