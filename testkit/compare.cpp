#include "testkit/compare.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <stdexcept>

namespace anyattn::testkit {
namespace {

void judge(Verdict& verdict, const Index& index, double value, const Estimate& expected) {
  if (value == expected.value || (std::isnan(value) && std::isnan(expected.value))) return;
  double error = std::abs(value - expected.value);
  double ratio = error / expected.allowance;
  if (std::isnan(ratio)) error = ratio = std::numeric_limits<double>::infinity();
  verdict.largest_error = std::max(verdict.largest_error, error);
  if (ratio > verdict.worst_ratio) {
    verdict.worst_ratio = ratio;
    verdict.worst_index = index;
    verdict.worst_value = value;
    verdict.worst_expected = expected;
  }
  if (ratio <= 1) return;
  if (verdict.wrong++ == 0) verdict.first_wrong = verdict.last_wrong = index;
  for (size_t axis = 0; axis < index.size(); ++axis) {
    verdict.first_wrong[axis] = std::min(verdict.first_wrong[axis], index[axis]);
    verdict.last_wrong[axis] = std::max(verdict.last_wrong[axis], index[axis]);
  }
}

std::string ranges(const Index& first, const Index& last) {
  std::string result;
  for (size_t axis = 0; axis < first.size(); ++axis) {
    result += fmt::format("{}{}", axis == 0 ? "[" : ", ", first[axis]);
    if (last[axis] != first[axis]) result += fmt::format("..{}", last[axis]);
  }
  return result + "]";
}

}  // namespace

Verdict compare(const Expected& expected, std::span<const float> actual) {
  const int64_t width = expected.extents[3];
  const int64_t rows = row_count(expected.extents);
  if (std::ssize(actual) != rows * width) {
    throw std::invalid_argument(
        fmt::format("the result has {} elements, but the reference {}", actual.size(), rows * width));
  }
  Verdict verdict;
  for (int64_t number = 0; number < rows; ++number) {
    const std::vector<Estimate>& row = expected.rows.values()[number];
    verdict.checked += std::ssize(row);
    for (Index index = row_start(expected.extents, number); index[3] < std::ssize(row); ++index[3]) {
      judge(verdict, index, actual[number * width + index[3]], row[index[3]]);
    }
  }
  return verdict;
}

std::string describe(const Verdict& verdict) {
  if (verdict.wrong == 0) return fmt::format("all {} right", verdict.checked);
  return fmt::format("{} of {} wrong in {}; worst {} is {:g}, expected {:g} +- {:g}", verdict.wrong, verdict.checked,
                     ranges(verdict.first_wrong, verdict.last_wrong), ranges(verdict.worst_index, verdict.worst_index),
                     verdict.worst_value, verdict.worst_expected.value, verdict.worst_expected.allowance);
}

}  // namespace anyattn::testkit
