#include "cpu/kernel.hpp"

#include <string>

#include "core/block_sizes.hpp"
#include "cpu/backend.hpp"
#include "cpu/pass.hpp"
#include "cpu/pool.hpp"
#include "cpu/tiling.hpp"

namespace anyattn::cpu {
namespace {

std::unique_ptr<Pass> prepare_pass(const Setup& setup) {
  return setup.problem.pass == core::Pass::forward ? prepare_forward(setup) : prepare_backward(setup);
}

bool is_within_budget(const Pass& pass, Setup setup) {
  const uint64_t budget = budget_for_threads(setup.problem);
  if (pass.workspace_bytes <= budget || setup.threads <= 2) return true;
  setup.threads = 2;
  return pass.workspace_bytes <= budget + prepare_pass(setup)->workspace_bytes;
}

class TargetKernel final : public core::Kernel {
 public:
  explicit TargetKernel(const Target& target) : target_(target) {}

  [[nodiscard]] const char* name() const override { return target_.name; }

  [[nodiscard]] core::Support support() const override {
    using enum core::Feature;
    return {.passes = {core::Pass::forward, core::Pass::backward},
            .formats = target_.formats,
            .features = {mask, bias, bias_gradient, softcap, alibi, sinks, dropout, varlen, mixed_dtypes, value_dim,
                         wide_heads, lse_gradient, deterministic, paged, batch_invariant}};
  }

  [[nodiscard]] std::string objection(const core::Problem& problem) const override {
    return core::objection_to_blocks(problem, kQueryBlocks, kKeyBlocks);
  }

  [[nodiscard]] std::unique_ptr<core::Executable> prepare(const core::Problem& problem) const override {
    Setup setup = choose_setup(problem, *target_.routines, problem.threads > 0 ? problem.threads : num_threads());
    std::unique_ptr<Pass> pass = prepare_pass(setup);
    while (!is_within_budget(*pass, setup)) {
      economise(setup);
      pass = prepare_pass(setup);
    }
    // A caller who names a count may bring the threads too.
    if (problem.threads == 0) start_pool(setup.threads);
    return pass;
  }

 private:
  Target target_;
};

}  // namespace

std::unique_ptr<core::Kernel> make_kernel(const Target& target) { return std::make_unique<TargetKernel>(target); }

}  // namespace anyattn::cpu
