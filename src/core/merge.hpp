#pragma once

#include <anyattn/anyattn.h>

#include <vector>

#include "core/operand.hpp"

namespace anyattn::core {

struct MergePart {
  BoundTensor out;
  BoundTensor lse;
};

// A Merge has been validated. A part whose lse is -inf contributes nothing, whatever its out holds.
struct Merge {
  static Merge validated(const anyattn_merge_operands& operands);

  std::vector<MergePart> parts;  // There is at least one.
  MergePart whole;               // Its lse may be absent.
};

}  // namespace anyattn::core
