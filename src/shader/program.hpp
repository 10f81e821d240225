#pragma once

#include "drivers/driver.hpp"

namespace anyattn::shader {

// A kernel with its sizes, as the list in CMakeLists.txt gives them. Those that it lacks are 0.
struct Program : drivers::Program {
  int lines = 0;    // the rows that a group owns, or for dk and dv the keys
  int step = 0;     // how many of the other axis it takes at a time
  int columns = 0;  // of the result, for one group
};

}  // namespace anyattn::shader
