// This uses only what the compiler may assume of every processor: SSE2 on x86-64, and NEON on 64-bit Arm.
#include "cpu/simd/table.hpp"
#include "cpu/targets.hpp"

constinit const anyattn::cpu::Routines anyattn::cpu::kBaselineRoutines = HWY_NAMESPACE::kRoutines;
