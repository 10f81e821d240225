#include "testkit/vectors.hpp"

#if defined(ANYATTN_WIDE_TARGETS) && defined(_WIN32)
#include <windows.h>

// The builtin needs a runtime library that clang-cl does not link. Every processor with AVX2 has FMA.
bool anyattn::testkit::has_avx2_and_fma() { return IsProcessorFeaturePresent(PF_AVX2_INSTRUCTIONS_AVAILABLE) != 0; }
bool anyattn::testkit::has_avx512() { return IsProcessorFeaturePresent(PF_AVX512F_INSTRUCTIONS_AVAILABLE) != 0; }
#elif defined(ANYATTN_WIDE_TARGETS)
bool anyattn::testkit::has_avx2_and_fma() { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); }
bool anyattn::testkit::has_avx512() { return __builtin_cpu_supports("avx512f"); }
#endif
