#pragma once

#include <anyattn/anyattn.h>

#include <string>

#include "testkit/random.hpp"

namespace anyattn::tests {

struct CArguments {
  int32_t pass;
  anyattn_options options;
  anyattn_operands operands;
  anyattn_launch launch;
};

// Each makes a valid call, whose extents are below 10,000, break one rule, and gives a word that its refusal must hold.
std::string break_an_operand(CArguments& call, testkit::Random& random);
const char* break_a_setting(CArguments& call, testkit::Random& random);

}  // namespace anyattn::tests
