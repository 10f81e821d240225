// Holds a model of attention on FP8 tensor cores against the allowance for an e4m3 q, with and without faults.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <stdexcept>

#include "testkit/case.hpp"
#include "testkit/compare.hpp"

namespace anyattn::testkit {
namespace {

enum class Fault : uint8_t { none, one_level, missed_key, wrong_k_scale, wrong_v_scale };

// A tensor core aligns 32 products and the running sum to the largest of them, and truncates each to 14 bits.
template <class Product>
double tensor_core_sum(double sum, int64_t count, const Product& product) {
  const auto truncated = [](double value, double largest) {
    const double step = largest == 0 ? 1 : std::ldexp(1, std::ilogb(largest) - 13);
    return std::trunc(value / step) * step;
  };
  for (int64_t first = 0; first < count; first += 32) {
    std::vector<double> terms{sum};
    for (int64_t index = first; index < std::min(first + 32, count); ++index) terms.push_back(product(index));
    const double largest = std::ranges::max(terms, {}, [](double term) { return std::abs(term); });
    sum = 0;
    for (const double term : terms) sum += truncated(term, largest);
    sum = truncated(sum, sum);
  }
  return sum;
}

// Computes rows of a case that has one sequence, no empty row, and no option that changes a score.
class Model {
 public:
  Model(const Inputs& inputs, Fault fault) : inputs_(inputs), fault_(fault) {}

  // Returns lse.
  [[nodiscard]] float row(int64_t head, int64_t row, std::span<float> out) const {
    const int64_t kv_head = head / (inputs_.q.extents()[1] / inputs_.k.extents()[1]);
    std::vector<double> p = scores(head, kv_head, row);
    const double largest = std::ranges::max(p);
    double sum = 0;
    for (double& weight : p) sum += weight = std::exp(weight - largest);
    const double v_scale = kScaledV.scale(inputs_, 0, kv_head) * (fault_ == Fault::wrong_v_scale ? 1.3 : 1);
    std::vector<double> totals(out.size());
    for (int64_t first = 0; first < std::ssize(p); first += kTile)
      add_tile(std::span(p).subspan(first, std::min(kTile, std::ssize(p) - first)), {0, kv_head, first, 0}, totals);
    std::ranges::transform(totals, out.begin(), [&](double total) { return total * v_scale / sum; });
    return static_cast<float>(largest + std::log(sum));
  }

 private:
  static constexpr int64_t kTile = 128;

  [[nodiscard]] std::vector<double> scores(int64_t head, int64_t kv_head, int64_t row) const {
    const double scale = scale_of(inputs_) * kScaledQ.scale(inputs_, 0, kv_head) * kScaledK.scale(inputs_, 0, kv_head) *
                         (fault_ == Fault::wrong_k_scale ? 1.02 : 1);
    const float* q = &inputs_.q[{0, head, row, 0}];
    std::vector<double> s(sequence_.keys.length, -INFINITY);
    for (int64_t key = 0; key < std::ssize(s); ++key) {
      if (!is_visible(inputs_, sequence_, head, row, key)) continue;
      const float* k = &inputs_.k[{0, kv_head, key, 0}];
      s[key] = scale * tensor_core_sum(0, inputs_.q.extents()[3], [&](int64_t at) { return q[at] * k[at]; });
    }
    if (fault_ == Fault::missed_key && row > 0) *std::ranges::max_element(s) = -INFINITY;
    return s;
  }

  // A power of two takes the tile's largest weight to between 128 and 256.
  void add_tile(std::span<const double> p, const Index& first_value, std::span<double> totals) const {
    const double largest = std::ranges::max(p);
    if (largest == 0) return;
    const double factor = std::ldexp(128, -std::ilogb(largest));
    std::vector<float> codes(p.size());
    std::ranges::transform(p, codes.begin(), [&](double weight) { return weight * factor; });
    round_to(DType::e4m3, codes);
    const float* v = &inputs_.v[first_value];
    for (double& total : totals) {
      const auto product = [&](int64_t key) { return codes[key] * v[key * std::ssize(totals)]; };
      total = fault_ == Fault::one_level ? tensor_core_sum(total * factor, std::ssize(p), product) / factor
                                         : total + tensor_core_sum(0, std::ssize(p), product) / factor;
      ++v;
    }
  }

  const Inputs& inputs_;
  Fault fault_;
  Sequence sequence_ = sequences_of(inputs_).front();
};

struct Verdicts {
  Verdict out, lse;
};

// Judges the model on so many rows of each head of a listed case.
Verdicts judged(const std::string& name, int64_t rows, Fault fault) {
  static const std::vector<Case> cases = all_cases();
  const auto spec = std::ranges::find(cases, name + "/bf16", &Case::name);
  if (spec == cases.end()) throw std::invalid_argument("there is no case " + name);
  const Inputs inputs = inputs_of(*spec);
  Reference expected = reference(inputs, Pass::forward, {.rows = rows});
  Array<float> out(expected.out.extents);
  Array<float> lse(expected.lse.extents);
  const Model model(inputs, fault);
  for (int64_t number = 0; number < row_count(out.extents()); ++number) {
    const Index at = row_start(out.extents(), number);
    std::vector<Estimate>& row = expected.out.rows[at];
    if (!row.empty()) lse[at] = model.row(at[1], at[2], {&out[at], row.size()});
    for (Estimate& estimate : row)
      estimate.allowance = std::min(estimate.allowance, spec->out_tolerance.value_or(INFINITY));
  }
  return {compare(expected.out, out.values()), compare(expected.lse, lse.values())};
}

TEST(Fp8Allowance, AdmitsTensorCoresWithTwoLevelsOfSums) {
  for (const auto& [name, rows] : {std::pair{"fp8/causal-385-d64", 12},
                                   {"fp8/causal-385-d128", 8},
                                   {"fp8/causal-129-d256", 8},
                                   {"fp8/long-sum", 1}}) {
    const auto [out, lse] = judged(name, rows, Fault::none);
    EXPECT_EQ(out.wrong, 0) << name << ": " << describe(out);
    EXPECT_EQ(lse.wrong, 0) << name << ": " << describe(lse);
    EXPECT_GT(out.checked, 0) << name;
  }
}

TEST(Fp8Allowance, RejectsAMissedPlantedKey) {
  const auto [out, lse] = judged("fp8/causal-385-d64", 4, Fault::missed_key);
  EXPECT_GT(out.wrong, out.checked / 4);
  EXPECT_GT(lse.wrong, lse.checked / 2);
}

TEST(Fp8Allowance, RejectsAWrongScale) {
  EXPECT_GT(judged("fp8/causal-129-d64", 4, Fault::wrong_k_scale).lse.wrong, 0);
  EXPECT_GT(judged("fp8/causal-129-d64", 4, Fault::wrong_v_scale).out.wrong, 0);
}

TEST(Fp8Allowance, RejectsOneLevelOfSums) {
  const Verdict out = judged("fp8/long-sum", 1, Fault::one_level).out;
  EXPECT_EQ(out.wrong, out.checked) << describe(out);
}

}  // namespace
}  // namespace anyattn::testkit
