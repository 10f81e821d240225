// Forward for a few queries, where the limit is the memory's speed. It runs on every device.
#include <algorithm>
#include <bit>
#include <ranges>

#include "core/block_sizes.hpp"
#include "core/error.hpp"
#include "core/rounding.hpp"
#include "rules/visibility.h"
#include "shader/copies.hpp"
#include "shader/families/family.hpp"
#include "shader/planner.hpp"
#include "shader/programs.hpp"

namespace anyattn::shader {
namespace {

using core::Axes;
using core::Operand;
using enum core::Feature;

constexpr int kMostQueries = 16;
// Where lengths may differ, a long sequence is split at least this finely, so that it does not hold up the short ones.
constexpr int64_t kLongestSplit = 1024;
constexpr int64_t kStepsToStart = 2;  // what a group's start and end cost
// Splits that a short sequence leaves unused still cost workspace and a launch.
constexpr int64_t kMostWaves = 8;
constexpr int64_t kMostSplits = 256;
constexpr int kPartsPerLane = 4;

int64_t lines_of(const core::Problem& problem) { return int64_t{problem.group_size()} * problem.expected_q_len; }

const Program& program_for(const core::Problem& problem) {
  return lines_of(problem) <= programs::kDecode.lines ? programs::kDecode : programs::kTallDecode;
}

int64_t resident_groups(const Program& program, const drivers::Capabilities& device) {
  const int64_t typical_units = device.kind == drivers::Kind::discrete ? 96 : 16;
  const int64_t per_unit = &program == &programs::kTallDecode ? 2 : 3;  // as 64 Ki registers allow
  return per_unit * (device.compute_units != 0 ? device.compute_units : typical_units);
}

// A last wave of groups that is partly empty takes nearly as long as a full one.
int64_t fastest_splits(int64_t tiles, int64_t steps, int64_t resident, int64_t most) {
  return std::ranges::min(std::views::iota(int64_t{1}, most + 1), {}, [&](int64_t splits) {
    return divide_up(tiles * splits, resident) * (divide_up(steps, splits) + kStepsToStart);
  });
}

// Rounded up.
int log2_within(int64_t count, int least, int most) {
  return std::bit_width(static_cast<uint64_t>(std::clamp<int64_t>(count, least, most) - 1));
}

int piece_width(const core::Problem& problem) { return problem.compute_type == core::DType::f32 ? kQuad : kOctet; }

Decode decode_params(const core::Problem& problem, const drivers::Capabilities& device) {
  const Program& program = program_for(problem);
  const int64_t tiles = int64_t{problem.batch} * problem.kv_heads * divide_up(lines_of(problem), program.lines);
  const int64_t steps = std::max<int64_t>(divide_up(problem.expected_kv_len, program.step), 1);
  const int64_t resident = resident_groups(program, device);
  const auto splits_for = [&](int64_t waves) {
    return std::clamp<int64_t>(waves * resident / std::max<int64_t>(tiles, 1), 1, std::min(steps, kMostSplits));
  };
  int64_t longest = program.step * divide_up(steps, fastest_splits(tiles, steps, resident, splits_for(kMostWaves)));
  if (problem[Operand::kv_lengths] || problem[Operand::cu_seqlens_k]) longest = std::min(longest, kLongestSplit);
  const int64_t most = std::min(divide_up(steps * program.step, longest), splits_for(kMostWaves));
  const int64_t pieces = divide_up(problem.value_dim, piece_width(problem));
  const auto threads = static_cast<int>(program.threads);
  return {.filling_splits = static_cast<int>(std::min(splits_for(1), most)),
          .most_splits = static_cast<int>(most),
          .longest_split = static_cast<int>(longest),
          .part_quads = static_cast<int>(1 + pieces * piece_width(problem) / kQuad),
          .column_lanes_log2 = log2_within(pieces, threads * kPieces / program.step, threads),
          .split_lanes = 1 << log2_within(most / kPartsPerLane, 1, 32)};
}

std::string objection(const core::Problem& problem, const drivers::Capabilities& /*device*/) {
  if (problem.expected_q_len > kMostQueries) {
    return fmt::format("takes at most {} queries, not {}", kMostQueries, problem.expected_q_len);
  }
  if (int64_t{problem.q_len} * problem.group_size() >= rules::kPositionLimit) {
    return "takes fewer than 2^30 rows for each KV head";
  }
  const Program& program = program_for(problem);
  return core::objection_to_blocks(problem, {&program.lines, 1}, {&program.step, 1});
}

Job attend_job(const core::Problem& problem, const Planner& planner, const Decode& decode, const Tensor& parts) {
  const Program& program = program_for(problem);
  Axes grid = planner.tile_grid(Tiled::rows, program.lines, problem.group_size());
  grid.column = decode.most_splits;
  const Axes row_run{problem[Operand::cu_seqlens_q] ? 0 : 1, problem.group_size(), 0, 0};
  Job job = planner.job_with_scores(program, grid, row_run);
  // The kernel asks about these as it runs, which saves pipelines.
  job.pipeline.constants[kQueryFormat] = job.pipeline.constants[kPaged] = 0;
  job.params.decode = decode;
  job.uses[BIND_RESULT] = {parts, row_run};
  job.work_per_item = kWorkPerElement * (problem.head_dim + problem.value_dim) *
                      static_cast<double>(divide_up(problem.expected_kv_len, decode.most_splits));
  return job;
}

Schedule plan(const core::Problem& problem, const drivers::Capabilities& device) {
  Planner planner(problem, device, {.alignment = piece_width(problem)});
  const Decode decode = decode_params(problem, device);
  const Tensor lse = planner.result(Operand::lse, Tiled::rows);
  const Tensor out = planner.result(Operand::out, Tiled::rows);
  Axes extent = out.layout.extent;
  extent.column = int64_t{kQuad} * decode.part_quads * decode.most_splits;
  const Tensor parts = planner.staging().take("the splits' workspace", core::dense_layout(core::DType::f32, extent));
  planner.add(attend_job(problem, planner, decode, parts));

  Axes grid = planner.tile_grid(Tiled::rows, 1);
  grid.column = decode.part_quads - 1;
  Job combine = planner.staging().job_with_table(programs::kCombine, grid);
  combine.params.decode = decode;
  combine.items_per_group = static_cast<int>(programs::kCombine.threads) / decode.split_lanes;
  combine.work_per_item = kWorkPerElement * kQuad * decode.most_splits;
  combine.uses[BIND_SOURCE] = {parts, kEachHead};
  combine.uses[BIND_LSE] = {lse, kEachHead};
  combine.uses[BIND_RESULT] = {out, kEachHead};
  planner.add(combine);
  return planner.finish(program_for(problem).lines, program_for(problem).step);
}

}  // namespace

// Without batch_invariant, since the splits follow the batch.
constinit const Family kDecodeFamily{
    .name = "decode",
    .support = {.passes = {core::Pass::forward},
                .formats = {core::Format::f32, core::Format::f16, core::Format::bf16},
                .features = {mask, bias, softcap, alibi, sinks, dropout, varlen, mixed_dtypes, value_dim, wide_heads,
                             deterministic, paged}},
    .runs_on = [](const drivers::Capabilities&) { return true; },
    .objection = objection,
    .plan = plan};

}  // namespace anyattn::shader
