// Draws the operand key_indices of a case.
#pragma once

#include "testkit/case.hpp"
#include "testkit/random.hpp"

namespace anyattn::testkit {

// The inputs must already have q, k, the options and the lengths. Rows outside the lengths list wild numbers.
KeyLists draw_key_lists(const TopK& top_k, const Inputs& inputs, Random& random);

}  // namespace anyattn::testkit
