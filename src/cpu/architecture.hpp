// This spells what compilers spell differently: the processor's family, and two hints to it.
#pragma once

#if defined(__x86_64__) || defined(_M_X64)
#define ANYATTN_X86_64
#include <emmintrin.h>
// Highway refuses AVX-512 under MSVC, which miscompiles it.
#if defined(__GNUC__) || defined(__clang__)
#define ANYATTN_AVX512
#endif
#endif

// Fetches a line into the cache of this level, which is 1 or 2. As a function it would change g++'s code for the loops.
#if defined(__GNUC__) || defined(__clang__)
#define ANYATTN_PREFETCH(address, level) __builtin_prefetch(address, 0, 4 - (level))
#else
#define ANYATTN_PREFETCH(address, level) \
  _mm_prefetch(reinterpret_cast<const char*>(address), (level) == 1 ? _MM_HINT_T0 : _MM_HINT_T1)
#endif

namespace anyattn::cpu {

inline void pause_briefly() {
#ifdef ANYATTN_X86_64
  _mm_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace anyattn::cpu
