// These tests plan every conformance case for GPUs that are not here. The linker puts the functions below in the place
// of the runtime's.
#include <gtest/gtest.h>

#include <algorithm>
#include <set>

#include "cuda/host/family.hpp"
#include "testkit/harness/buffer_layout.hpp"

namespace {

int most_requested_bytes = 0;
std::set<const void*> prepared_kernels;

CUresult do_nothing(void* /*context*/) { return CUDA_SUCCESS; }

}  // namespace

// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming): the linker chooses these names
extern "C" {

cudaError_t __wrap_cudaGetDriverEntryPointByVersion(const char* /*name*/, void** function) {
  *function = reinterpret_cast<void*>(do_nothing);
  return cudaSuccess;
}

cudaError_t __wrap_cudaSetDevice(int /*ordinal*/) { return cudaSuccess; }

cudaError_t __wrap_cudaFuncSetAttribute(const void* kernel, cudaFuncAttribute /*attribute*/, int bytes) {
  prepared_kernels.insert(kernel);
  most_requested_bytes = std::max(most_requested_bytes, bytes);
  return cudaSuccess;
}
}
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)

namespace anyattn::cuda {
namespace {

using Kernels = std::vector<std::unique_ptr<core::Kernel>>;

Kernels kernels_of(int architecture, int multiprocessors) {
  return make_kernels({.ordinal = 0,
                       .architecture = architecture,
                       .has_wgmma = architecture == kHopper,
                       .multiprocessors = multiprocessors,
                       .shared_bytes = limits_of(architecture).shared_bytes,
                       .has_memory_pools = true,
                       .reads_any_host_memory = false});
}

core::Problem problem_of(const testkit::Case& spec, core::Pass pass) {
  return core::Problem::validated(pass, spec.options.c(), testkit::BufferLayout(spec).operands(nullptr).c());
}

template <class Visit>
void each_problem(const Visit& visit) {
  for (const testkit::Case& spec : testkit::all_cases()) {
    if (!spec.is_attention() || spec.options.block_q != 0 || spec.options.block_kv != 0) continue;
    visit(spec, problem_of(spec, core::Pass::forward));
    if (spec.has_backward()) visit(spec, problem_of(spec, core::Pass::backward));
  }
}

bool takes(const core::Kernel& kernel, const core::Problem& problem) {
  return core::unsupported_part(kernel.support(), problem).empty() && kernel.objection(problem).empty();
}

void expect_a_kernel_for_every_case(int architecture, int kibibytes) {
  EXPECT_EQ(limits_of(architecture).shared_bytes, kibibytes * 1024);
  const Kernels kernels = kernels_of(architecture, 40);
  most_requested_bytes = 0;
  each_problem([&](const testkit::Case& spec, const core::Problem& problem) {
    bool is_taken = false;
    for (const auto& kernel : kernels) {
      if (!takes(*kernel, problem)) continue;
      ASSERT_NO_THROW(static_cast<void>(kernel->prepare(problem))) << spec.name;
      is_taken = is_taken || !kernel->defers(problem);
    }
    ASSERT_EQ(is_taken, architecture != kTuring || problem.compute_type == core::DType::f16) << spec.name;
    ASSERT_LE(most_requested_bytes, kibibytes * 1024) << spec.name;
  });
  EXPECT_GT(most_requested_bytes, 48 * 1024);
}

const core::Kernel& named(const Kernels& kernels, std::string_view name) {
  return **std::ranges::find(kernels, name, &core::Kernel::name);
}

TEST(SharedMemory, TuringTakesAllOfF16) { expect_a_kernel_for_every_case(75, 64); }

TEST(SharedMemory, ConsumerCardsTakeEverything) {
  for (const int architecture : {86, 89, 120}) expect_a_kernel_for_every_case(architecture, 99);
}

TEST(SharedMemory, AmpereTakesEverything) { expect_a_kernel_for_every_case(80, 163); }

TEST(SharedMemory, NothingDefersToATileThatDoesNotFit) {
  const testkit::Case spec{.name = "wide",
                           .sizes = {.heads = 8, .q_len = 1, .kv_len = 4096, .head_dim = 512, .kv_heads = 1},
                           .dtype = DType::f16,
                           .options = {.block_q = 64}};
  EXPECT_FALSE(named(kernels_of(86, 40), "sm80").defers(problem_of(spec, core::Pass::forward)));
}

// The cost model picks among the instances, so a change of costs could leave one unchecked.
TEST(Coverage, SomeCaseRunsEachInstanceOnHopper) {
  const Kernels kernels = kernels_of(kHopper, 132);
  for (const Family& family : {sm80::family(), sm90::family()}) {
    const core::Kernel& kernel = named(kernels, family.name);
    std::set<const Instance*> instances;
    prepared_kernels.clear();
    const auto prepare = [&](const core::Problem& problem) {
      if (takes(kernel, problem)) static_cast<void>(kernel.prepare(problem));
    };
    each_problem([&](const testkit::Case& spec, const core::Problem& problem) {
      prepare(problem);
      for (const Instance* instance : family.candidates(problem)) {
        if (!instance->only_for_turing) instances.insert(instance);
        if (!spec.every_block_size) continue;
        core::Problem forced = problem;
        forced.block_q = instance->block_q;
        prepare(forced);
        forced.block_q = 0;
        forced.block_kv = instance->block_kv;
        prepare(forced);
      }
    });
    for (const Instance* instance : instances) {
      EXPECT_TRUE(prepared_kernels.contains(instance->function))
          << family.name << " " << traits_of(instance->kv_format).name << " " << instance->dim << " "
          << instance->block_q << "x" << instance->block_kv << " variant " << static_cast<int>(instance->variant);
    }
  }
}

}  // namespace
}  // namespace anyattn::cuda
