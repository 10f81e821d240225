#include "cpu/targets.hpp"

#ifdef __x86_64__
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace anyattn::cpu {

#ifdef __x86_64__
namespace {

struct Cpuid {
  explicit Cpuid(unsigned leaf) { __get_cpuid_count(leaf, 0, &eax, &ebx, &ecx, &edx); }

  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
};

// __builtin_cpu_supports also checks that the system saves the registers.
bool has_avx2() {
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __builtin_cpu_supports("bmi2") &&
         (Cpuid(1).ecx & bit_F16C) != 0;
}

bool has_avx512() {
  return has_avx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") &&
         __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw");
}

bool has_avx512_bf16() {
  return has_avx512() && __builtin_cpu_supports("avx512vbmi2") && __builtin_cpu_supports("avx512bf16");
}

// Linux keeps the tile registers from a process until it asks, and may refuse.
bool obtain_amx() {
#ifdef __linux__
  constexpr unsigned kTilesWithBf16 = (1U << 24U) | (1U << 22U);
  constexpr int kRequestPermission = 0x1023;
  constexpr int kTileData = 18;
  return has_avx512_bf16() && (Cpuid(7).edx & kTilesWithBf16) == kTilesWithBf16 &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}

}  // namespace

std::vector<Target> supported_targets() {
  std::vector<Target> targets;
  if (obtain_amx()) {
    targets.push_back({"amx", &kAmxRoutines, {core::Format::bf16}});
    targets.push_back({"amx-f16", &kAmxF16Routines, {core::Format::f16}, 64});
  }
  // The dot products have twice the rate of f32's multiply-adds on AMD's cores, but half of it on Intel's.
  if (has_avx512_bf16() && __builtin_cpu_is("amd"))
    targets.push_back({"avx512-bf16", &kAvx512Bf16Routines, {core::Format::bf16}, 48});
  if (has_avx512()) targets.push_back({"avx512", &kAvx512Routines});
  if (has_avx2()) targets.push_back({"avx2", &kAvx2Routines});
  targets.push_back({"portable", &kBaselineRoutines});
  return targets;
}
#elif defined(__aarch64__)
std::vector<Target> supported_targets() { return {{"neon", &kBaselineRoutines}}; }
#else
std::vector<Target> supported_targets() { return {{"portable", &kBaselineRoutines}}; }
#endif

}  // namespace anyattn::cpu
