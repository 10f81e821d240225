// This family runs on the matrix units.
#include <algorithm>
#include <array>
#include <set>
#include <span>
#include <vector>

#include "core/block_sizes.hpp"
#include "core/error.hpp"
#include "core/rounding.hpp"
#include "shader/families/family.hpp"
#include "shader/families/mixed.hpp"
#include "shader/matrix_variants.hpp"
#include "shader/planner.hpp"
#include "shader/tiled_forward.hpp"

namespace anyattn::shader {
namespace {

using enum core::Feature;
using drivers::Capabilities;

bool is_built_in(drivers::Language language, const Program& program) {
  switch (language) {
    case drivers::Language::spirv: return !program.spirv.empty();
    case drivers::Language::wgsl: return !program.wgsl.empty();
    case drivers::Language::msl: break;
  }
  return !program.msl.empty();
}

bool runs(const Capabilities& device, const MatrixVariant& variant) {
  const Program& program = *variant.forward.front();
  return is_built_in(device.language, program) && variant.shared_bytes <= device.shared_bytes &&
         program.threads <= device.max_threads && variant.lanes == device.subgroup_size &&
         std::ranges::count(device.subgroup_matrices, variant.unit) > 0 &&
         (device.has_nvidia_layout || !variant.needs_nvidia_layout) &&
         (device.has_fast_matrices || variant.compute_type != core::DType::f32);
}

bool runs_on(const Capabilities& device) {
  return std::ranges::any_of(programs::kMatrixVariants, [&](const auto& each) { return runs(device, each); });
}

std::vector<const Program*> present(std::span<const Program* const> list) {
  return {list.begin(), std::ranges::find(list, nullptr)};
}

// Returns the programs for forward, or in backward those for dq.
std::vector<const Program*> row_programs(const core::Problem& problem, const MatrixVariant& variant) {
  switch (problem.pass) {
    case core::Pass::backward: return present(variant.dq);
    case core::Pass::forward: break;
  }
  return present(is_quantised(problem) ? variant.quantised_forward : variant.forward);
}

// Returns the first variant that is wide enough, or else the widest. It is null if the device has none for the dtype.
const MatrixVariant* variant_for(const core::Problem& problem, const Capabilities& device) {
  const MatrixVariant* widest = nullptr;
  for (const MatrixVariant& variant : programs::kMatrixVariants) {
    if (variant.compute_type != problem.compute_type || !runs(device, variant)) continue;
    if (row_programs(problem, variant).empty()) continue;
    if (variant.largest_dim >= std::max(problem.head_dim, problem.value_dim)) return &variant;
    if (widest == nullptr || variant.largest_dim > widest->largest_dim) widest = &variant;
  }
  return widest;
}

// Returns those of the row programs that have the forced sizes.
std::vector<const Program*> allowed_programs(const core::Problem& problem, const MatrixVariant& variant) {
  std::vector<const Program*> all = row_programs(problem, variant);
  std::erase_if(all, [&](const Program* each) {
    return (problem.block_q != 0 && each->block_m != problem.block_q) ||
           (problem.block_kv != 0 && each->block_n != problem.block_kv);
  });
  return all;
}

std::string objection_to_blocks(const core::Problem& problem, const MatrixVariant& variant) {
  std::set<int> heights;
  std::set<int> widths;
  for (const Program* each : row_programs(problem, variant)) {
    heights.insert(each->block_m);
    if (problem.block_q == 0 || problem.block_q == each->block_m) widths.insert(each->block_n);
  }
  return core::objection_to_blocks(problem, std::vector(heights.begin(), heights.end()),
                                   std::vector(widths.begin(), widths.end()));
}

std::string objection(const core::Problem& problem, const Capabilities& device) {
  const MatrixVariant* variant = variant_for(problem, device);
  if (variant == nullptr) {
    return fmt::format("does not support {}{} on this device", name_of(problem.compute_type),
                       is_quantised(problem) ? " from a quantised cache" : "");
  }
  if (std::max(problem.head_dim, problem.value_dim) > variant->largest_dim) {
    return fmt::format("has no head dim above {}", variant->largest_dim);
  }
  for (const core::DType stored : {problem[core::Operand::k].dtype, problem[core::Operand::v].dtype}) {
    if (is_float(stored) && stored != problem.compute_type) {
      return fmt::format("takes no {} values for products in {}", name_of(stored), name_of(problem.compute_type));
    }
  }
  if (problem.scale <= 0) return "needs a scale above 0";
  return objection_to_blocks(problem, *variant);
}

ProgramTraits traits_for(const Capabilities& device, const MatrixVariant& variant) {
  const bool is_slow = device.kind == drivers::Kind::software || variant.compute_type == core::DType::f32;
  return {.alignment = kVec8,
          .subgroup_size = variant.lanes,
          .work_per_operation = is_slow ? 1 : 0.25,
          .rounds_q = true,
          .column_unit = variant.largest_dim <= 128 ? 16 : (variant.largest_dim <= 256 ? 32 : 64)};
}

ForwardCandidate candidate_of(const Program& program) {
  const double step = 0.9 * program.block_m * program.block_n * program.block_d / (128 * 32 * 128);
  return {.program = &program, .resident = static_cast<int>(256 / std::max(program.threads, 32U)), .step_time = step * (1 + 32.0 / program.block_m), .lone_time = 0.9};
}

Schedule plan(const core::Problem& problem, const Capabilities& device, bool mixes) {
  const MatrixVariant& variant = *variant_for(problem, device);
  const ProgramTraits traits = traits_for(device, variant);
  const std::vector<const Program*> allowed = allowed_programs(problem, variant);
  if (mixes) return plan_mixed_batch(problem, device, traits, *allowed.front());
  switch (problem.pass) {
    case core::Pass::backward: return Planner(problem, device, traits).backward(*allowed.front(), *variant.dk_dv.front());
    case core::Pass::forward: break;
  }
  std::vector<ForwardCandidate> candidates;
  for (const Program* each : allowed) candidates.push_back(candidate_of(*each));
  return plan_tiled_forward(problem, device, traits, fastest_forward(problem, device, candidates));
}

}  // namespace

constinit const Family kSubgroupMatrixFamily{
    .name = "subgroup-matrix",
    .support = {.passes = {core::Pass::forward, core::Pass::backward},
                .formats = kEveryFormat,
                .features = {mask,         bias,          bias_gradient, softcap,       alibi,
                             sinks,        dropout,       varlen,        mixed_dtypes,  value_dim,
                             lse_gradient, deterministic, paged,         mixed_formats, mixed_bias,
                             scales,       key_ranges,    block_mask,    relative_bias, relative_bias_gradient, wide_heads}},
    .runs_on = runs_on,
    .objection = objection,
    .plan = plan};

}  // namespace anyattn::shader
