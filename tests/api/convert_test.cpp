#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>

#include "tests/api/support.hpp"

namespace anyattn::tests {
namespace {

struct Format {
  DType dtype;
  unsigned fraction_bits;

  [[nodiscard]] unsigned infinity() const { return 0x7fffU >> fraction_bits << fraction_bits; }

  // Returns the value of positive bits, by the definition of a binary float. Infinity counts as the next power of two.
  [[nodiscard]] double value(unsigned bits) const {
    const int exponent = static_cast<int>(bits >> fraction_bits);
    const int bias = static_cast<int>(infinity() >> fraction_bits) / 2;
    const double fraction = std::ldexp(bits % (1U << fraction_bits), -static_cast<int>(fraction_bits));
    return exponent == 0 ? std::ldexp(fraction, 1 - bias) : std::ldexp(1 + fraction, exponent - bias);
  }

  [[nodiscard]] float widened(unsigned bits) const {
    const auto narrow = static_cast<uint16_t>(bits);
    float wide = 0;
    convert(&narrow, dtype, &wide, DType::f32, 1);
    return wide;
  }

  [[nodiscard]] unsigned narrowed(float wide) const {
    uint16_t narrow = 0;
    convert(&wide, DType::f32, &narrow, dtype, 1);
    return narrow;
  }
};

constexpr std::array kFormats = {Format{DType::f16, 10}, Format{DType::bf16, 7}};
constexpr unsigned kSign = 0x8000;

TEST(Convert, KeepsEveryFiniteValue) {
  for (const Format& format : kFormats) {
    for (unsigned bits = 0; bits < format.infinity(); ++bits) {
      ASSERT_EQ(format.widened(bits), format.value(bits));
      ASSERT_EQ(format.widened(bits | kSign), -format.value(bits));
      ASSERT_EQ(format.narrowed(format.widened(bits)), bits);
      ASSERT_EQ(format.narrowed(format.widened(bits | kSign)), bits | kSign);
    }
  }
}

TEST(Convert, RoundsToNearestAndTiesToEven) {
  for (const Format& format : kFormats) {
    for (unsigned bits = 0; bits < format.infinity(); ++bits) {
      const auto tie = static_cast<float>((format.value(bits) + format.value(bits + 1)) / 2);
      ASSERT_EQ(format.narrowed(std::nextafter(tie, 0.0F)), bits);
      ASSERT_EQ(format.narrowed(tie), bits + bits % 2);
      ASSERT_EQ(format.narrowed(std::nextafter(tie, INFINITY)), bits + 1);
    }
  }
}

TEST(Convert, KeepsInfinitiesAndNans) {
  for (const Format& format : kFormats) {
    EXPECT_EQ(format.narrowed(std::numeric_limits<float>::max()), format.infinity());
    EXPECT_EQ(format.widened(format.narrowed(-INFINITY)), -INFINITY);
    for (const uint32_t nan : {0x7f800001U, 0x7fc00000U, 0xffffffffU}) {
      EXPECT_TRUE(std::isnan(format.widened(format.narrowed(std::bit_cast<float>(nan)))));
    }
  }
}

TEST(Convert, GoesBetweenTheNarrowDTypes) {
  const std::array<uint16_t, 2> halves = {0x3c00, 0xc001};
  std::array<uint16_t, 2> result{};
  convert(halves.data(), DType::f16, result.data(), DType::bf16, 2);
  EXPECT_EQ(result, (std::array<uint16_t, 2>{0x3f80, 0xc000}));
}

// Every f16 is tried, and they include each e4m3 number, each tie and its neighbours.
TEST(Convert, AgreesWithTheKitOnE4m3) {
  std::vector<float> values(1U << 16U);
  for (unsigned bits = 0; float& value : values) value = kFormats[0].widened(bits++);
  std::vector<std::byte> codes(values.size());
  convert(values.data(), DType::f32, codes.data(), DType::e4m3, values.size());
  EXPECT_TRUE(codes == testkit::encoded(DType::e4m3, values));
  std::vector<float> widened(values.size());
  convert(codes.data(), DType::e4m3, widened.data(), DType::f32, values.size());
  testkit::round_to(DType::e4m3, values);
  EXPECT_TRUE(
      std::ranges::equal(widened, values, [](float a, float b) { return a == b || (std::isnan(a) && std::isnan(b)); }));
}

TEST(Convert, RefusesIntegersAndNullPointers) {
  float value = 0;
  EXPECT_EQ(refusal([&] { convert(&value, DType::i32, &value, DType::f32, 1); }),
            "cannot convert i32 to f32: both must be f32, f16, bf16 or e4m3");
  EXPECT_EQ(refusal([&] { convert(nullptr, DType::f16, &value, DType::f32, 1); }), "from is null");
  EXPECT_EQ(refusal([&] { convert(&value, DType::f16, nullptr, DType::f32, 1); }), "to is null");
  EXPECT_NO_THROW(convert(nullptr, DType::f16, nullptr, DType::f32, 0));
}

}  // namespace
}  // namespace anyattn::tests
