#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <string>

#include "cpu/targets.hpp"

namespace anyattn::cpu {

// A test's name may hold no hyphen.
inline std::string name_for_test(const testing::TestParamInfo<Target>& test) {
  std::string name = test.param.name;
  std::ranges::replace(name, '-', '_');
  return name;
}

}  // namespace anyattn::cpu
