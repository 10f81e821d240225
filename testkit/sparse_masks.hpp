// Draws the operands key_ranges, block_mask and block_patterns of a case.
#pragma once

#include "testkit/case.hpp"
#include "testkit/random.hpp"

namespace anyattn::testkit {

// The inputs must already have q, k, the options and the lengths. Rows outside the lengths hold wild numbers.
Array<int32_t> draw_key_ranges(const KeyRanges& ranges, const Index& extents, const Inputs& inputs, Random& random);

Index pattern_extents(const BlockMask& blocks);

// Sets the inputs' block_mask, and their block_patterns if it has any.
void draw_block_mask(const BlockMask& blocks, const Index& extents, Inputs& inputs, Random& random);

}  // namespace anyattn::testkit
