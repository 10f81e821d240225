#include "shader/lowering.hpp"

#include <algorithm>
#include <utility>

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
constexpr int kLeastOrderedRows = 32;  // No GPU has programs with shorter tiles.

// Lowering a dense mask or a bias takes a few dispatches, which a call with less work than this would feel.
double work_that_repays(drivers::Kind kind) {
  switch (kind) {
    case drivers::Kind::discrete: return 0x1p34;
    case drivers::Kind::integrated: return 0x1p30;
    case drivers::Kind::software: break;
  }
  return 0;
}

}  // namespace

// A block mask is checked as it is lowered, so it has a tile mask even beside key_indices, which walk none. Split-KV is
// too quick to repay a search of a dense mask.
Lowering lowering_for(const core::Problem& problem, drivers::Kind kind, bool is_split_kv) {
  if (!core::wants_tile_mask(problem)) return Lowering::none;
  const double scores = 1.0 * problem.batch * problem.heads * problem.expected_q_len * problem.expected_kv_len;
  if (!is_split_kv && 2 * scores * (problem.head_dim + problem.value_dim) >= work_that_repays(kind))
    return problem.has(Feature::varlen) ? Lowering::tile_mask : Lowering::ordered;
  const bool walks_ranges = problem.has(Feature::key_ranges) && !problem.has(Feature::key_indices);
  return walks_ranges || problem.has(Feature::block_mask) ? Lowering::tile_mask : Lowering::none;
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

Axes TileMaskShape::order(int length) const {
  return {tiles.batch, tiles.head, 1,
          std::min<int64_t>(divide_up(length, kLeastOrderedRows), programs::kOrder.threads)};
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

// With more tiles than there is room for, the last of them are a small part of the work.
std::optional<Job> job_that_orders(const core::Problem& problem, const Staging& staging, Job& tiled_job, Tiled tiled,
                                   int block_m) {
  View order = staging.order(tiled);
  if (order.columns == 0 || std::cmp_greater(tiled_job.grid.row, order.columns)) return {};
  const Axes tiles = TileMaskShape(problem).tiles;
  if ((tiled == Tiled::rows ? tiles.row : tiles.column) == 1) return {};
  order.columns = tiled_job.grid.row;
  Job job = staging.job_with_table(programs::kOrder, {tiles.batch, tiles.head});
  job.params.masks.order = tiled_job.params.masks.order = order;
  job.params.ordered_rows = block_m;
  job.params.outputs = tiled == Tiled::keys ? kDk : 0;
  job.work_per_item = kWorkPerElement * order.columns * order.columns;
  return job;
}

}  // namespace anyattn::shader
