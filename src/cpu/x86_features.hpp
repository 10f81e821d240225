// This reads which instruction sets an x86-64 processor has, and the system saves the registers of. The compilers'
// builtin for that needs a runtime library that clang-cl does not link.
#pragma once

#include <hwy/x86_cpuid.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <initializer_list>

namespace anyattn::cpu {

// Each set includes the one before it.
struct X86Features {
  bool avx2 = false;
  bool avx512 = false;
  bool avx512_bf16 = false;
  bool amx = false;
  bool is_amd = false;
};

inline uint32_t saved_register_sets() {
#if defined(__GNUC__) || defined(__clang__)
  uint32_t low = 0;  // NOLINT(misc-const-correctness): The instruction writes it.
  asm volatile("xgetbv" : "=a"(low) : "c"(0) : "edx");
  return low;
#else
  return static_cast<uint32_t>(_xgetbv(0));
#endif
}

inline X86Features x86_features() {
  enum Register : uint8_t { eax, ebx, ecx, edx };
  const auto has = [](uint32_t leaf, uint32_t subleaf, Register in, std::initializer_list<int> bits) {
    std::array<uint32_t, 4> registers{};
    if (leaf <= hwy::x86::MaxLevel()) hwy::x86::Cpuid(leaf, subleaf, registers.data());
    return std::ranges::all_of(bits, [&](int bit) { return hwy::x86::IsBitSet(registers[in], bit); });
  };
  const auto saves = [](uint32_t sets) { return (saved_register_sets() & sets) == sets; };
  constexpr uint32_t kYmm = 0x6;
  constexpr uint32_t kZmmAndMasks = 0xE0;
  enum Leaf1 : uint8_t { fma = 12, osxsave = 27, avx = 28, f16c = 29 };
  enum Leaf7 : uint8_t { avx2 = 5, bmi2 = 8, avx512f = 16, avx512dq = 17, avx512bw = 30, avx512vl = 31 };
  enum MoreOfLeaf7 : uint8_t { bf16 = 5, vbmi2 = 6, amx_bf16 = 22, amx_tile = 24 };

  X86Features found{.is_amd = hwy::x86::IsAMD()};
  found.avx2 = has(1, 0, ecx, {fma, osxsave, avx, f16c}) && saves(kYmm) && has(7, 0, ebx, {avx2, bmi2});
  found.avx512 = found.avx2 && saves(kZmmAndMasks) && has(7, 0, ebx, {avx512f, avx512dq, avx512bw, avx512vl});
  found.avx512_bf16 = found.avx512 && has(7, 0, ecx, {vbmi2}) && has(7, 1, eax, {bf16});
  found.amx = found.avx512_bf16 && has(7, 0, edx, {amx_bf16, amx_tile});
  return found;
}

}  // namespace anyattn::cpu
