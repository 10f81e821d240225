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

int64_t packed_elements = 0;

Panel count_packing(const Matrix& source, int64_t rows, std::byte* buffer) {
  packed_elements += int64_t{source.rows} * source.columns;
  return kBaselineRoutines.gemm.pack_kv(source, rows, buffer);
}

int64_t tested_scores = 0;

void count_bias(Tile scores, float factor, const Matrix& bias) {
  tested_scores += int64_t{bias.rows} * bias.columns;
  kBaselineRoutines.add_bias(scores, factor, bias);
}

void count_mask(float* scores, int count, const uint8_t* mask, int64_t stride) {
  tested_scores += count;
  kBaselineRoutines.apply_mask(scores, count, mask, stride);
}

void count_bits(Tile scores, int rows, int count, const uint64_t* bits) {
  tested_scores += int64_t{rows} * count;
  kBaselineRoutines.apply_bits(scores, rows, count, bits);
}

// Runs one head of zeros on one thread.
class Head : public DenseOperands {
 public:
  explicit Head(int rows) : length(rows) {
    using enum Operand;
    for (const Operand operand : {q, k, v, out, d_out, dq, dk, dv}) fill(operand, {1, 1, length, kDim}, 0);
    fill(lse, {1, 1, length}, 0);
  }

  // Counts the pairs that the pass multiplies in packed panels: all of them, or those of one fixed share.
  double pairs(core::Pass pass, int share = 0, int shares = 0) {
    const core::Problem problem = core::Problem::validated(pass, options, operands());
    Routines counting = kBaselineRoutines;
    counting.gemm.multiply = count_gemm;
    counting.decode_qk = count_decode_qk;
    counting.gemm.pack_kv = count_packing;
    counting.add_bias = count_bias;
    counting.apply_mask = count_mask;
    counting.apply_bits = count_bits;
    const Config config = choose_config(problem, counting, std::max(shares, 1));
    const bool forward = pass == core::Pass::forward;
    const auto prepared = forward ? prepare_forward(config) : prepare_backward(config);
    std::vector<std::byte> workspace(prepared->workspace_bytes);
    multiply_adds = decode_multiply_adds = packed_elements = tested_scores = 0;
    prepared->run(buffers(), {.workspace = {workspace.data()}, .thread_index = share, .thread_count = shares});
    return static_cast<double>(multiply_adds) / kDim / (forward ? 2 : 5);
  }

  // Gives each row the one range that `keys_of` says, and counts the visible pairs.
  double set_ranges(const std::function<Range(int)>& keys_of) {
    std::vector<Range> ranges(length);
    double visible = 0;
    for (int row = 0; row < length; ++row) {
      ranges[row] = overlap(keys_of(row), {0, length});
      visible += length_of(ranges[row]);
    }
    set(Operand::key_ranges, ANYATTN_I32, {length, 2}, ranges);
    return visible;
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

TEST(Work, IsLinearWithDocumentsAsKeyRanges) {
  constexpr int kUneven = 555;
  expect_linear_work([](Head& head) {
    return head.set_ranges([&](int row) { return block_of(row / kUneven, kUneven, head.length); });
  });
}

// Every block of keys has hidden tiles between visible ones, and no two neighbouring rows of tiles agree.
TEST(Work, FollowsEachTileOfABlockMask) {
  constexpr int kTiles = 12;
  Head head(kTiles * rules::kMaskBlock);
  std::vector<int> entries(size_t{kTiles} * kTiles);
  for (int index = 0; index < kTiles * kTiles; ++index)
    entries[index] = (index / kTiles + index) % 2 == 0 ? rules::kBlockVisible : rules::kBlockHidden;
  head.set(Operand::block_mask, ANYATTN_I32, {kTiles, kTiles}, entries);
  for (const core::Pass pass : {core::Pass::forward, core::Pass::backward}) {
    EXPECT_EQ(head.pairs(pass), head.length * head.length / 2);
    EXPECT_EQ(tested_scores, 0);
  }
}

TEST(Work, PacksNoBlockThatIsHidden) {
  Head head(1024);
  head.options.block_kv = 128;
  head.set_ranges([](int /*row*/) { return Range{300, 350}; });
  head.pairs(core::Pass::forward);
  EXPECT_EQ(packed_elements, 2 * 128 * kDim);
  head.pairs(core::Pass::backward);
  EXPECT_EQ(packed_elements, 3 * 128 * kDim);
}

// The bias is like llama.cpp's, which states causality for several heads in f16.
TEST(Work, TestsScoresOnlyNearTheEdgeOfAMask) {
  constexpr int kLength = 1024;
  constexpr int kHeads = 4;
  std::vector<uint8_t> mask(size_t{kLength} * kLength);
  std::vector<uint16_t> bias(mask.size());
  for (int index = 0; index < kLength * kLength; ++index) {
    mask[index] = index % kLength <= index / kLength ? 1 : 0;
    bias[index] = mask[index] == 0 ? 0xfc00 : 0;
  }
  for (const Operand operand : {Operand::mask, Operand::bias, Operand::key_ranges}) {
    Head head(kLength);
    for (const Operand each : {Operand::q, Operand::out}) head.fill(each, {1, kHeads, kLength, kDim}, 0);
    head.fill(Operand::lse, {1, kHeads, kLength}, 0);
    head.options.block_kv = 128;
    if (operand == Operand::mask) head.set(operand, ANYATTN_BOOL, {kLength, kLength}, mask);
    if (operand == Operand::bias) head.set(operand, ANYATTN_F16, {kLength, kLength}, bias);
    if (operand == Operand::key_ranges) head.set_ranges([](int row) { return Range{0, row + 1}; });
    head.pairs(core::Pass::forward);
    EXPECT_GT(tested_scores, 0);
    EXPECT_LE(tested_scores, kHeads * kLength * 128) << core::traits_of(operand).name;
  }
}

// The first quarter of the rows sees nearly all that is visible.
TEST(Work, OfFixedSharesIsEvenUnderAnUnevenMask) {
  Head head(4096);
  head.options.block_q = 96;
  const double visible = head.set_ranges([](int row) { return row < 1024 ? Range{0, 4096} : Range{0, 64}; });
  for (const int share : {0, 1}) EXPECT_NEAR(head.pairs(core::Pass::forward, share, 2) / visible, 0.5, 0.1);
}

TEST(Work, OfTheRelativeBiasGradientNeedsNoSweepOfItsOwn) {
  Head head(kDocument);
  for (const Operand operand : {Operand::relative_bias, Operand::d_relative_bias}) head.fill(operand, {1, 9}, 0);
  EXPECT_EQ(head.pairs(core::Pass::backward), kDocument * kDocument);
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
