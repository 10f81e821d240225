// This uses only what the compiler may assume of every processor: SSE2, NEON or WebAssembly's SIMD.
#include "cpu/simd/table.hpp"
#include "cpu/targets.hpp"

constinit const anyattn::cpu::Routines anyattn::cpu::kBaselineRoutines = HWY_NAMESPACE::kRoutines;
