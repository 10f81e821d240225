#pragma once

#include <anyattn/anyattn.h>

#include <vector>

#include "core/operand.hpp"

namespace anyattn::core {

struct MergePart {
  BoundTensor out;
  BoundTensor lse;
};

// A validated merge. A part whose lse is -inf contributes nothing, whatever its out holds.
struct Merge {
  static Merge validated(const anyattn_merge_operands& operands);

  std::vector<MergePart> parts;  // at least one
  MergePart whole;               // its lse may be absent
};

}  // namespace anyattn::core
