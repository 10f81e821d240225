#include "shader/lowering.hpp"

#include "core/rounding.hpp"
#include "core/tile_mask.hpp"
#include "rules/tile_mask.h"
#include "shader/programs.hpp"

namespace anyattn::shader {
namespace {

using core::Axes;
using core::Feature;
using core::Operand;

constexpr int kLog2AnyLength = 30;
constexpr int kTilesInWord = 32;

// Lowering a dense mask or a bias takes two dispatches, which cost a call with less work than this over a fiftieth.
double work_that_repays(drivers::Kind kind) {
  switch (kind) {
    case drivers::Kind::discrete: return 0x1p34;
    case drivers::Kind::integrated: return 0x1p30;
    case drivers::Kind::software: break;
  }
  return 0;
}

}  // namespace

// A block mask is checked as it is lowered, so it has a tile mask even beside key_indices, which walk none.
bool has_tile_mask(const core::Problem& problem, drivers::Kind kind, bool is_split_kv) {
  if (!core::wants_tile_mask(problem)) return false;
  if (problem.has(Feature::block_mask)) return true;
  if (problem.has(Feature::key_indices)) return false;
  if (problem.has(Feature::key_ranges)) return true;
  const double elements = 1.0 * problem.batch * problem.expected_kv_len * (problem.head_dim + problem.value_dim);
  const double uses = is_split_kv ? kWorkPerElement / 2 * problem.kv_heads : 2.0 * problem.heads * problem.q_len;
  return elements * uses >= work_that_repays(kind);
}

TileMaskShape::TileMaskShape(const core::Problem& problem)
    : tiles(core::tile_mask_extent(problem)),
      log2_rows(tiles.row == 1 ? kLog2AnyLength : rules::kLog2MaskBlock),
      log2_keys(tiles.column == 1 ? kLog2AnyLength : rules::log2_mask_tile_keys(problem.kv_len)) {
  tiles.column = ((problem.kv_len - 1) >> log2_keys) + 1;
  for (const core::Axis axis : core::kAxes) {
    if (problem[Operand::mask].stride.*axis != 0 || problem[Operand::bias].stride.*axis != 0)
      dense_tiles.*axis = tiles.*axis;
  }
}

Axes TileMaskShape::words_by_rows() const {
  return {tiles.batch, tiles.head, tiles.row, 2 * divide_up(tiles.column, kTilesInWord)};
}

Axes TileMaskShape::words_by_keys() const {
  return {tiles.batch, tiles.head, tiles.column, 2 * divide_up(tiles.row, kTilesInWord)};
}

std::vector<Job> jobs_that_lower(const core::Problem& problem, const Staging& staging, const Tensor& mask,
                                 const Tensor& bias) {
  std::vector<Job> jobs;
  if (staging.masks().by_rows.format == kAbsent) return jobs;
  const TileMaskShape shape(problem);
  if (mask.layout || bias.layout) {
    Job& job = jobs.emplace_back(staging.job_with_table(programs::kLowerDense, shape.dense_tiles));
    const Axes each_tile{1, 1, rules::kMaskBlock, int64_t{1} << shape.log2_keys};
    job.uses[BIND_MASK] = {mask, each_tile};
    job.uses[BIND_BIAS] = {bias, each_tile};
    job.work_per_item = kWorkPerElement * (rules::kMaskBlock << rules::log2_mask_tile_keys(problem.kv_len));
  }
  const Axes& tiles = shape.tiles;
  Job& job = jobs.emplace_back(staging.job_with_table(programs::kLowerByRows, {tiles.batch, tiles.head, tiles.row}));
  job.work_per_item =
      kWorkPerElement * static_cast<double>(tiles.column + int64_t{rules::kMaskBlock} * problem.range_count);
  return jobs;
}

Job job_that_transposes(const core::Problem& problem, const Staging& staging) {
  const Axes tiles = TileMaskShape(problem).tiles;
  Job job = staging.job_with_table(programs::kLowerByKeys,
                                   {tiles.batch, tiles.head, divide_up(tiles.row, kTilesInWord), tiles.column});
  job.items_per_group = static_cast<int>(programs::kLowerByKeys.threads);
  job.work_per_item = kWorkPerElement * kTilesInWord;
  job.may_overlap = true;
  return job;
}

}  // namespace anyattn::shader
