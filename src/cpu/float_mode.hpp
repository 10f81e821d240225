#pragma once

#include <cfenv>
#include <cstdint>

#include "cpu/architecture.hpp"

namespace anyattn::cpu {

// Sharp logits produce subnormal results in numbers, and many processors handle those slowly.
enum class Subnormals : uint8_t { flush, keep };

// While it lives, this thread rounds to nearest and never traps. It then restores the caller's modes and flags.
class FloatMode {
 public:
  FloatMode(const FloatMode&) = delete;
  FloatMode& operator=(const FloatMode&) = delete;

#ifdef ANYATTN_X86_64
  explicit FloatMode(Subnormals subnormals = Subnormals::flush) {
    _mm_setcsr(_MM_MASK_MASK | (subnormals == Subnormals::flush ? _MM_FLUSH_ZERO_ON : 0));
  }
  ~FloatMode() { _mm_setcsr(saved_); }

 private:
  unsigned saved_ = _mm_getcsr();
#elif defined(__wasm__)
  // WebAssembly has no modes, and keeps subnormal numbers.
  explicit FloatMode([[maybe_unused]] Subnormals subnormals = Subnormals::flush) {}
#else
  explicit FloatMode([[maybe_unused]] Subnormals subnormals = Subnormals::flush) {
    std::feholdexcept(&saved_);
    std::fesetround(FE_TONEAREST);
#ifdef __aarch64__
    constexpr uint64_t kFlushToZero = 1U << 24U;
    asm volatile("msr fpcr, %0" : : "r"(subnormals == Subnormals::flush ? kFlushToZero : 0) : "memory");
#endif
  }
  ~FloatMode() { std::fesetenv(&saved_); }

 private:
  std::fenv_t saved_{};
#endif
};

}  // namespace anyattn::cpu
