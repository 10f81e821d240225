#pragma once

#include "core/problem.hpp"

namespace anyattn::core {

// This is the first step of Problem::validated. Given the pass, it fills in the sizes, the types and the tensors.
void read_operands(Problem& problem, int32_t layout, const anyattn_operands& operands);

}  // namespace anyattn::core
