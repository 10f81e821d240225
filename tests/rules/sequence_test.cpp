#include "rules/sequence.h"

#include <gtest/gtest.h>

namespace anyattn::rules {
namespace {

TEST(Sequence, TheLastQueryStandsAtTheLastKeyInUse) {
  SequenceArguments given = default_arguments({4, 7}, {10, 20}, false, 0);
  EXPECT_EQ(band_of(given, false, kUnbounded, 0).offset, 7);
  given.kv_length = 5;
  const Band band = band_of(given, false, kUnbounded, 0);
  EXPECT_EQ(band.rows, 3);
  EXPECT_EQ(band.keys, 5);
  EXPECT_EQ(band.offset, 2);
  EXPECT_EQ(band_of(default_arguments({4, 7}, {10, 20}, true, 0), false, kUnbounded, 0).keys, 3);
}

TEST(Sequence, ABadLengthLeavesNothingInUse) {
  for (const auto length :
       {&SequenceArguments::q_length, &SequenceArguments::kv_length, &SequenceArguments::kv_start}) {
    for (const int value : {-1, 4}) {
      SequenceArguments given = default_arguments({4, 7}, {10, 13}, false, 0);
      EXPECT_FALSE(has_bad_length(given));
      given.*length = value;
      EXPECT_TRUE(has_bad_length(given));
      const Band band = band_of(given, true, kUnbounded, kUnbounded);
      EXPECT_EQ(band.rows, 0);
      EXPECT_EQ(band.keys, 0);
    }
  }
}

}  // namespace
}  // namespace anyattn::rules
