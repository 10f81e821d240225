// This family uses mma.sync and cp.async. It runs every dtype, head dim and option on every GPU from Ampere on.
#include "cuda/host/family.hpp"

#include <algorithm>

#include "core/rounding.hpp"
#include "cuda/host/backward.hpp"
#include "cuda/host/binding.hpp"
#include "cuda/host/executable.hpp"
#include "cuda/sm80/instances.hpp"

namespace anyattn::cuda::sm80 {
namespace {

// Gives the number of blocks among which one tile's `columns` are divided.
int slice_count(const Tiling& tiling, int columns) { return divide_up(columns, tiling.dim); }

// Each block can look through a few offsets in less time than another launch takes.
bool needs_index_check(const core::Problem& problem) {
  constexpr int kFewSequences = 128;
  return problem.has(core::Feature::paged) || problem.batch > kFewSequences;
}

class Forward final : public Executable {
 public:
  Forward(const core::Problem& problem, const Gpu& gpu, const Instance& instance)
      : Executable(problem, gpu, instance, {.tile_mask = true, .index_check = needs_index_check(problem)}),
        instance_(instance),
        schedule_(make_schedule(problem, gpu, Side::queries, instance.block_q)) {
    make_ready(instance);
  }

 private:
  void launch_kernels(Run& run) const override {
    launch(instance_, {schedule_.count, slice_count(instance_, problem().value_dim)}, run.stream, run.params,
           schedule_);
  }

  Instance instance_;
  Schedule schedule_;
};

// The main kernel makes dk and dv, and sums dq by atomics; where it may not, dq comes from a kernel of its own.
class Backward final : public BackwardExecutable {
 public:
  Backward(const core::Problem& problem, const Gpu& gpu, const Instance& instance)
      : BackwardExecutable(problem, gpu, instance,
                           may_accumulate_dq(problem) ? std::optional(AccumOrder::by_register) : std::nullopt),
        main_(instance),
        ordered_dq_(instances(problem.compute_type).backward.ordered_dq),
        main_schedule_(make_schedule(problem, gpu, Side::keys, main_.block_kv, group_parts())),
        dq_schedule_(make_schedule(problem, gpu, Side::queries, ordered_dq_.block_q)) {
    make_ready(main_);
    if (!may_accumulate_dq(problem)) make_ready(ordered_dq_);
  }

 private:
  void launch_gradients(const Run& run, const DqAccum& dq_accum) const override {
    const int slices = slice_count(main_, std::max(problem().head_dim, problem().value_dim));
    launch(main_, {main_schedule_.count, slices}, run.stream, run.params, main_schedule_, dq_accum);
    if (may_accumulate_dq(problem())) return;
    launch(ordered_dq_, {dq_schedule_.count, slice_count(ordered_dq_, problem().head_dim)}, run.stream, run.params,
           dq_schedule_);
  }

  Instance main_, ordered_dq_;
  Schedule main_schedule_, dq_schedule_;
};

Candidates list_candidates(const core::Problem& problem) {
  const Instances& all = instances(problem.compute_type);
  Candidates found = candidates_from(*for_pass(problem, &all.forward, &all.backward.main));
  // Only general kernels read pages or an unaligned cache, and an invariant row's bits must not depend on either.
  if (problem.features.has_any({core::Feature::paged, core::Feature::batch_invariant}) || has_unaligned_cache(problem))
    std::erase_if(found, [](const Instance* instance) { return instance->variant == Variant::plain; });
  return found;
}

std::unique_ptr<core::Executable> prepare(const Candidates& candidates, const core::Problem& problem, const Gpu& gpu) {
  const auto make = for_pass(problem, &make_executable<Forward, Instance>, &make_executable<Backward, Instance>);
  return make(problem, gpu, *candidates.front());
}

}  // namespace

const Instances& instances(core::DType compute_type) {
  return made_once_for(
      compute_type, []<class T>(T /*element*/) { return Instances{forward_instances<T>(), backward_instances<T>()}; });
}

// It has no limit, since a chunked instance covers everything.
Family family() {
  using enum core::Format;
  using enum core::Feature;
  const core::Features features{mask,       bias,         bias_gradient, softcap,      alibi,
                                sinks,      dropout,      varlen,        mixed_dtypes, value_dim,
                                wide_heads, lse_gradient, deterministic, paged,        batch_invariant};
  const core::Support support{{core::Pass::forward, core::Pass::backward}, {f32, f16, bf16}, features};
  return {"sm80", support, nullptr, list_candidates, prepare};
}

}  // namespace anyattn::cuda::sm80
