// Defines one test with each possible outcome, for tests/verdicts.cmake to combine.
#include <gtest/gtest.h>

namespace {

TEST(Outcome, Passes) { SUCCEED(); }
TEST(Outcome, Skips) { GTEST_SKIP(); }
TEST(Outcome, Fails) { FAIL(); }

}  // namespace
