#pragma once

#include <vector>

#include "core/format.hpp"
#include "cpu/routines.hpp"

namespace anyattn::cpu {

struct Target {
  const char* name;
  const Routines* routines;
  core::Formats formats{core::Format::f32, core::Format::f16, core::Format::bf16};
};

// Lists the instruction sets that this processor runs, best first.
std::vector<Target> supported_targets();

// One file under simd/ defines each.
extern const Routines kBaselineRoutines;
#ifdef __x86_64__
extern const Routines kAvx2Routines;
extern const Routines kAvx512Routines;
extern const Routines kAmxRoutines;
#endif

}  // namespace anyattn::cpu
