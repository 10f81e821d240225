#include "testkit/reference.hpp"

#include <gtest/gtest.h>

#include <cmath>
#include <limits>

#include "testkit/cases/list.hpp"
#include "testkit/compare.hpp"
#include "testkit/random.hpp"

namespace anyattn::testkit {
namespace {

double value_at(const Expected& expected, const Index& index) { return expected.rows[index].at(index[3]).value; }

Reference forward_of(const std::string& case_name) {
  for (const Case& spec : all_cases()) {
    if (spec.name == case_name) return reference(inputs_of(spec), Pass::forward);
  }
  throw std::invalid_argument("there is no case " + case_name);
}

// Returns the scalar whose gradients backward gives.
double loss(const Inputs& inputs) {
  const Reference results = reference(inputs, Pass::forward);
  double sum = 0;
  for (int64_t number = 0; number < row_count(results.out.extents); ++number) {
    Index index = row_start(results.out.extents, number);
    const double lse = value_at(results.lse, index);
    if (inputs.d_lse && std::isfinite(lse)) sum += inputs.d_lse[index] * lse;
    for (; index[3] < results.out.extents[3]; ++index[3]) sum += inputs.d_out[index] * value_at(results.out, index);
  }
  return sum;
}

void expect_gradient(Inputs inputs, Array<float> Inputs::* operand, const Expected& gradient) {
  constexpr float kStep = 0x1p-12F;
  const Index extents = (inputs.*operand).extents();
  for (int64_t number = 0; number < row_count(extents); ++number) {
    for (Index index = row_start(extents, number); index[3] < extents[3]; ++index[3]) {
      float& element = (inputs.*operand)[index];
      const float centre = element;
      const double above = element = centre + kStep;
      const double loss_above = loss(inputs);
      const double below = element = centre - kStep;
      ASSERT_NEAR((loss_above - loss(inputs)) / (above - below), value_at(gradient, index), 1e-6) << "row " << number;
      element = centre;
    }
  }
}

void expect_gradients(const Case& spec) {
  const Inputs inputs = inputs_of(spec);
  const Reference results = reference(inputs, Pass::backward);
  expect_gradient(inputs, &Inputs::q, results.dq);
  expect_gradient(inputs, &Inputs::k, results.dk);
  expect_gradient(inputs, &Inputs::v, results.dv);
  expect_gradient(inputs, &Inputs::bias, results.dbias);
  expect_gradient(inputs, &Inputs::sinks, results.dsinks);
  expect_gradient(inputs, &Inputs::relative_bias, results.d_relative_bias);
}

constexpr Sizes kSmall{.batch = 2, .heads = 4, .q_len = 5, .kv_len = 6, .head_dim = 3, .kv_heads = 2, .value_dim = 2};

TEST(ReferenceGradients, Plain) { expect_gradients({.name = "", .sizes = kSmall}); }

TEST(ReferenceGradients, AcrossTiles) {
  expect_gradients({.name = "", .sizes = {1, 1, 66, 67, 1}, .options = {.causal = true}});
}

TEST(ReferenceGradients, WithEveryOption) {
  Case spec = with_score_options({.name = "",
                                  .sizes = kSmall,
                                  .options = {.window = {3, 1}, .scale = -0.7},
                                  .lengths = {.q_lengths = {5, 3}, .kv_lengths = {4, 6}, .q_offsets = {-2, 2}}});
  spec.options.softcap = 1.5;
  spec.relative = RelativeBias{.radius = 2};
  for (const AxisSet axes : {kAllAxes, kHeads | kColumns, kBatch | kRows}) {
    spec.bias->axes = axes;
    expect_gradients(spec);
  }
}

TEST(ReferenceGradients, Varlen) {
  const Case spec{.name = "", .sizes = kSmall, .relative = RelativeBias{.radius = 1}};
  expect_gradients(with_score_options(varlen(spec, {2, 0, 3}, {4, 2, 1})));
}

TEST(ReferenceValues, FollowTheDefinitionForOneRow) {
  Inputs inputs;
  inputs.options = {.q_offset = 3, .scale = 0.5, .softcap = 2};
  inputs.q = Array<float>({1, 1, 1, 1}, 3);
  inputs.k = inputs.v = inputs.bias = Array<float>({1, 1, 2, 1}, 1);
  inputs.k[{0, 0, 1, 0}] = -2;
  inputs.v[{0, 0, 1, 0}] = 10;
  inputs.alibi_slopes = Array<float>({1, 1, 1, 1}, 0.25);
  inputs.sinks = Array<float>({1, 1, 1, 1}, -1);
  const double first = std::exp(2 * std::tanh(0.75) + 1 - 0.75);
  const double second = std::exp(2 * std::tanh(-1.5) + 1 - 0.5);
  const double sum = first + second + std::exp(-1.0);
  const Reference results = reference(inputs, Pass::forward);
  EXPECT_NEAR(value_at(results.out, {}), (first + 10 * second) / sum, 1e-14);
  EXPECT_NEAR(value_at(results.lse, {}), std::log(sum), 1e-14);
}

TEST(ReferenceValues, TheRelativeBiasGoesByTheClampedDistanceAhead) {
  Inputs inputs;
  inputs.options = {.q_offset = 1};
  inputs.q = Array<float>({1, 1, 1, 1});
  inputs.k = inputs.v = Array<float>({1, 1, 4, 1});
  inputs.relative_bias = Array<float>({1, 1, 1, 3});
  std::ranges::copy(std::array{-kInfinity, 1.0F, 2.0F}, inputs.relative_bias.values().begin());
  EXPECT_NEAR(value_at(reference(inputs, Pass::forward).lse, {}), std::log(std::exp(1) + 2 * std::exp(2)), 1e-14);
}

TEST(ReferenceValues, RangesAndBlocksShowTheKeysThatTheyName) {
  Inputs inputs;
  inputs.q = Array<float>({1, 1, 66, 1});
  inputs.k = Array<float>({1, 1, 130, 1});
  const auto keys_seen = [&] {
    std::vector<int> keys;
    for (int key = 0; key < 130; ++key) {
      if (is_visible(inputs, sequences_of(inputs).front(), 0, 65, key)) keys.push_back(key);
    }
    return keys;
  };
  inputs.block_mask = Array<int32_t>({1, 1, 2, 3}, -1);
  inputs.block_mask[{0, 0, 1, 1}] = 1;
  inputs.block_mask[{0, 0, 1, 2}] = -2;
  inputs.block_patterns = Array<int32_t>({2, 1, 64, 2});
  inputs.block_patterns[{1, 0, 1, 0}] = 0b110;
  inputs.block_patterns[{1, 0, 1, 1}] = kLeast;
  EXPECT_EQ(keys_seen(), (std::vector{65, 66, 127, 128, 129}));
  inputs.key_ranges = Array<int32_t>({1, 1, 1, 4});
  std::ranges::copy(std::array{128, kMost, -5, 66}, inputs.key_ranges.values().begin());
  EXPECT_EQ(keys_seen(), (std::vector{65, 128, 129}));
}

TEST(ReferenceValues, TheFirstCausalRowIsTheFirstValue) {
  const Reference results = forward_of("founding/sawtooth/f32");
  for (int column = 0; column < 5; ++column) EXPECT_NEAR(value_at(results.out, {0, 0, 0, column}), column * 0.01, 1e-8);
}

TEST(ReferenceValues, AWindowIncludesBothEnds) {
  const Reference results = forward_of("fault/window-convention/f32");
  for (int key = 0; key < 8; ++key) {
    EXPECT_NEAR(value_at(results.out, {0, 0, 5, key}), key >= 3 && key <= 5 ? 1.0 / 3 : 0, 1e-15);
  }
}

TEST(ReferenceValues, ARowWithoutKeysIsZero) {
  const Reference results = forward_of("fault/empty-softmax/f32");
  EXPECT_EQ(value_at(results.out, {0, 0, 4, 0}), 0);
  EXPECT_EQ(value_at(results.lse, {0, 0, 4, 0}), -kInfinity);
}

TEST(ReferenceValues, TheLowestBiasHidesNothing) {
  const Inputs inputs = inputs_of({.name = "", .sizes = {1, 1, 1, 2, 1}, .bias = Bias{.value_at = [](const Index&) {
                                                                           return std::numeric_limits<float>::lowest();
                                                                         }}});
  const double mean = (double{inputs.v.values()[0]} + inputs.v.values()[1]) / 2;
  EXPECT_NEAR(value_at(reference(inputs, Pass::forward).out, {}), mean, 1e-15);
}

TEST(Allowance, OfASingleTermIsThreeTimesItsError) {
  for (const auto& [dtype, rounding] : {std::pair{DType::f32, 0x1p-16}, {DType::bf16, 0x1p-7}}) {
    Inputs inputs;
    inputs.dtype = dtype;
    inputs.q = inputs.k = inputs.v = Array<float>({1, 1, 1, 1}, 2);
    const Reference results = reference(inputs, Pass::forward);
    const double row_error = rounding + 0x1p-20 * (4 + 4);
    EXPECT_DOUBLE_EQ(results.lse.rows[{}][0].allowance, row_error);
    EXPECT_DOUBLE_EQ(results.out.rows[{}][0].allowance, 3 * row_error * 2);
  }
}

TEST(Sample, HoldsSomeRowsOfTheWhole) {
  const Inputs inputs = inputs_of({.name = "", .sizes = {3, 2, 100, 70, 8}});
  const Reference whole = reference(inputs, Pass::backward);
  const Reference rows = reference(inputs, Pass::backward, {.groups = 2, .rows = 5});
  const Reference groups = reference(inputs, Pass::backward, {.groups = 2});
  const Index last{2, 1, 99, 7};
  const Index last_key{2, 1, 69, 7};
  EXPECT_DOUBLE_EQ(value_at(rows.dq, last), value_at(whole.dq, last));
  EXPECT_NEAR(value_at(groups.dk, last_key), value_at(whole.dk, last_key), 1e-14);
  EXPECT_EQ(compare(rows.out, inputs.q.values()).checked, 2 * 5 * 8);
  EXPECT_EQ(compare(rows.dk, inputs.k.values()).checked, 0);
  EXPECT_EQ(compare(groups.dk, inputs.k.values()).checked, 2 * 70 * 8);
}

TEST(Compare, JudgesEachElementAndSpansTheWrongOnes) {
  Expected expected{{1, 1, 2, 3}, Array<std::vector<Estimate>>({1, 1, 2, 1})};
  expected.rows[{0, 0, 0, 0}] = {{1, 0.5}, {NAN, NAN}, {-kInfinity, 1}};
  expected.rows[{0, 0, 1, 0}] = {{0, 0}, {2, 0.25}, {3, 1}};
  EXPECT_EQ(describe(compare(expected, std::vector<float>{1.5, NAN, -kInfinity, 0, 2, 3})), "all 6 right");
  EXPECT_EQ(describe(compare(expected, std::vector<float>{2, NAN, -kInfinity, 0, 3, 3})),
            "2 of 6 wrong in [0, 0, 0..1, 0..1]; worst [0, 0, 1, 1] is 3, expected 2 +- 0.25");
  EXPECT_EQ(compare(expected, std::vector<float>{NAN, 0, -3e38F, 1e-30F, kInfinity, 3}).wrong, 5);
}

TEST(NormalArray, HasUnitVarianceAndFollowsItsSeed) {
  const Index extents{1, 2, 1000, 101};
  const Array<float> array = normal_array(extents, DType::bf16, 1);
  double sum = 0;
  double squares = 0;
  for (const float value : array.values()) {
    sum += value;
    squares += value * value;
  }
  EXPECT_NEAR(sum / 202000, 0, 0.01);
  EXPECT_NEAR(squares / 202000, 1, 0.02);
  EXPECT_TRUE(std::ranges::equal(array.values(), normal_array(extents, DType::bf16, 1).values()));
  EXPECT_FALSE(std::ranges::equal(array.values(), normal_array(extents, DType::bf16, 2).values()));
}

}  // namespace
}  // namespace anyattn::testkit
