// These tests plan every conformance case for GPUs that are not here. The linker puts the functions below in the place
// of the runtime's.
#include <gtest/gtest.h>

#include <algorithm>

#include "cuda/host/family.hpp"
#include "testkit/harness/buffer_layout.hpp"

namespace {

int most_requested_bytes = 0;

CUresult do_nothing(void* /*context*/) { return CUDA_SUCCESS; }

}  // namespace

// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming): the linker chooses these names
extern "C" {

cudaError_t __wrap_cudaGetDriverEntryPointByVersion(const char* /*name*/, void** function) {
  *function = reinterpret_cast<void*>(do_nothing);
  return cudaSuccess;
}

cudaError_t __wrap_cudaSetDevice(int /*ordinal*/) { return cudaSuccess; }

cudaError_t __wrap_cudaFuncSetAttribute(const void* /*kernel*/, cudaFuncAttribute /*attribute*/, int bytes) {
  most_requested_bytes = std::max(most_requested_bytes, bytes);
  return cudaSuccess;
}
}
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)

namespace anyattn::cuda {
namespace {

void expect_a_kernel_for_every_case(int architecture, int kibibytes) {
  EXPECT_EQ(limits_of(architecture).shared_bytes, kibibytes * 1024);
  const auto kernels = make_kernels({.ordinal = 0,
                                     .architecture = architecture,
                                     .has_wgmma = false,
                                     .multiprocessors = 40,
                                     .shared_bytes = kibibytes * 1024,
                                     .has_memory_pools = true,
                                     .reads_any_host_memory = false});
  most_requested_bytes = 0;
  for (const testkit::Case& spec : testkit::all_cases()) {
    for (const core::Pass pass : {core::Pass::forward, core::Pass::backward}) {
      if (!spec.is_attention() || spec.options.block_q != 0 || spec.options.block_kv != 0) continue;
      if (pass == core::Pass::backward && !spec.has_backward()) continue;
      const auto problem =
          core::Problem::validated(pass, spec.options.c(), testkit::BufferLayout(spec).operands(nullptr).c());
      bool is_taken = false;
      for (const auto& kernel : kernels) {
        if (!core::unsupported_part(kernel->support(), problem).empty() || !kernel->objection(problem).empty())
          continue;
        ASSERT_NO_THROW(static_cast<void>(kernel->prepare(problem))) << spec.name;
        is_taken = is_taken || !kernel->defers(problem);
      }
      ASSERT_EQ(is_taken, architecture != kTuring || problem.compute_type == core::DType::f16) << spec.name;
      ASSERT_LE(most_requested_bytes, kibibytes * 1024) << spec.name;
    }
  }
  EXPECT_GT(most_requested_bytes, 48 * 1024);
}

TEST(SharedMemory, TuringTakesAllOfF16) { expect_a_kernel_for_every_case(75, 64); }

TEST(SharedMemory, ConsumerCardsTakeEverything) {
  for (const int architecture : {86, 89, 120}) expect_a_kernel_for_every_case(architecture, 99);
}

TEST(SharedMemory, AmpereTakesEverything) { expect_a_kernel_for_every_case(80, 163); }

}  // namespace
}  // namespace anyattn::cuda
