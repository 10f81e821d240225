// This family runs on the matrix units.
#include "shader/families/matrix.hpp"

#include <algorithm>
#include <ranges>
#include <set>
#include <utility>
#include <vector>

#include "core/block_sizes.hpp"
#include "core/error.hpp"
#include "core/rounding.hpp"
#include "shader/families/family.hpp"
#include "shader/families/mixed.hpp"
#include "shader/matrix_programs.hpp"
#include "shader/planner.hpp"
#include "shader/split_kv.hpp"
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

bool runs(const Capabilities& device, const MatrixProgram& each) {
  return each.has_nvidia_layout == device.has_nvidia_layout && each.lanes == device.subgroup_size &&
         is_built_in(device.language, *each.program) && each.shared_bytes <= device.shared_bytes &&
         each.program->threads <= device.max_threads && std::ranges::count(device.subgroup_matrices, each.unit) > 0 &&
         (device.has_fast_matrices || each.compute_type != core::DType::f32);
}

bool runs_on(const Capabilities& device) {
  return std::ranges::any_of(programs::kMatrixPrograms, [&](const auto& each) { return runs(device, each); });
}

using Programs = std::vector<const MatrixProgram*>;

// This is forward's role, or in backward that of dq.
MatrixRole role_for_rows(const core::Problem& problem) {
  switch (problem.pass) {
    case core::Pass::backward: return MatrixRole::dq;
    case core::Pass::forward: break;
  }
  return is_quantised(problem) ? MatrixRole::quantised_forward : MatrixRole::forward;
}

// Returns the device's programs for a role and the problem's compute type.
Programs programs_for(const core::Problem& problem, const Capabilities& device, MatrixRole role) {
  Programs all;
  for (const MatrixProgram& each : programs::kMatrixPrograms) {
    if (each.role == role && each.compute_type == problem.compute_type && runs(device, each)) all.push_back(&each);
  }
  return all;
}

// Returns one of them for each height that is wide enough, from the tallest down.
Programs heights_for(const core::Problem& problem, const Capabilities& device, MatrixRole role) {
  Programs heights;
  for (const MatrixProgram* each : programs_for(problem, device, role)) {
    if (each->largest_dim < std::max(problem.head_dim, problem.value_dim)) continue;
    if (heights.empty() || (each->program->block_m < heights.back()->program->block_m &&
                            each->shared_bytes == heights.back()->shared_bytes)) {
      heights.push_back(each);
    }
  }
  return heights;
}

// Leaves out those that lack the forced sizes, unless that is all of them.
Programs allowed(const core::Problem& problem, const Programs& heights, bool checks_block_kv) {
  Programs kept = heights;
  std::erase_if(kept, [&](const MatrixProgram* each) {
    return (problem.block_q != 0 && each->program->block_m != problem.block_q) ||
           (checks_block_kv && problem.block_kv != 0 && each->program->block_n != problem.block_kv);
  });
  return kept.empty() ? heights : kept;
}

Programs row_programs(const core::Problem& problem, const Capabilities& device) {
  return allowed(problem, heights_for(problem, device, role_for_rows(problem)), true);
}

std::string objection_to_blocks(const core::Problem& problem, const Programs& heights) {
  std::vector<int> rows;
  std::set<int> keys;
  for (const MatrixProgram* each : heights | std::views::reverse) {
    rows.push_back(each->program->block_m);
    if (problem.block_q == 0 || problem.block_q == rows.back()) keys.insert(each->program->block_n);
  }
  return core::objection_to_blocks(problem, rows, std::vector(keys.begin(), keys.end()));
}

std::string objection(const core::Problem& problem, const Capabilities& device) {
  const Programs all = programs_for(problem, device, role_for_rows(problem));
  if (all.empty()) {
    return fmt::format("does not support {}{} on this device", name_of(problem.compute_type),
                       is_quantised(problem) ? " from a quantised cache" : "");
  }
  const Programs heights = heights_for(problem, device, role_for_rows(problem));
  if (heights.empty()) {
    return fmt::format("has no head dim above {}", std::ranges::max(all, {}, &MatrixProgram::largest_dim)->largest_dim);
  }
  for (const core::DType stored : {problem[core::Operand::k].dtype, problem[core::Operand::v].dtype}) {
    if (is_float(stored) && stored != problem.compute_type) {
      return fmt::format("takes no {} values for products in {}", name_of(stored), name_of(problem.compute_type));
    }
  }
  if (problem.scale <= 0) return "needs a scale above 0";
  return objection_to_blocks(problem, heights);
}

ProgramTraits traits_for(const Capabilities& device, const MatrixProgram& chosen) {
  const bool is_slow = device.kind == drivers::Kind::software || chosen.compute_type == core::DType::f32;
  return {.alignment = kVec8,
          .subgroup_size = chosen.lanes,
          .work_per_operation = is_slow ? 1 : 0.25,
          .rounds_q = true,
          .column_unit = chosen.column_unit};
}

