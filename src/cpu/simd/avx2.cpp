#include "cpu/architecture.hpp"

#ifdef ANYATTN_X86_64
#define HWY_BASELINE_TARGETS HWY_AVX2

#include "cpu/simd/table.hpp"
#include "cpu/targets.hpp"

constinit const anyattn::cpu::Routines anyattn::cpu::kAvx2Routines = HWY_NAMESPACE::kRoutines;
#endif
