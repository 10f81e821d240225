// These families run f16 and bf16 on the matrix units.
#include <algorithm>
#include <array>
#include <utility>
#include <vector>

#include "core/block_sizes.hpp"
#include "core/error.hpp"
#include "core/rounding.hpp"
#include "shader/families/family.hpp"
#include "shader/families/mixed.hpp"
#include "shader/matrix_variants.hpp"
#include "shader/planner.hpp"

namespace anyattn::shader {
namespace {

using enum core::Feature;
using drivers::Capabilities;

// Each matrix is held either by a subgroup or by the whole group.
enum class Scope : uint8_t { subgroup, group };

bool offers_group_matrices(const Capabilities& device, const MatrixVariant& variant) {
  const Program& program = *variant.forward;
  return std::ranges::any_of(device.group_matrices, [&](const drivers::GroupMatrixShape& shape) {
    const auto divides_all = [&](uint32_t unit) {
      return program.block_n % unit == 0 && variant.largest_dim % unit == 0;
    };
    return shape.threads == program.threads && shape.unit.input == variant.unit.input &&
           program.block_m % shape.unit.m == 0 && divides_all(shape.unit.n) && divides_all(shape.unit.k);
  });
}

bool is_built_in(drivers::Language language, const Program& program) {
  switch (language) {
    case drivers::Language::spirv: return !program.spirv.empty();
    case drivers::Language::wgsl: return !program.wgsl.empty();
    case drivers::Language::msl: break;
  }
  return !program.msl.empty();
}

bool runs(const Capabilities& device, const MatrixVariant& variant, Scope scope) {
  const Program& program = *variant.forward;
  const bool is_built = is_built_in(device.language, program);
  if (!is_built || variant.shared_bytes > device.shared_bytes || program.threads > device.max_threads) return false;
  if (scope == Scope::group) {
    // lavapipe offers these matrices, but multiplies them wrongly.
    return variant.lanes == 0 && device.kind != drivers::Kind::software && offers_group_matrices(device, variant);
  }
  return variant.lanes == device.subgroup_size && std::ranges::count(device.subgroup_matrices, variant.unit) > 0;
}

template <Scope scope>
bool runs_on(const Capabilities& device) {
  return std::ranges::any_of(programs::kMatrixVariants, [&](const auto& each) { return runs(device, each, scope); });
}

// Returns the first variant that is wide enough, or else the widest. It is null if the device has none for the dtype.
const MatrixVariant* variant_for(const core::Problem& problem, const Capabilities& device, Scope scope) {
  const MatrixVariant* widest = nullptr;
  for (const MatrixVariant& variant : programs::kMatrixVariants) {
    if (variant.unit.input != problem.compute_type || !runs(device, variant, scope)) continue;
    if (variant.largest_dim >= std::max(problem.head_dim, problem.value_dim)) return &variant;
    if (widest == nullptr || variant.largest_dim > widest->largest_dim) widest = &variant;
  }
  return widest;
}

bool has_falling_rows(const core::Problem& problem) {
  using enum core::Operand;
  return std::ranges::any_of(std::array{q, k, v, out},
                             [&](core::Operand each) { return problem[each].stride.row < 0; });
}

const Program& forward_program(const core::Problem& problem, const Capabilities& device, const MatrixVariant& variant) {
  if (is_quantised(problem)) return *variant.quantised_forward;
  const Program* shorter = variant.short_forward;
  if (shorter == nullptr) return *variant.forward;
  if (problem.block_q != 0) return problem.block_q == shorter->block_m ? *shorter : *variant.forward;
  const int64_t groups = int64_t{problem.batch} * problem.heads * divide_up(problem.expected_q_len, shorter->block_m);
  const bool suits = std::cmp_less_equal(groups, device.compute_units) || problem.expected_q_len <= shorter->block_m;
  return suits ? *shorter : *variant.forward;
}

template <Scope scope>
std::string objection(const core::Problem& problem, const Capabilities& device) {
  const MatrixVariant* variant = variant_for(problem, device, scope);
  if (variant == nullptr) return fmt::format("does not support {} on this device", name_of(problem.compute_type));
  if (std::max(problem.head_dim, problem.value_dim) > variant->largest_dim) {
    return fmt::format("has no head dim above {}", variant->largest_dim);
  }
  for (const core::DType stored : {problem[core::Operand::k].dtype, problem[core::Operand::v].dtype}) {
    if (is_float(stored) && stored != problem.compute_type) {
      return fmt::format("takes no {} values for products in {}", name_of(stored), name_of(problem.compute_type));
    }
  }
  if (problem.scale <= 0) return "needs a scale above 0";
  if (scope == Scope::group && has_falling_rows(problem)) return "takes no negative row stride";
  if (scope == Scope::group && reads_an_unaligned_cache(problem, kVec8)) return "takes no cache that is not aligned";
  switch (problem.pass) {
    case core::Pass::backward:
      return core::objection_to_blocks(problem, {&variant->dq->block_m, 1}, {&variant->dq->block_n, 1});
    case core::Pass::forward: break;
  }
  std::vector heights = {variant->forward->block_m};
  if (variant->short_forward != nullptr && !is_quantised(problem))
    heights.insert(heights.begin(), variant->short_forward->block_m);
  return core::objection_to_blocks(problem, heights, {&forward_program(problem, device, *variant).block_n, 1});
}

template <Scope scope>
Schedule plan(const core::Problem& problem, const Capabilities& device, bool mixes) {
  const MatrixVariant& variant = *variant_for(problem, device, scope);
  const bool is_emulated = device.kind == drivers::Kind::software;
  const ProgramTraits traits{.alignment = kVec8,
                             .subgroup_size = variant.lanes,
                             .work_per_operation = is_emulated ? 1 : 0.25,
                             .rounds_q = true};
  if (mixes) return plan_mixed_batch(problem, device, traits, forward_program(problem, device, variant));
  Planner planner(problem, device, traits);
  switch (problem.pass) {
    case core::Pass::forward: return planner.forward(forward_program(problem, device, variant));
    case core::Pass::backward: break;
  }
  return planner.backward(*variant.dq, *variant.dk_dv);
}

}  // namespace

constinit const Family kGroupMatrixFamily{
    .name = "group-matrix",
    .support = {.passes = {core::Pass::forward},
                .formats = {core::Format::f16, core::Format::bf16},
                .features = {mask, bias, softcap, alibi, sinks, dropout, varlen, value_dim, deterministic, mixed_bias,
                             key_ranges, block_mask, relative_bias}},
    .runs_on = runs_on<Scope::group>,
    .objection = objection<Scope::group>,
    .plan = plan<Scope::group>};

constinit const Family kSubgroupMatrixFamily{
    .name = "subgroup-matrix",
    .support = {.passes = {core::Pass::forward, core::Pass::backward},
                .formats = {core::Format::f16, core::Format::bf16, core::Format::e4m3, core::Format::q8_0,
                            core::Format::q4_0},
                .features = {mask,         bias,          bias_gradient, softcap,       alibi,
                             sinks,        dropout,       varlen,        mixed_dtypes,  value_dim,
                             lse_gradient, deterministic, paged,         mixed_formats, mixed_bias,
                             scales,       key_ranges,    block_mask,    relative_bias, relative_bias_gradient}},
    .runs_on = runs_on<Scope::subgroup>,
    .objection = objection<Scope::subgroup>,
    .plan = plan<Scope::subgroup>};

}  // namespace anyattn::shader
