#pragma once

#include "core/merge.hpp"
#include "cpu/routines.hpp"

namespace anyattn::cpu {

void merge_parts(const core::Merge& merge, const Routines& routines);

}  // namespace anyattn::cpu
