// This family runs on every device, with every option but key_indices, in true f32.
#include <algorithm>
#include <array>
#include <optional>
#include <vector>

#include "core/block_sizes.hpp"
#include "shader/families/family.hpp"
#include "shader/families/mixed.hpp"
#include "shader/planner.hpp"
#include "shader/programs.hpp"
#include "shader/rounds.hpp"
#include "shader/tiled_forward.hpp"

namespace anyattn::shader {
namespace {

using enum core::Feature;

const Program& fitting(int columns, const Program* narrow, const Program* wide) {
  return columns <= narrow->block_d ? *narrow : *wide;
}

// Returns the programs for forward, or in backward the one for dq. The tallest comes last.
std::vector<const Program*> row_programs(const core::Problem& problem) {
  using namespace programs;
  if (is_quantised(problem)) return {&kQuantisedForward};
  switch (problem.pass) {
    case core::Pass::backward: return {&fitting(problem.head_dim, &kDq, &kWideDq)};
    case core::Pass::forward: break;
  }
  if (problem.value_dim > kForward.block_d) return {&kWideForward};
  // Compilers need not give two programs the same bits.
  if (problem.has(batch_invariant)) return {&kForward};
  return {&kForward, &kTallForward};
}

// Gives the plan for five products, unless the call is one for seven or forces another tile.
std::optional<Rounds> rounds_for(const core::Problem& problem, const drivers::Capabilities& device) {
  const Program& program = programs::kFiveProducts;
  const bool allows_tile = core::objection_to_blocks(problem, {&program.block_n, 1}, {&program.block_m, 1}).empty();
  return problem.pass == core::Pass::backward && allows_tile ? Rounds::of(problem, device) : std::nullopt;
}

std::string objection(const core::Problem& problem, const drivers::Capabilities& device) {
  if (rounds_for(problem, device)) return "";
  const std::vector<const Program*> all = row_programs(problem);
  std::vector<int> heights(all.size());
  std::ranges::transform(all, heights.begin(), &Program::block_m);
  return core::objection_to_blocks(problem, heights, {&all.front()->block_n, 1});
}

// Returns those of the row programs that have the forced height.
std::vector<const Program*> allowed_programs(const core::Problem& problem) {
  std::vector<const Program*> all = row_programs(problem);
  std::erase_if(all, [&](const Program* each) { return problem.block_q != 0 && each->block_m != problem.block_q; });
  return all;
}

// Loading vec8s changes the order of summation, so the strides have no say: a row's bits must not depend on them.
ProgramTraits traits_for(const core::Problem& problem) {
  const bool is_16_bit = std::ranges::all_of(std::array{core::Operand::q, core::Operand::k, core::Operand::v},
                                             [&](core::Operand each) { return size_of(problem[each].dtype) == 2; });
  const bool uses_vec8 =
      is_16_bit && problem.head_dim % kVec8HeadDimMultiple == 0 && problem.value_dim % kVec8HeadDimMultiple == 0;
  return {.alignment = uses_vec8 ? kVec8 : kVec4, .uses_vec8 = uses_vec8, .is_portable = true};
}

Schedule plan_backward(const core::Problem& problem, const drivers::Capabilities& device) {
  Planner planner(problem, device, traits_for(problem));
  if (const std::optional<Rounds> rounds = rounds_for(problem, device)) return rounds->plan(planner);
  const int columns = std::max(problem.head_dim, problem.value_dim);
  return planner.backward(*row_programs(problem).front(), fitting(columns, &programs::kDkDv, &programs::kWideDkDv));
}

// The times are an H200's. A compute unit holds 256 threads, and half of them take 0.7 of the time that all would.
ForwardCandidate candidate_of(const core::Problem& problem, const Program& program) {
  constexpr double kOperationsPerMicrosecond = 3e5;
  constexpr double kSmallGroupSlowness = 1.07;
  const int resident = static_cast<int>(256 / program.threads);
  const double operations = 2.0 * program.block_m * program.block_n * (problem.head_dim + program.block_d);
  const double step = operations / kOperationsPerMicrosecond;
  return {.program = &program,
          .resident = resident,
          .step_time = resident > 2 ? kSmallGroupSlowness * step : step,
          .lone_time = 0.7 * resident * step,
          .extra_steps = 0.8};
}

// The tallest wins a tie.
ForwardChoice forward_choice(const core::Problem& problem, const drivers::Capabilities& device) {
  std::vector<ForwardCandidate> candidates;
  for (const Program* each : allowed_programs(problem))
    candidates.insert(candidates.begin(), candidate_of(problem, *each));
  return fastest_forward(problem, device, candidates);
}

int tile_height(const core::Problem& problem, const drivers::Capabilities& device) {
  switch (problem.pass) {
    case core::Pass::forward: return forward_choice(problem, device).program->block_m;
    case core::Pass::backward: break;
  }
  return rounds_for(problem, device) ? programs::kFiveProducts.block_n : row_programs(problem).front()->block_m;
}

Schedule plan(const core::Problem& problem, const drivers::Capabilities& device, bool mixes) {
  switch (problem.pass) {
    case core::Pass::backward: return plan_backward(problem, device);
    case core::Pass::forward: break;
  }
  const ProgramTraits traits = traits_for(problem);
  if (mixes) return plan_mixed_batch(problem, device, traits, *allowed_programs(problem).front());
  return plan_tiled_forward(problem, device, traits, forward_choice(problem, device));
}

}  // namespace

constinit const Family kPortableFamily{.name = "portable",
                                       .support = {.passes = {core::Pass::forward, core::Pass::backward},
                                                   .formats = kEveryFormat,
                                                   .features = {mask,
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
                                                                mixed_formats,
                                                                mixed_bias,
                                                                scales,
                                                                key_ranges,
                                                                block_mask,
                                                                relative_bias,
                                                                relative_bias_gradient}},
                                       .runs_on = [](const drivers::Capabilities&) { return true; },
                                       .objection = objection,
                                       .plan = plan,
                                       .tile_height = tile_height};

}  // namespace anyattn::shader
