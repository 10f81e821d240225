#pragma once

#include <cfenv>
#include <cstdint>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace anyattn::cpu {

// While it lives, this thread rounds to nearest, never traps, and flushes subnormal results, which sharp logits
// produce in numbers and many processors handle slowly. It then restores the caller's modes and flags.
class FloatMode {
 public:
  FloatMode(const FloatMode&) = delete;
  FloatMode& operator=(const FloatMode&) = delete;

#ifdef __x86_64__
  FloatMode() { _mm_setcsr(_MM_MASK_MASK | _MM_FLUSH_ZERO_ON); }
  ~FloatMode() { _mm_setcsr(saved_); }

 private:
  unsigned saved_ = _mm_getcsr();
#else
  FloatMode() {
    std::feholdexcept(&saved_);
    std::fesetround(FE_TONEAREST);
#ifdef __aarch64__
    constexpr uint64_t kFlushToZero = 1U << 24U;
    asm volatile("msr fpcr, %0" : : "r"(kFlushToZero) : "memory");
#endif
  }
  ~FloatMode() { std::fesetenv(&saved_); }

 private:
  std::fenv_t saved_{};
#endif
};

}  // namespace anyattn::cpu
