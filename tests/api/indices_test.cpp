// Tests the host's refusals of bad lengths, offsets, pages, key indices, blocks and slots, word for word. The
// conformance cases judge the GPUs.
#include <gtest/gtest.h>

#include <deque>

#include "tests/api/support.hpp"

namespace anyattn::tests {
namespace {

constexpr const char* kAccepted = "the call succeeded";

class Indices : public testing::Test {
 protected:
  View integers(const std::vector<int32_t>& values) {
    return {memory_.emplace_back(values).data(), DType::i32, {std::ssize(values)}};
  }

  View table(const std::vector<int32_t>& pages) { return {integers(pages).data(), DType::i32, {1, std::ssize(pages)}}; }

  // Stands for values that only a GPU can read.
  static View on_a_gpu(const View& view) { return {nullptr, view.dtype(), view.shape()}; }

  static std::string answer(const Shape& q, const Shape& k, Operands with, const Options& options = {}) {
    with.q = with.out = View(nullptr, DType::f32, q);
    with.k = with.v = View(nullptr, DType::f32, k);
    return refusal([&] { check_indices(Pass::forward, options, with); });
  }

  std::string answer_to_offsets(const std::vector<int32_t>& offsets) {
    return answer({12, 1, 8}, {12, 1, 8}, {.cu_seqlens_q = integers(offsets), .cu_seqlens_k = integers(offsets)});
  }

  // Returns the answer for one query over three pages of four keys.
  static std::string answer_to_pages(const Operands& with, const Options& options = {}) {
    return answer({1, 1, 1, 8}, {3, 1, 4, 8}, with, options);
  }

