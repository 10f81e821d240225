// This family is split-KV forward for a few queries, where the limit is the memory's speed. It runs on every device.
#include <algorithm>
#include <bit>
#include <ranges>

#include "core/block_sizes.hpp"
#include "core/error.hpp"
#include "core/rounding.hpp"
#include "rules/visibility.h"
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
constexpr int64_t kTilesToStart = 2;  // A group's prologue and epilogue cost as much as this many tiles.
// Splits that a short sequence leaves unused still cost workspace and a launch.
constexpr int64_t kMostWaves = 8;
constexpr int64_t kMostSplits = 256;
constexpr int kPartialsPerLane = 4;

int64_t packed_rows(const core::Problem& problem) { return int64_t{problem.group_size()} * problem.expected_q_len; }

const Program& program_for(const core::Problem& problem) {
  return packed_rows(problem) <= programs::kDecode.block_m ? programs::kDecode : programs::kTallDecode;
}

int64_t resident_groups(const Program& program, const drivers::Capabilities& device) {
  const int64_t typical_units = device.kind == drivers::Kind::discrete ? 96 : 16;
  const int64_t per_unit = &program == &programs::kTallDecode ? 2 : 3;  // 64 Ki registers allow this many.
  return per_unit * (device.compute_units != 0 ? device.compute_units : typical_units);
}

// A last wave of groups that is partly empty takes nearly as long as a full one.
int64_t fastest_splits(int64_t row_tiles, int64_t key_tiles, int64_t resident, int64_t most) {
  return std::ranges::min(std::views::iota(int64_t{1}, most + 1), {}, [&](int64_t splits) {
    return divide_up(row_tiles * splits, resident) * (divide_up(key_tiles, splits) + kTilesToStart);
  });
}

// Returns the logarithm of the clamped count, rounded up.
int log2_within(int64_t count, int least, int most) {
  return std::bit_width(static_cast<uint64_t>(std::clamp<int64_t>(count, least, most) - 1));
}

Decode decode_params(const core::Problem& problem, const drivers::Capabilities& device) {
  const Program& program = program_for(problem);
  const int64_t row_tiles =
      int64_t{problem.batch} * problem.kv_heads * divide_up(packed_rows(problem), program.block_m);
  const int64_t key_tiles = std::max<int64_t>(divide_up(problem.expected_kv_len, program.block_n), 1);
  const int64_t resident = resident_groups(program, device);
  const auto splits_for = [&](int64_t waves) {
    return std::clamp<int64_t>(waves * resident / std::max<int64_t>(row_tiles, 1), 1, std::min(key_tiles, kMostSplits));
  };
  int64_t longest =
      program.block_n * divide_up(key_tiles, fastest_splits(row_tiles, key_tiles, resident, splits_for(kMostWaves)));
  if (problem.may_have_uneven_keys()) longest = std::min(longest, kLongestSplit);
  const int64_t most = std::min(divide_up(key_tiles * program.block_n, longest), splits_for(kMostWaves));
  const int64_t chunks = divide_up(problem.value_dim, chunk_width(problem.v_format));
  const auto threads = static_cast<int>(program.threads);
  return {.filling_splits = static_cast<int>(std::min(splits_for(1), most)),
          .most_splits = static_cast<int>(most),
          .longest_split = static_cast<int>(longest),
          .partial_vec4s = static_cast<int>(1 + chunks * chunk_width(problem.v_format) / kVec4),
          .team_size_log2 = log2_within(chunks, threads * kDecodeLoads / program.block_n, threads),
          .combine_lanes = 1 << log2_within(most / kPartialsPerLane, 1, 32)};
}

std::string objection(const core::Problem& problem, const drivers::Capabilities& /*device*/) {
  if (problem.expected_q_len > kMostQueries) {
    return fmt::format("takes at most {} queries, not {}", kMostQueries, problem.expected_q_len);
  }
  if (int64_t{problem.q_len} * problem.group_size() >= rules::kPositionLimit) {
    return "takes fewer than 2^30 rows for each KV head";
  }
  const Program& program = program_for(problem);
  return core::objection_to_blocks(problem, {&program.block_m, 1}, {&program.block_n, 1});
}

Job split_kv_job(const core::Problem& problem, const Planner& planner, const Decode& decode, const Tensor& partials) {
  const Program& program = program_for(problem);
  Axes grid = planner.tile_grid(Tiled::rows, program.block_m, problem.group_size());
  grid.column = decode.most_splits;
  const Axes row_run{problem[Operand::cu_seqlens_q] ? 0 : 1, problem.group_size(), 0, 0};
  Job job = planner.job_with_scores(program, grid, row_run);
  // The kernel asks about these as it runs, which saves pipelines.
  job.pipeline.constants[kQueryFormat] = job.pipeline.constants[kPaged] = 0;
  job.params.decode = decode;
  job.uses[BIND_RESULT] = {partials, row_run};
  job.work_per_item = kWorkPerElement * (problem.head_dim + problem.value_dim) *
                      static_cast<double>(divide_up(problem.expected_kv_len, decode.most_splits));
  return job;
}

Schedule plan(const core::Problem& problem, const drivers::Capabilities& device) {
  Planner planner(problem, device,
                  {.alignment = std::max(chunk_width(problem.k_format), chunk_width(problem.v_format))});
  const Decode decode = decode_params(problem, device);
  const Tensor lse = planner.result(Operand::lse, Tiled::rows);
  const Tensor out = planner.result(Operand::out, Tiled::rows);
  Axes extent = out.layout.extent;
  extent.column = int64_t{kVec4} * decode.partial_vec4s * decode.most_splits;
  const Tensor partials = planner.staging().take("the splits' workspace", core::dense_layout(core::DType::f32, extent));
  planner.add(split_kv_job(problem, planner, decode, partials));

  Axes grid = planner.tile_grid(Tiled::rows, 1);
  grid.column = decode.partial_vec4s - 1;
  Job combine = planner.staging().job_with_table(programs::kCombine, grid);
  combine.params.decode = decode;
  combine.items_per_group = static_cast<int>(programs::kCombine.threads) / decode.combine_lanes;
  combine.work_per_item = kWorkPerElement * kVec4 * decode.most_splits;
  combine.uses[BIND_SOURCE] = {partials, kEachHead};
  combine.uses[BIND_LSE] = {lse, kEachHead};
  combine.uses[BIND_RESULT] = {out, kEachHead};
  planner.add(combine);
  return planner.finish(program_for(problem));
}

}  // namespace

// It lacks batch_invariant, since the splits depend on the batch.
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
