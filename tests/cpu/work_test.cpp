// The work of the GEMMs follows the visible pairs, however long the sequence. It is counted, since a test cannot trust
// a clock.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <functional>
#include <vector>

#include "cpu/executable.hpp"
#include "cpu/targets.hpp"
#include "tests/cpu/dense_operands.hpp"

namespace anyattn::cpu {
namespace {

constexpr int64_t kDim = 16;
constexpr int kDocument = 384;
// This allows for the hidden pairs that lie in a tile with visible ones.
constexpr double kEdges = 1.2;

int64_t multiply_adds = 0;

void count_gemm(const Gemm& gemm) {
  multiply_adds += int64_t{gemm.shape.rows} * gemm.shape.columns * gemm.shape.depth;
  kBaselineRoutines.gemm.multiply(gemm);
}

int64_t decode_multiply_adds = 0;

void count_decode_qk(const DecodeGemm& gemm) {
  decode_multiply_adds += int64_t{gemm.queries} * gemm.b.count * gemm.b.columns;
  kBaselineRoutines.decode_qk(gemm);
}

// Runs one head of zeros on one thread.
class Head : public DenseOperands {
 public:
  explicit Head(int rows) : length(rows) {
    using enum Operand;
    for (const Operand operand : {q, k, v, out, d_out, dq, dk, dv}) fill(operand, {1, 1, length, kDim}, 0);
    fill(lse, {1, 1, length}, 0);
  }

  // Counts the pairs that the pass multiplies in packed panels.
  double pairs(core::Pass pass) {
    const core::Problem problem = core::Problem::validated(pass, options, operands());
    Routines counting = kBaselineRoutines;
    counting.gemm.multiply = count_gemm;
    counting.decode_qk = count_decode_qk;
    const Config config = choose_config(problem, counting, 1);
    const bool forward = pass == core::Pass::forward;
    const auto prepared = forward ? prepare_forward(config) : prepare_backward(config);
    std::vector<std::byte> workspace(prepared->workspace_bytes);
    multiply_adds = decode_multiply_adds = 0;
    prepared->run(buffers(), {.workspace = {workspace.data()}});
    return static_cast<double>(multiply_adds) / kDim / (forward ? 2 : 5);
  }

  const int length;
  anyattn_options options{};
};

// `hide` sets an option, and gives the pairs that it leaves visible.
void expect_work_to_follow(int length, const std::function<double(Head&)>& hide) {
  Head head(length);
  const double visible = hide(head);
  for (const core::Pass pass : {core::Pass::forward, core::Pass::backward}) {
    const double multiplied = head.pairs(pass);
    EXPECT_GE(multiplied, visible) << length;
    EXPECT_LE(multiplied, kEdges * visible) << length;
  }
}

void expect_linear_work(const std::function<double(Head&)>& hide) {
  for (const int length : {2 * kDocument, 20 * kDocument}) expect_work_to_follow(length, hide);
}

TEST(Work, StopsAtTheCausalDiagonal) {
  expect_work_to_follow(1000, [](Head& head) {
    head.options.causal = 1;
    return head.length * (head.length + 1) / 2;
  });
}

TEST(Work, IsLinearWithAWindow) {
  expect_linear_work([](Head& head) {
    head.options.causal = head.options.has_window_left = 1;
    head.options.window_left = kDocument - 1;
    return head.length * kDocument - kDocument * (kDocument - 1) / 2;
  });
}

TEST(Work, IsLinearInACacheThatIsMostlyEmpty) {
  expect_linear_work([](Head& head) {
    head.set(Operand::kv_lengths, ANYATTN_I32, {1}, std::vector{100});
    return head.length * 100;
  });
}

TEST(Work, IsLinearWithPaddingAtMinusInfinity) {
  expect_linear_work([](Head& head) {
    std::vector<float> bias(head.length, -INFINITY);
    std::fill_n(bias.end() - 200, 200, 0.0F);
    head.set(Operand::bias, ANYATTN_F32, {head.length}, bias);
    return head.length * 200;
  });
}

TEST(Work, IsLinearWithADocumentMask) {
  expect_linear_work([](Head& head) {
    std::vector<uint8_t> mask(head.length * head.length);
    for (int row = 0; row < head.length; ++row) {
      std::fill_n(&mask[row * head.length + row / kDocument * kDocument], kDocument, uint8_t{1});
    }
    head.set(Operand::mask, ANYATTN_BOOL, {head.length, head.length}, mask);
    return head.length * kDocument;
  });
}

TEST(Work, OfABiasGradientNeedsNoSweepOfItsOwnUnlessTheBiasBroadcastsOverRows) {
  for (const int rows : {kDocument, 1}) {
    Head head(kDocument);
    for (const Operand operand : {Operand::bias, Operand::dbias}) head.fill(operand, {rows, kDocument}, 0);
    EXPECT_DOUBLE_EQ(head.pairs(core::Pass::backward), kDocument * kDocument * (rows == 1 ? 7 : 5) / 5.0);
  }
}

TEST(Work, FollowsTheKeysThatARowListsAndSees) {
  constexpr int kListed = 4;
  for (const bool packs : {false, true}) {
    Head head(20 * kDocument);
    std::vector<int> indices;
    for (int row = 0; row < head.length; ++row) {
      indices.insert(indices.end(), {row, -1, row + 1 < head.length ? row + 1 : -1, row > 0 ? 0 : -1});
    }
    head.set(Operand::key_indices, ANYATTN_I32, {1, 1, head.length, kListed}, indices);
    head.options.causal = 1;
    head.options.batch_invariant = packs ? 1 : 0;
    const double packed = head.pairs(core::Pass::forward);
    EXPECT_EQ(packs ? packed : 1.0 * decode_multiply_adds / kDim, 2 * head.length - 1);
  }
}

// There is no max_seqlen_q, so only the offsets say that all but the first sequence are decoding.
TEST(Work, OfAMixedBatchFollowsEachSequence) {
  constexpr int kSequences = 9;
  constexpr int kRows = kDocument + kSequences - 1;
  Head head(kRows);
  for (const Operand operand : {Operand::q, Operand::out}) head.fill(operand, {kRows, 1, kDim}, 0);
  for (const Operand operand : {Operand::k, Operand::v}) head.fill(operand, {kSequences, 1, 1000, kDim}, 0);
  head.fill(Operand::lse, {1, kRows}, 0);
  std::vector<int> offsets{0};
  std::vector<int> lengths{500};
  for (int row = kDocument; row <= kRows; ++row) offsets.push_back(row);
  lengths.resize(kSequences, 900);
  head.set(Operand::cu_seqlens_q, ANYATTN_I32, {kSequences + 1}, offsets);
  head.set(Operand::kv_lengths, ANYATTN_I32, {kSequences}, lengths);
  EXPECT_EQ(head.pairs(core::Pass::forward), kDocument * 500);
  EXPECT_EQ(decode_multiply_adds / kDim, (kSequences - 1) * 900);
}

}  // namespace
}  // namespace anyattn::cpu
