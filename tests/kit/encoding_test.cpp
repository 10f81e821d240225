#include "testkit/encoding.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>

#include "testkit/random.hpp"

namespace anyattn::testkit {
namespace {

std::vector<int> numbers(const std::vector<std::byte>& bytes) {
  std::vector<int> result(bytes.size());
  std::ranges::transform(bytes, result.begin(), [](std::byte byte) { return std::to_integer<int>(byte); });
  return result;
}

TEST(Encoding, E4m3RoundsToEvenAndSaturates) {
  const std::vector<float> values{0, -0.0F, 0x1p-10F, 0x1.8p-9F, 0x1p-6F, 1, 1.0625, 1.1875, -1.97F, 448, 1e9, NAN};
  EXPECT_EQ(numbers(encoded(DType::e4m3, values)),
            (std::vector{0, 0x80, 0, 2, 8, 0x38, 0x38, 0x3a, 0xc0, 0x7e, 0x7e, 0x7f}));
}

TEST(Encoding, AppendedBlocksFollowGgml) {
  std::vector<float> values(kBlockElements);
  values[0] = 0.5;
  values[1] = -127;
  values[16] = 127;
  values[17] = -2.5;
  std::vector<int> q8(34);
  q8[1] = 0x3c;  // d is 1, and halves round away from zero.
  q8[2] = 1;
  q8[3] = 256 - 127;
  q8[18] = 127;
  q8[19] = 256 - 3;
  EXPECT_EQ(numbers(encoded_as_appended(Format::q8_0, values)), q8);

  std::vector<int> q4(18, 0x88);
  q4[0] = 0xf0;  // d is 15.875, by the first of the two extremes. The second is cut to 7 steps.
  q4[1] = 0x4b;
  q4[2] = 0xf8;
  q4[3] = 0x80;
  EXPECT_EQ(numbers(encoded_as_appended(Format::q4_0, values)), q4);
}

TEST(Encoding, KeepsWhatItHasRounded) {
  for (const Encoding& encoding : kQuantised) {
    for (const float size : {1e-6F, 1e-3F, 1.0F, 100.0F}) {
      Array<float> once = normal_array({1, 1, 1, 4096}, DType::f32, 1);
      for (float& value : once.values()) value *= size;
      round_to(encoding, once.values());
      Array<float> twice = once;
      round_to(encoding, twice.values());
      EXPECT_TRUE(std::ranges::equal(once.values(), twice.values())) << encoding.name() << " at " << size;
    }
  }
}

}  // namespace
}  // namespace anyattn::testkit
