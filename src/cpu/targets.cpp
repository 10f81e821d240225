#include "cpu/targets.hpp"

#include "cpu/architecture.hpp"
#include "os/machine.hpp"

#ifdef ANYATTN_X86_64
#include "cpu/x86_features.hpp"
#endif

namespace anyattn::cpu {

#ifdef ANYATTN_X86_64
std::vector<Target> supported_targets() {
  const X86Features has = x86_features();
  std::vector<Target> targets;
#ifdef ANYATTN_AVX512
  if (has.amx && os::obtain_tile_registers()) {
    targets.push_back({"amx", &kAmxRoutines, {core::Format::bf16}});
    targets.push_back({"amx-f16", &kAmxF16Routines, {core::Format::f16}, 64});
  }
  // The dot products have twice the rate of f32's multiply-adds on AMD's cores, but half of it on Intel's.
  if (has.avx512_bf16 && has.is_amd) targets.push_back({"avx512-bf16", &kAvx512Bf16Routines, {core::Format::bf16}, 48});
  if (has.avx512) targets.push_back({"avx512", &kAvx512Routines});
#endif
  if (has.avx2) targets.push_back({"avx2", &kAvx2Routines});
  targets.push_back({"portable", &kBaselineRoutines});
  return targets;
}
#elif defined(__aarch64__)
std::vector<Target> supported_targets() { return {{"neon", &kBaselineRoutines}}; }
#else
std::vector<Target> supported_targets() { return {{"portable", &kBaselineRoutines}}; }
#endif

}  // namespace anyattn::cpu
