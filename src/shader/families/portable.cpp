// The kernels that every device can run, with every option, in true f32.
#include <algorithm>

#include "core/block_sizes.hpp"
#include "shader/families/family.hpp"
#include "shader/planner.hpp"
#include "shader/programs.hpp"

namespace anyattn::shader {
namespace {

using enum core::Feature;

const Program& fitting(int columns, const Program* narrow, const Program* wide) {
  return columns <= narrow->columns ? *narrow : *wide;
}

// Forward's, or dq's.
const Program& row_program(const core::Problem& problem) {
  if (problem.pass == core::Pass::forward)
    return fitting(problem.value_dim, &programs::kForward, &programs::kWideForward);
  return fitting(problem.head_dim, &programs::kDq, &programs::kWideDq);
}

std::string objection(const core::Problem& problem, const drivers::Capabilities& /*device*/) {
  const Program& program = row_program(problem);
  return core::objection_to_blocks(problem, {&program.lines, 1}, {&program.step, 1});
}

// Octets change the order of summation, so the strides have no say: a row's bits must not depend on them.
Demands demands_of(const core::Problem& problem) {
  const bool in_octets = problem[core::Operand::q].dtype != core::DType::f32 && problem.head_dim % kOctetRun == 0 &&
                         problem.value_dim % kOctetRun == 0;
  return {.alignment = in_octets ? kOctet : kQuad, .in_octets = in_octets, .is_portable = true};
}

Schedule plan(const core::Problem& problem, const drivers::Capabilities& device) {
  Planner planner(problem, device, demands_of(problem));
  if (problem.pass == core::Pass::forward) return planner.forward(row_program(problem));
  const int columns = std::max(problem.head_dim, problem.value_dim);
  return planner.backward(row_program(problem), fitting(columns, &programs::kDkDv, &programs::kWideDkDv));
}

}  // namespace

constinit const Family kPortableFamily{
    .name = "portable",
    .support = {.passes = {core::Pass::forward, core::Pass::backward},
                .formats = {core::Format::f32, core::Format::f16, core::Format::bf16},
                .features = {mask, bias, bias_gradient, softcap, alibi, sinks, dropout, varlen, mixed_dtypes, value_dim,
                             wide_heads, lse_gradient, deterministic, paged, batch_invariant}},
    .runs_on = [](const drivers::Capabilities&) { return true; },
    .objection = objection,
    .plan = plan};

}  // namespace anyattn::shader
