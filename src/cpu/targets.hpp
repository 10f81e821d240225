#pragma once

#include <vector>

#include "core/format.hpp"
#include "cpu/routines.hpp"

namespace anyattn::cpu {

struct Target {
  const char* name;
  const Routines* routines;
  core::Formats formats{core::Format::f32,  core::Format::f16,  core::Format::bf16,
                        core::Format::e4m3, core::Format::q8_0, core::Format::q4_0};
  // If this is set, the target leaves narrow heads, and calls with no more queries or keys, to one that packs less.
  int short_length = 0;
};

// Lists the instruction sets that this processor runs, best first.
std::vector<Target> supported_targets();

// The files under simd/ define these, and all but the first only on x86-64.
extern const Routines kBaselineRoutines;
extern const Routines kAvx2Routines;
extern const Routines kAvx512Routines;
extern const Routines kAvx512Bf16Routines;
extern const Routines kAmxRoutines;
extern const Routines kAmxF16Routines;

}  // namespace anyattn::cpu
