// Each instruction set's vector forms must agree with the scalar rules that the other back ends compile.
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <vector>

#include "cpu/float_mode.hpp"
#include "cpu/scores.hpp"
#include "cpu/split_kv.hpp"
#include "cpu/targets.hpp"
#include "rules/score.h"
#include "rules/softmax.h"
#include "tests/cpu/dense_operands.hpp"
#include "tests/cpu/target_names.hpp"

namespace anyattn::cpu {
namespace {

constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

// Neither count fills a whole number of vectors.
constexpr int kRows = 19;
constexpr int kKeys = 37;

// Gives numbers from -1 to 1 without any pattern.
float noise(int index) { return static_cast<float>(std::sin(1.0 * index * index)); }

// Numbers must agree to some units in the last place of `size`. Infinities and NaNs must match.
testing::AssertionResult agree(float vector, float scalar, float size) {
  const bool is_near = std::isfinite(scalar) && std::abs(vector - scalar) <= 0x1p-19F * size;
  if (is_near || vector == scalar || (std::isnan(vector) && std::isnan(scalar))) return testing::AssertionSuccess();
  return testing::AssertionFailure() << "the vector form gives " << vector << ", and the rule gives " << scalar;
}

class VectorForms : public testing::TestWithParam<Target> {
 protected:
  static const Routines& routines() { return *GetParam().routines; }

  // Makes one head's forward problem, with head dims of 1.
  core::Problem problem_of(const anyattn_options& options, int keys) {
    for (const Operand operand : {Operand::q, Operand::out}) given.fill(operand, {1, 1, kRows, 1}, 0);
    for (const Operand operand : {Operand::k, Operand::v}) given.fill(operand, {1, 1, keys, 1}, 0);
    return core::Problem::validated(core::Pass::forward, options, given.operands());
  }

  // Gives a softmax whose rows have these states, and an O of 1.
  OnlineSoftmax softmax_with(const std::vector<rules::SoftmaxState>& states) {
    const OnlineSoftmax softmax = arena.softmax(static_cast<int>(states.size()), problem_of({}, 1));
    for (int row = 0; row < std::ssize(states); ++row) {
      softmax.max[row] = states[row].max;
      softmax.sum[row] = states[row].sum;
      *softmax.o.row(row) = 1;
    }
    return softmax;
  }

  void expect_modified_scores(float softcap, bool has_bias, float slope, int radius, int offset);

  DenseOperands given;
  std::vector<std::byte> memory = std::vector<std::byte>(1 << 20);
  Arena arena{memory.data()};