 private:
  std::deque<std::vector<int32_t>> memory_;
};

TEST_F(Indices, OffsetsMayStartLateAndEndEarly) {
  for (const std::vector<int32_t>& offsets : {std::vector{0, 5, 12}, {0, 0, 7}, {2, 7}, {0}}) {
    EXPECT_EQ(answer_to_offsets(offsets), kAccepted);
  }
}

TEST_F(Indices, BadOffsetsAreNamed) {
  EXPECT_EQ(answer_to_offsets({0, 7, 5}), "cu_seqlens_q[2] is 5, after 7, but offsets must not decrease");
  EXPECT_EQ(answer_to_offsets({0, 7, 13}), "cu_seqlens_q[2] is 13, but q has only 12 rows");
  EXPECT_EQ(answer_to_offsets({-1, 7}), "cu_seqlens_q[0] is -1, but must be 0 or more");
  EXPECT_EQ(
      answer_to_offsets({5, 7}),
      "cu_seqlens_q starts at 5 and sums to q's 12 rows, so it holds lengths; give their running sum, starting from 0");
}

TEST_F(Indices, BadLengthsAreNamed) {
  EXPECT_EQ(answer({2, 1, 3, 8}, {2, 1, 4, 8}, {.q_lengths = integers({3, 0}), .kv_lengths = integers({0, 4})}),
            kAccepted);
  EXPECT_EQ(answer({2, 1, 3, 8}, {2, 1, 4, 8}, {.q_lengths = integers({3, -1})}),
            "q_lengths[1] is -1, but must be from 0 to 3, which is all that q holds for that sequence");
  EXPECT_EQ(answer_to_pages({.kv_lengths = integers({9}), .page_table = table({0, 1})}),
            "kv_lengths[0] is 9, but must be from 0 to 8, which is all that page_table holds for that sequence");
}

TEST_F(Indices, AStartMayReachTheLengthButNotPassIt) {
  const auto answer_to_starts = [&](const std::vector<int32_t>& starts) {
    return answer({2, 1, 3, 8}, {2, 1, 4, 8}, {.kv_lengths = integers({4, 2}), .kv_starts = integers(starts)});
  };
  EXPECT_EQ(answer_to_starts({0, 2}), kAccepted);
  EXPECT_EQ(answer_to_starts({0, 3}), "kv_starts[1] is 3, but must be from 0 to the sequence's 2 keys");
  EXPECT_EQ(answer_to_starts({-1, 0}), "kv_starts[0] is -1, but must be from 0 to the sequence's 4 keys");
}

TEST_F(Indices, OnlyThePagesInUseMustBeGood) {
  EXPECT_EQ(answer_to_pages({.page_table = table({99, 0}), .kv_starts = integers({4})}), kAccepted);
  EXPECT_NE(answer_to_pages({.page_table = table({99, 0}), .kv_starts = integers({3})}), kAccepted);
  EXPECT_EQ(answer_to_pages({.page_table = table({99})}), "page_table[0][0] is 99, but k's pages are 0 to 2");
  const Operands freed{.kv_lengths = integers({7}), .page_table = table({-1, 2, 99})};
  EXPECT_EQ(answer_to_pages(freed, {.window = {.left = 2}}), kAccepted);
  EXPECT_EQ(answer_to_pages(freed, {.window = {.left = 3}}), "page_table[0][0] is -1, but k's pages are 0 to 2");
  EXPECT_EQ(answer_to_pages({.page_table = table({1, 3})}, {.causal = true, .q_offset = 3}), kAccepted);
}

TEST_F(Indices, AKeyIndexMustLieInItsSequence) {
  // Each of two queries lists two of at most four keys.
  const auto answer_to_lists = [&](const std::vector<int32_t>& lists, Operands with) {
    with.key_indices = View(integers(lists).data(), DType::i32, {1, 1, 2, 2});
    return answer({1, 1, 2, 8}, {1, 1, 4, 8}, with, {.causal = true});
  };
  EXPECT_EQ(answer_to_lists({3, -1, INT32_MIN, 0}, {}), kAccepted);
  EXPECT_EQ(answer_to_lists({0, 1, 2, 4}, {}), "key_indices holds 4 for query 1 of sequence 0, which has only 4 keys");
  EXPECT_EQ(answer_to_lists({0, 3, 1, 2}, {.kv_lengths = integers({3})}),
            "key_indices holds 3 for query 0 of sequence 0, which has only 3 keys");
  EXPECT_EQ(answer_to_lists({0, 1, 99, 99}, {.q_lengths = integers({1})}), kAccepted);
  EXPECT_EQ(answer_to_lists({0, 1, 99, 99}, {.q_lengths = on_a_gpu(integers({1}))}), kAccepted);
  EXPECT_NE(answer_to_lists({0, 1, 2, 4}, {.kv_lengths = on_a_gpu(integers({3}))}), kAccepted);
}

TEST_F(Indices, EveryBlockMustBeGoodEvenIfUnused) {
  const auto answer_to_blocks = [&](const std::vector<int32_t>& blocks, int64_t patterns) {
    Operands with{.kv_lengths = integers({1}), .block_mask = table(blocks)};
    if (patterns > 0) with.block_patterns = View(nullptr, DType::i32, {patterns, 64, 2});
    return answer({1, 1, 1, 8}, {1, 1, 130, 8}, with);
  };
  const std::string neither = ", but that is neither hidden (-1), visible (-2) nor one of the ";
  EXPECT_EQ(answer_to_blocks({-1, -2, 1}, 2), kAccepted);
  EXPECT_EQ(answer_to_blocks({-1, -2, 2}, 2), "block_mask holds 2 for block (0, 2)" + neither + "2 in block_patterns");
  EXPECT_EQ(answer_to_blocks({-1, -3, 0}, 2), "block_mask holds -3 for block (0, 1)" + neither + "2 in block_patterns");
  EXPECT_EQ(answer_to_blocks({0, -1, -1}, 0), "block_mask holds 0 for block (0, 0)" + neither + "0 in block_patterns");
}

TEST_F(Indices, WhatDependsOnAGpusValuesGoesUnchecked) {
  EXPECT_EQ(answer_to_pages({.kv_lengths = on_a_gpu(integers({0})), .page_table = table({0, -1})}), kAccepted);
  EXPECT_EQ(answer_to_pages({.page_table = table({-1, 0}), .kv_starts = on_a_gpu(integers({0}))}), kAccepted);
  EXPECT_NE(answer_to_pages({.kv_lengths = integers({9}), .page_table = on_a_gpu(table({0, 1}))}), kAccepted);
}

TEST_F(Indices, ASlotPastTheCacheIsNamed) {
  const auto answer_to_slots = [&](const std::vector<int32_t>& slots) {
    return refusal([&] {
      check_slots(View(nullptr, DType::f32, {3, 1, 4, 8}), {}, View(nullptr, DType::f32, {2, 1, 8}), {},
                  integers(slots));
    });
  };
  EXPECT_EQ(answer_to_slots({-1, 11}), kAccepted);
  EXPECT_EQ(answer_to_slots({0, 12}), "slots holds 12, but k_cache has only 12 slots");
}

}  // namespace
}  // namespace anyattn::tests
