// An output is refused exactly when it shares a byte with another operand.
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <numeric>
#include <set>

#include "testkit/random.hpp"
#include "tests/api/support.hpp"

namespace anyattn::tests {
namespace {

class Overlap : public testing::Test {
 protected:
  View at(int64_t element, const Shape& shape, const Shape& strides) {
    return {memory_.data(), DType::f32, shape, strides, element * sizeof(float)};
  }

  View at(int64_t element, const Shape& shape) {
    return at(element, shape, View(nullptr, DType::f32, shape).strides());
  }

  Device cpu = Device::open("cpu");

 private:
  std::vector<float> memory_ = std::vector<float>(1 << 14);
};

TEST_F(Overlap, OfAnOutputWithinAnInput) {
  const Operands with{
      .q = at(0, {1, 1, 2, 8}), .k = at(100, {1, 1, 16, 8}), .v = at(300, {1, 1, 16, 8}), .out = at(140, {1, 1, 2, 8})};
  EXPECT_EQ(refusal([&] { Attention(cpu).run(Pass::forward, with); }),
            "out overlaps k, but an output needs its own memory");
}

TEST_F(Overlap, OfTheWorkspace) {
  const View x = at(64, {1, 1, 2, 8});
  const Operands with{.q = x, .k = x, .v = x, .out = at(0, {1, 1, 2, 8})};
  const Plan plan(cpu, Pass::forward, {}, with);
  const Launch launch{.workspace = x.data(), .workspace_offset = 128, .workspace_bytes = plan.workspace_bytes()};
  EXPECT_EQ(refusal([&] { plan.run(with, launch); }), "workspace overlaps q, but an output needs its own memory");
}

TEST_F(Overlap, OfACacheAndItsNewRows) {
  const View cache = at(0, {2, 1, 4, 8});
  const Tensor slots = Tensor::from_host(cpu, std::vector{2, 3}, {1, 2});
  EXPECT_EQ(refusal([&] { append_kv(cpu, cache, {}, cache.sliced(0, 0, 1).sliced(2, 1, 3), {}, slots); }),
            "k_cache overlaps k, but an output needs its own memory");
}

TEST_F(Overlap, OfAMergeAndAPart) {
  const std::array parts{Part{at(0, {1, 1, 4, 8}), at(100, {1, 1, 4})}};
  EXPECT_EQ(refusal([&] { merge(cpu, parts, {at(8, {1, 1, 4, 8}), {}}); }),
            "out overlaps outs[0], but an output needs its own memory");
}

std::set<int64_t> elements_of(int64_t origin, const Shape& shape, const Shape& strides) {
  std::set<int64_t> elements;
  const testkit::Index extents{shape[0], shape[1], shape[2], shape[3]};
  testkit::Array<int>(extents).generate([&](const testkit::Index& index) {
    return elements.insert(std::inner_product(index.begin(), index.end(), strides.begin(), origin)).second;
  });
  return elements;
}

TEST_F(Overlap, IsExactForAnyStrides) {
  const Shape shape{2, 2, 3, 2};
  testkit::Random random(1);
  int shared = 0;
  for (int trial = 0; trial < 2000; ++trial) {
    const auto sign = [&] { return random.pick({-1, 1}); };
    const int64_t step = random.between(1, 3);
    const int64_t row = 2 * step + random.between(0, 4);
    const Shape of_out{sign() * (7 * row + 9), sign() * (3 * row + 1), sign() * row, sign() * step};
    Shape of_q = of_out;
    for (int64_t& stride : of_q) stride = random.chance(0.3) ? random.between(-40, 40) : stride;
    const int64_t origin = 1000 + random.between(-40, 40);
    const std::set<int64_t> written = elements_of(1000, shape, of_out);
    const bool shares =
        std::ranges::any_of(elements_of(origin, shape, of_q), [&](int64_t each) { return written.contains(each); });
    const Operands with{
        .q = at(origin, shape, of_q), .k = at(0, shape), .v = at(0, shape), .out = at(1000, shape, of_out)};
    ASSERT_EQ(refusal([&] { Attention(cpu).run(Pass::forward, with); }).starts_with("out "), shares) << trial;
    shared += shares ? 1 : 0;
  }
  EXPECT_GT(shared, 200);
  EXPECT_LT(shared, 1800);
}

}  // namespace
}  // namespace anyattn::tests
