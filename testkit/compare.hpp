#pragma once

#include <cstdint>
#include <span>
#include <string>

#include "testkit/array.hpp"
#include "testkit/reference.hpp"

namespace anyattn::testkit {

// A verdict says how one result differs from the reference. NaN matches only NaN, and an infinity only itself.
struct Verdict {
  int64_t checked = 0;
  int64_t wrong = 0;
  Index first_wrong{}, last_wrong{};  // These bound the wrong elements on each axis.
  double largest_error = 0;

  // These describe the element with the largest ratio of error to allowance. A ratio above 1 is wrong.
  double worst_ratio = 0;
  Index worst_index{};
  double worst_value = 0;
  Estimate worst_expected;
};

// `actual` is the whole result, row-major on the logical axes. Rows outside the sample are not read.
Verdict compare(const Expected& expected, std::span<const float> actual);

// Returns text such as "12 of 4096 wrong in [0, 1, 64..65, 0..63]; worst [0, 1, 64, 3] is 0.5, expected 0.25 +- 0.001".
std::string describe(const Verdict& verdict);

}  // namespace anyattn::testkit
