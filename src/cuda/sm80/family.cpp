// This family uses mma.sync and cp.async. It runs every dtype, head dim and option from Ampere on, and f16 on
// Turing.
#include "cuda/host/family.hpp"

#include <algorithm>

#include "core/rounding.hpp"
#include "cuda/host/backward.hpp"
#include "cuda/host/binding.hpp"
#include "cuda/host/filling.hpp"
#include "cuda/host/forward.hpp"
#include "cuda/sm80/instances.hpp"

namespace anyattn::cuda::sm80 {
namespace {

class Forward final : public ForwardExecutable {
 public:
  Forward(const core::Problem& problem, const Gpu& gpu, const Choice& choice)
      : ForwardExecutable(
            problem, gpu, choice,
            {.tile_mask = true, .index_check = problem.has(core::Feature::paged) || blocks_need_index_check(problem)}),
        main_(*choice.method) {
    make_ready(main_);
  }

 private:
  void launch_attention(const Run& run, const Schedule& schedule) const override {
    launch(main_, {schedule.count, slice_count(main_, problem())}, run.stream, run.params, schedule);
  }

  const Instance& main_;
};

// The main kernel makes dk and dv, and also dq if it may. Otherwise dq comes from a kernel of its own.
class Backward final : public BackwardExecutable {
 public:
  Backward(const core::Problem& problem, const Gpu& gpu, const Choice& choice)
      : BackwardExecutable(problem, gpu, choice,
                           gpu.architecture >= kHopper ? AccumOrder::by_lane : AccumOrder::by_register),
        main_(*choice.method),
        separate_dq_(first_that_fits(instances(problem.compute_type).backward.separate_dq, problem, gpu)),
        main_schedule_(make_schedule(problem, gpu, Side::keys, main_.block_kv, choice.cuts)),
        dq_schedule_(make_schedule(problem, gpu, Side::queries, separate_dq_.block_q)) {
    make_ready(main_);
    if (choice.dq_sum == DqSum::none) make_ready(separate_dq_);
  }

 private:
  void launch_gradients(const Run& run, const DqAccum& dq_accum) const override {
    launch(main_, {main_schedule_.count, slice_count(main_, problem())}, run.stream, run.params, main_schedule_,
           dq_accum);
    if (dq_accum.sum != DqSum::none) return;
    launch(separate_dq_, {dq_schedule_.count, divide_up(problem().head_dim, separate_dq_.dim)}, run.stream, run.params,
           dq_schedule_);
  }

  const Instance& main_;
  const Instance& separate_dq_;
  Schedule main_schedule_, dq_schedule_;
};

Candidates list_candidates(const core::Problem& problem) {
  const Instances& all = instances(problem.compute_type);
  Candidates found = candidates_from(*for_pass(problem, &all.forward, &all.backward.main));
  // Only some kernels read pages, an unaligned cache or a work list, and an invariant row's bits must not depend on
  // those.
  if (problem.features.has_any({core::Feature::paged, core::Feature::batch_invariant}) ||
      has_unaligned_cache(problem) || wants_work_list(problem))
    std::erase_if(found, [](const Instance* instance) { return !static_cast<const Method*>(instance)->gathers; });
  return found;
}

Choice choice_of(const Method& method, const core::Problem& problem, const Gpu& gpu) {
  if (problem.pass == core::Pass::forward) return estimate(method, DqSum::none, problem, gpu);
  for (const DqSum sum : {DqSum::direct, DqSum::atomic}) {
    if (may_sum_dq(sum, method, problem)) return estimate(method, sum, problem, gpu);
  }
  constexpr double kWithSeparateDq = 2.5;
  Choice choice = estimate(method, DqSum::none, problem, gpu);
  choice.nanoseconds *= kWithSeparateDq;
  return choice;
}

Choice choose(const Candidates& candidates, const core::Problem& problem, const Gpu& gpu) {
  const size_t count = problem.has(core::Feature::batch_invariant) ? 1 : candidates.size();
  return cheapest(std::span(candidates).first(count),
                  [&](const Method& method) { return choice_of(method, problem, gpu); });
}

// gather packs the heads of a few queries whatever modifies their scores, and reads an unaligned cache in chunks.
bool has_rivals(const core::Problem& problem) {
  return problem.pass == core::Pass::forward && problem.expected_q_len <= kFewQueries &&
         !problem.has(core::Feature::batch_invariant);
}

double nanoseconds(const Candidates& candidates, const core::Problem& problem, const Gpu& gpu) {
  return choose(candidates, problem, gpu).nanoseconds;
}

std::unique_ptr<Executable> prepare(const Candidates& candidates, const core::Problem& problem, const Gpu& gpu) {
  const auto make = for_pass(problem, &make_executable<Forward, Choice>, &make_executable<Backward, Choice>);
  return make(problem, gpu, choose(candidates, problem, gpu));
}

}  // namespace

const Instances& instances(core::DType compute_type) {
  return made_once_for(compute_type,
                       []<class T>(T /*element*/) { return Instances{forward_methods<T>(), backward_instances<T>()}; });
}

// It has no limit, since a chunked instance covers everything.
Family family() {
  using enum core::Format;
  using enum core::Feature;
  const core::Features features{mask,
                                bias,
                                bias_gradient,
                                softcap,
                                alibi,
                                sinks,
                                dropout,
                                varlen,
                                mixed_dtypes,
                                value_dim,
                                wide_heads,
                                lse_gradient,
                                deterministic,
                                paged,
                                batch_invariant,
                                key_ranges,
                                block_mask,
                                relative_bias,
                                relative_bias_gradient};
  const core::Support support{{core::Pass::forward, core::Pass::backward}, {f32, f16, bf16}, features};
  return {"sm80", support, nullptr, list_candidates, has_rivals, nanoseconds, prepare};
}

}  // namespace anyattn::cuda::sm80