// These times are fitted to an H200. Only their ratios matter, and other GPUs are taken to have the same.
ForwardCandidate candidate_of(const core::Problem& problem, const MatrixProgram& each) {
  constexpr double kOperationsPerMicrosecond = 3.4e6;
  constexpr double kStagingRows = 24;  // Staging a key takes as long as its products with this many rows.
  constexpr int kSoftmaxColumns = 32;  // A score's exponential takes as long as this many terms of a product.
  const Program& program = *each.program;
  const int columns = round_up(problem.head_dim, each.column_unit) + round_up(problem.value_dim, each.column_unit);
  // A group of one or two subgroups waits for its loads, and runs no faster alone.
  const bool is_small = program.threads <= 2 * each.lanes;
  const double slowness = (each.compute_type == core::DType::f32 ? 5 : 1) * (is_small ? 2 : 1);
  const double step = 2 * slowness * (program.block_m + kStagingRows) * program.block_n * (columns + kSoftmaxColumns) /
                      kOperationsPerMicrosecond;
  const double start_microseconds = 1.5 + 0.02 * columns;
  return {.program = &program,
          .resident = each.resident,
          .step_time = step,
          .lone_time = step * std::min<double>(each.resident, is_small ? 4 : 1.55),
          .extra_steps = start_microseconds / (each.resident * step)};
}

ForwardChoice forward_choice(const core::Problem& problem, const Capabilities& device, const Programs& heights) {
  std::vector<ForwardCandidate> candidates;
  for (const MatrixProgram* each : heights) candidates.push_back(candidate_of(problem, *each));
  return fastest_forward(problem, device, candidates);
}

// Takes the tallest tile that is more than half full, and has a group for each compute unit. The tiles of a single
// subgroup are too slow to serve the second aim.
const MatrixProgram& backward_program(const core::Problem& problem, const Capabilities& device, Tiled tiled) {
  const bool tiles_queries = tiled == Tiled::rows;
  const Programs heights = tiles_queries ? row_programs(problem, device)
                                         : allowed(problem, heights_for(problem, device, MatrixRole::dk_dv), false);
  const int length = tiles_queries ? problem.expected_q_len : problem.expected_kv_len;
  const int64_t heads = int64_t{problem.batch} * (tiles_queries ? problem.heads : problem.kv_heads);
  for (size_t i = 0; i + 1 < heights.size(); ++i) {
    const int height = heights[i]->program->block_m;
    const bool has_fast_successor = heights[i + 1]->program->threads > heights[i + 1]->lanes;
    const bool fills = 2.0 * heads * divide_up(length, height) > 1.0 * compute_units_of(device) * heights[i]->resident;
    if (2 * int64_t{length} > height && (fills || !has_fast_successor)) return *heights[i];
  }
  return *heights.back();
}

int tile_height(const core::Problem& problem, const Capabilities& device) {
  switch (problem.pass) {
    case core::Pass::backward: return backward_program(problem, device, Tiled::rows).program->block_m;
    case core::Pass::forward: break;
  }
  return forward_choice(problem, device, row_programs(problem, device)).program->block_m;
}

// Decode reads the keys again for each of its tiles of rows. With several, it loses to tiles that are over a quarter
// full. With one, it loses only to tiles as short as one matrix, in a call that needs nothing copied or looked up
// first.
bool beats_decode(const core::Problem& problem, const Capabilities& device) {
  if (device.kind == drivers::Kind::software) return false;
  const int64_t rows = int64_t{problem.expected_q_len} * problem.group_size();
  const bool reads_keys_once = problem.group_size() == 1 || may_pack(problem, device);
  const MatrixProgram& shortest = *row_programs(problem, device).back();
  const int64_t tile_rows = reads_keys_once ? rows : problem.expected_q_len;
  if (tile_rows > programs::kTallDecode.block_m) return 4 * tile_rows > shortest.program->block_m;
  return reads_keys_once && std::cmp_equal(shortest.program->block_m, shortest.unit.m) && problem.is_plain() &&
         problem[core::Operand::q].dtype == problem.compute_type && !reads_an_unaligned_cache(problem, kVec8);
}

Schedule plan_backward(const core::Problem& problem, const Capabilities& device) {
  const MatrixProgram& dq = backward_program(problem, device, Tiled::rows);
  const MatrixProgram& dk_dv = backward_program(problem, device, Tiled::keys);
  const ProgramTraits traits = traits_for(device, dq.column_unit > dk_dv.column_unit ? dq : dk_dv);
  return Planner(problem, device, traits).backward(*dq.program, *dk_dv.program);
}

Schedule plan(const core::Problem& problem, const Capabilities& device, bool mixes) {
  switch (problem.pass) {
    case core::Pass::backward: return plan_backward(problem, device);
    case core::Pass::forward: break;
  }
  const Programs heights = row_programs(problem, device);
  if (mixes) return plan_mixed_batch(problem, device, traits_for(device, *heights.front()), *heights.front()->program);
  const ForwardChoice choice = forward_choice(problem, device, heights);
  const MatrixProgram& chosen = **std::ranges::find(heights, choice.program, &MatrixProgram::program);
  return plan_tiled_forward(problem, device, traits_for(device, chosen), choice);
}

}  // namespace

constinit const Family kSubgroupMatrixFamily{
    .name = "subgroup-matrix",
    .support = {.passes = {core::Pass::forward, core::Pass::backward},
                .formats = kEveryFormat,
                .features = {mask,         bias,          bias_gradient, softcap,       alibi,
                             sinks,        dropout,       varlen,        mixed_dtypes,  value_dim,
                             lse_gradient, deterministic, paged,         mixed_formats, mixed_bias,
                             scales,       key_ranges,    block_mask,    relative_bias, relative_bias_gradient,
                             wide_heads}},
    .runs_on = runs_on,
    .objection = objection,
    .plan = plan,
    .tile_height = tile_height,
    .beats_decode = beats_decode};

}  // namespace anyattn::shader
