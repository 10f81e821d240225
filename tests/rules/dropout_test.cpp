#include "rules/dropout.h"

#include <gtest/gtest.h>

#include <cmath>
#include <cstdint>
#include <initializer_list>

#include "testkit/inputs.hpp"
#include "testkit/random.hpp"

namespace anyattn::rules {
namespace {

struct Place {
  uint64_t seed = 0;
  int entry = 0, head = 0, row = 0, key = 0;
};

bool keeps(double dropout, const Place& place) {
  const DropoutStream stream = dropout_stream(static_cast<unsigned>(place.seed),
                                              static_cast<unsigned>(place.seed >> 32U), place.entry, place.head);
  return dropout_keeps(dropout_row_hash(stream, place.row), dropout_key_hash(stream, place.key),
                       static_cast<unsigned>(dropout * 0x1p32));
}

// Over a grid of pairs, multiplies the standardised decisions at `steps` from each. Where the decisions are
// independent and have the right rate, the result is N(0, 1).
double correlation(double dropout, std::initializer_list<Place> steps) {
  constexpr int kSide = 256;
  const double deviation = std::sqrt(dropout * (1 - dropout));
  double sum = 0;
  for (int row = 0; row < kSide; ++row) {
    for (int key = 0; key < kSide; ++key) {
      double term = 1;
      for (const Place& step : steps) {
        const bool kept = keeps(dropout, {step.seed, step.entry, step.head, row + step.row, key + step.key});
        term *= (kept ? dropout : dropout - 1) / deviation;
      }
      sum += term;
    }
  }
  return sum / kSide;
}

constexpr double kLimit = 4.5;  // The limit is in standard deviations.

TEST(Dropout, TheReferenceDrawsTheSamePattern) {
  testkit::Random random(1);
  const auto any_index = [&] { return random.between(0, (1 << random.between(1, 30)) - 1); };
  for (int draw = 0; draw < 20000; ++draw) {
    const double dropout = random.unit();
    const Place place{random.bits(), any_index(), any_index(), any_index(), any_index()};
    const testkit::DropoutPattern pattern(dropout, place.seed, place.entry, place.head);
    ASSERT_EQ(pattern.keeps(place.row, place.key), keeps(dropout, place));
  }
}

TEST(Dropout, KeepsAtTheStatedRate) {
  for (const double dropout : {0.001, 0.1, 0.5, 0.97}) {
    for (const uint64_t seed : {uint64_t{0}, uint64_t{1}, ~uint64_t{0}}) {
      EXPECT_LT(std::abs(correlation(dropout, {{.seed = seed}})), kLimit) << dropout << ", seed " << seed;
    }
  }
}

TEST(Dropout, IsIndependentAlongEachAxis) {
  for (const double dropout : {0.1, 0.5}) {
    for (const int distance : {1, 2, 64, 65536}) {
      for (const auto axis : {&Place::entry, &Place::head, &Place::row, &Place::key}) {
        Place step;
        step.*axis = distance;
        EXPECT_LT(std::abs(correlation(dropout, {{}, step})), kLimit) << dropout << " at " << distance;
      }
    }
    EXPECT_LT(std::abs(correlation(dropout, {{.entry = 1}, {.head = 1}})), kLimit);
    EXPECT_LT(std::abs(correlation(dropout, {{.row = 1}, {.key = 1}})), kLimit);
  }
}

TEST(Dropout, DependsOnEveryBitOfTheSeed) {
  for (unsigned bit = 0; bit < 64; ++bit) {
    EXPECT_LT(std::abs(correlation(0.5, {{}, {.seed = uint64_t{1} << bit}})), kLimit) << "bit " << bit;
  }
}

// The hashes at a rectangle's corners cancel under exclusive or, which the last mixing steps must hide.
TEST(Dropout, IsIndependentAtTheCornersOfARectangle) {
  for (const double dropout : {0.1, 0.5}) {
    for (const int rows : {1, 2, 77}) {
      for (const int keys : {1, 8, 1000}) {
        const double corners = correlation(dropout, {{}, {.row = rows}, {.key = keys}, {.row = rows, .key = keys}});
        EXPECT_LT(std::abs(corners), kLimit) << dropout << ", " << rows << " x " << keys;
      }
    }
  }
}

}  // namespace
}  // namespace anyattn::rules
