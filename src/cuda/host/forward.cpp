#include "cuda/host/forward.hpp"

#include "cuda/host/binding.hpp"

namespace anyattn::cuda {

ForwardExecutable::ForwardExecutable(const core::Problem& problem, const Gpu& gpu, const Choice& choice,
                                     bool checks_indices)
    : Executable(problem, gpu, *choice.method, {.tile_mask = true, .index_check = checks_indices}, choice.cuts),
      out_(reserve_partials(core::Operand::out, choice.cuts.key_splits)),
      states_(reserve_partials(core::Operand::out, choice.cuts.key_splits, 2)) {}

void ForwardExecutable::launch_kernels(Run& run) const {
  if (out_.count == 1) {
    launch_attention(run);
    return;
  }
  Run partial = run;
  partial.params.out = out_.matrix(run.workspace);
  partial.params.lse = strided(states_.matrix(run.workspace).data, states_.layout);
  partial.params.f32_results = true;
  launch_attention(partial);
  const core::DType dtype = problem()[core::Operand::out].dtype;
  combine_splits(out_.to_combine(run.workspace, run.params.out, dtype), states_.matrix(run.workspace), run.params.lse,
                 run.stream);
}

}  // namespace anyattn::cuda