 private:
  FloatMode mode_;
};

// A negative radius leaves out the relative bias.
void VectorForms::expect_modified_scores(float softcap, bool has_bias, float slope, int radius, int offset) {
  anyattn_options options{};
  options.has_scale = 1;
  options.scale = 0.3;
  options.softcap = softcap;
  options.has_q_offset = 1;
  options.q_offset = offset;
  given = {};
  std::vector<float> bias(size_t{kRows} * kKeys);
  if (has_bias) {
    for (int index = 0; index < kRows * kKeys; ++index) bias[index] = index % 11 == 0 ? kHidden : 3 * noise(index + 7);
    given.set(Operand::bias, ANYATTN_F32, {kRows, kKeys}, bias);
  }
  if (radius >= 0) {
    std::vector<float> relative(2 * radius + 1);
    for (int column = 0; column <= 2 * radius; ++column) relative[column] = column == 2 ? kHidden : noise(column + 3);
    given.set(Operand::relative_bias, ANYATTN_F32, {1, 2 * radius + 1}, relative);
    for (int index = 0; index < kRows * kKeys; ++index)
      bias[index] += relative[rules::relative_column(radius, offset, index / kKeys, index % kKeys)];
  }
  if (slope != 0) given.fill(Operand::alibi_slopes, {1}, slope);
  const core::Problem problem = problem_of(options, kKeys);
  const Call call({problem, routines(), 1, 32, 64}, given.buffers());
  const GqaGroup group = call.single_head(call.sequence_at(0), 0);
  std::array<Query, kRows> queries{};
  const TileInfo tile{group, group.list({0, kRows}, queries.data()), {0, kKeys}, {0, kKeys}};

  const auto product_of = [&](int index) { return index == 5 && bias[index] != kHidden ? kNan : 20 * noise(index); };
  const Scores scores(call, kRows, arena);
  const Tile ds = arena.tile(kRows, kKeys);
  for (int index = 0; index < kRows * kKeys; ++index) {
    scores.products().row(index / kKeys)[index % kKeys] = product_of(index);
    ds.row(index / kKeys)[index % kKeys] = 1;
  }
  const ScoreTile s = scores.modify(tile);
  scores.modify_backward(tile, ds);

  for (int index = 0; index < kRows * kKeys; ++index) {
    const int row = index / kKeys;
    const int key = index % kKeys;
    const float scaled = product_of(index) * (softcap != 0 ? problem.softcap_factor : problem.scale);
    const rules::Score score = rules::modified_score({softcap, slope, offset}, scaled, bias[index], row, key);
    ASSERT_TRUE(agree(s.values.row(row)[key] * s.softmax_scale, score.value, 1 + std::abs(score.value))) << index;
    ASSERT_TRUE(agree(ds.row(row)[key], score.derivative, 1)) << index;
  }
}

TEST_P(VectorForms, ModifyScoresAsModifiedScoreDoes) {
  for (const float softcap : {0.0F, 2.5F}) {
    for (const bool has_bias : {false, true}) {
      for (const float slope : {0.0F, 0.125F}) {
        SCOPED_TRACE(testing::Message() << "softcap " << softcap << ", bias " << has_bias << ", slope " << slope);
        for (const int radius : {-1, 4}) expect_modified_scores(softcap, has_bias, slope, radius, kKeys - kRows);
      }
    }
  }
}

// The table lies wholly inside the tile, reaches past either end of it or both, or misses it.
TEST_P(VectorForms, AddTheRelativeBiasAsRelativeColumnPicksIt) {
  for (const int radius : {0, 1, 7, 100}) {
    for (const int offset : {INT32_MIN, -120, -kRows - 6, -kRows, 0, 30, kKeys + 5, 130, INT32_MAX}) {
      SCOPED_TRACE(testing::Message() << "radius " << radius << ", offset " << offset);
      expect_modified_scores(0, false, 0, radius, offset);
    }
  }
}

// A step of the online softmax is a merge with the state {score, 1} of each of the tile's keys.
TEST_P(VectorForms, AdvanceTheOnlineSoftmaxAsMergeSoftmaxDoes) {
  constexpr float kScale = 0.5F;
  std::vector<rules::SoftmaxState> states(kRows);
  const Tile s = arena.tile(kRows, kKeys);
  for (int row = 0; row < kRows; ++row) {
    states[row] = row % 3 == 0 ? rules::SoftmaxState{kHidden, 0} : rules::SoftmaxState{8 * noise(row), 2.5F};
    std::fill_n(s.row(row), s.stride, kHidden);
    for (int key = 0; key < kKeys && row % 4 != 0; ++key) s.row(row)[key] = 4 * noise(row * kKeys + key);
  }
  s.row(1)[kKeys - 1] = kNan;
  const OnlineSoftmax softmax = softmax_with(states);

  std::vector<rules::SoftmaxMerge> expected;
  for (int row = 0; row < kRows; ++row) {
    rules::SoftmaxState tile{kHidden, 0};
    for (int key = 0; key < kKeys; ++key) tile = rules::merge_softmax(tile, {s.row(row)[key] * kScale, 1}).state;
    expected.push_back(rules::merge_softmax({states[row].max * kScale, states[row].sum}, tile));
  }
  routines().online_softmax({s, kRows, kKeys, kScale}, softmax);

  for (int row = 0; row < kRows; ++row) {
    const auto& [state, a_factor, b_factor] = expected[row];
    EXPECT_TRUE(agree(softmax.sum[row], state.sum, state.sum)) << row;
    // The sum carries a NaN, and the rest of that row no longer matters.
    if (std::isnan(state.sum)) continue;
    EXPECT_EQ(softmax.max[row] * kScale, state.max) << row;
    EXPECT_TRUE(agree(*softmax.o.row(row), a_factor, a_factor)) << row;
  }
}

TEST_P(VectorForms, FinishAsFinishSoftmaxDoes) {
  constexpr float kScale = 0.5F;
  const std::vector<rules::SoftmaxState> states = {{kHidden, 0}, {kHidden, kNan}, {1, kNan},      {0, 1},
                                                   {-7, 30.5F},  {5, 1.25F},      {-3e38F, 1000}, {2e6F, 3}};
  for (const float sink : {kHidden, -4.0F, 3.0F, 200.0F, kNan}) {
    const OnlineSoftmax softmax = softmax_with(states);
    std::vector<float> lse(kCacheLineFloats, sink);
    routines().finish_softmax(softmax, static_cast<int>(states.size()), kScale, lse.data());
    for (int row = 0; row < std::ssize(states); ++row) {
      const rules::SoftmaxResult result = rules::finish_softmax({states[row].max * kScale, states[row].sum}, sink);
      EXPECT_TRUE(agree(softmax.sum[row], result.factor, result.factor)) << "row " << row << ", sink " << sink;
      EXPECT_TRUE(agree(lse[row], result.lse, 1 + std::abs(result.lse))) << "row " << row << ", sink " << sink;
    }
  }
}

// Multiplying these maxima by the scale before subtracting them would put errors of a tenth into the factors.
TEST_P(VectorForms, MergeSplitsExactlyBesideAHugeMaxAndKeepNan) {
  constexpr float kScale = 0.3F;
  const core::Problem problem = problem_of({}, 2 * SplitKv::kFewestKeys);
  const Config config{problem, routines(), 2, 32, 64};
  const SplitKv split_kv(config, arena);
  const std::vector<std::vector<rules::SoftmaxState>> splits = {
      {{1e7F, 2}, {kHidden, 0}, {kHidden, 0}, {kHidden, kNan}}, {{1e7F + 1, 3}, {-5, 4}, {kHidden, 0}, {1, 1}}};
  for (int index = 0; index < 2; ++index) {
    const OnlineSoftmax part = split_kv.softmax_of(index);
    for (int row = 0; row < 4; ++row) {
      part.max[row] = splits[index][row].max;
      part.sum[row] = splits[index][row].sum;
      *part.o.row(row) = part.max[row] == kHidden ? kNan : 10;
    }
  }
  const OnlineSoftmax whole = arena.softmax(4, problem);
  split_kv.merge({0, 2}, 4, kScale, whole);

  EXPECT_EQ(std::vector(whole.max, whole.max + 3), (std::vector{1e7F + 1, -5.0F, kHidden}));
  EXPECT_FLOAT_EQ(whole.sum[0], 2 * std::exp(-kScale) + 3);
  EXPECT_FLOAT_EQ(*whole.o.row(0), 10 * std::exp(-kScale) + 10);
  EXPECT_EQ(whole.sum[1], 4);
  EXPECT_EQ(*whole.o.row(1), 10);
  EXPECT_EQ(whole.sum[2], 0);
  EXPECT_TRUE(std::isnan(whole.sum[3]));
}

INSTANTIATE_TEST_SUITE_P(Cpu, VectorForms, testing::ValuesIn(supported_targets()), name_for_test);

}  // namespace
}  // namespace anyattn::cpu
