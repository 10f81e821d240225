#include "cpu/architecture.hpp"

#ifdef ANYATTN_AVX512
#define HWY_BASELINE_TARGETS HWY_AVX3

#include "cpu/simd/table.hpp"
#include "cpu/targets.hpp"

constinit const anyattn::cpu::Routines anyattn::cpu::kAvx512Routines = HWY_NAMESPACE::kRoutines;
#endif
