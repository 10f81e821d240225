// This family runs on every device, with every option but key_indices, in true f32.
#include <algorithm>
#include <array>

#include "core/block_sizes.hpp"
#include "shader/families/family.hpp"
#include "shader/families/mixed.hpp"
#include "shader/planner.hpp"
#include "shader/programs.hpp"
#include "shader/tiled_forward.hpp"

namespace anyattn::shader {
namespace {

using enum core::Feature;

const Program& fitting(int columns, const Program* narrow, const Program* wide) {
  return columns <= narrow->block_d ? *narrow : *wide;
}

// Returns the program for forward, or in backward the one for dq.
const Program& row_program(const core::Problem& problem) {
  if (is_quantised(problem)) {
    return fitting(problem.value_dim, &programs::kQuantisedForward, &programs::kQuantisedWideForward);
  }
  switch (problem.pass) {
    case core::Pass::forward: return fitting(problem.value_dim, &programs::kForward, &programs::kWideForward);
    case core::Pass::backward: break;
  }
  return fitting(problem.head_dim, &programs::kDq, &programs::kWideDq);
}

std::string objection(const core::Problem& problem, const drivers::Capabilities& /*device*/) {
  const Program& program = row_program(problem);
  return core::objection_to_blocks(problem, {&program.block_m, 1}, {&program.block_n, 1});
}

// Loading vec8s changes the order of summation, so the strides have no say: a row's bits must not depend on them.
ProgramTraits traits_for(const core::Problem& problem) {
  const bool is_16_bit = std::ranges::all_of(std::array{core::Operand::q, core::Operand::k, core::Operand::v},
                                             [&](core::Operand each) { return size_of(problem[each].dtype) == 2; });
  const bool uses_vec8 =
      is_16_bit && problem.head_dim % kVec8HeadDimMultiple == 0 && problem.value_dim % kVec8HeadDimMultiple == 0;
  return {.alignment = uses_vec8 ? kVec8 : kVec4, .uses_vec8 = uses_vec8, .is_portable = true};
}

Schedule plan(const core::Problem& problem, const drivers::Capabilities& device, bool mixes) {
  if (mixes) return plan_mixed_batch(problem, device, traits_for(problem), row_program(problem));
  switch (problem.pass) {
    case core::Pass::forward: return plan_tiled_forward(problem, device, traits_for(problem), {&row_program(problem)});
    case core::Pass::backward: break;
  }
  const int columns = std::max(problem.head_dim, problem.value_dim);
  Planner planner(problem, device, traits_for(problem));
  return planner.backward(row_program(problem), fitting(columns, &programs::kDkDv, &programs::kWideDkDv));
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
                                       .plan = plan};

}  // namespace anyattn::shader
