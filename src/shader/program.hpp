#pragma once

#include "drivers/driver.hpp"

namespace anyattn::shader {

// A Program is a kernel with its sizes, as the list in CMakeLists.txt gives them. Sizes that it lacks are 0.
struct Program : drivers::Program {
  int block_m = 0;  // A group holds this many rows of S, which are queries, or for dk and dv keys.
  int block_n = 0;  // It takes this many columns of S at a time.
  int block_d = 0;  // It computes this many columns of the result.
};

}  // namespace anyattn::shader
