#include "cuda/host/backward.hpp"

#include <algorithm>

#include "core/rounding.hpp"
#include "cuda/host/binding.hpp"
#include "cuda/passes/passes.hpp"
#include "cuda/sm80/instances.hpp"
#include "rules/visibility.h"

namespace anyattn::cuda {
namespace {

using core::Operand;

// This kernel runs on every GPU, so every family uses it.
const Instance& bias_gradient_kernel(core::DType compute_type) {
  return sm80::instances(compute_type).backward.bias_gradient;
}

void launch_bias_gradient(const core::Problem& problem, Params params, Stream stream) {
  if (problem.q_len == 0) params.heads = 0;
  const Instance& kernel = bias_gradient_kernel(problem.compute_type);
  const core::Axes& axes = problem[Operand::dbias].extent;
  const BiasExtent extent{static_cast<int>(axes.batch), static_cast<int>(axes.head), static_cast<int>(axes.row),
                          static_cast<int>(axes.column)};
  const int64_t tiles =
      axes.batch * axes.head * divide_up(axes.row, kernel.block_q) * divide_up(axes.column, kernel.block_kv);
  launch(kernel, {tiles}, stream, params, extent);
}

// Under a causal mask, blocks that each go through a whole GQA group drift apart, and then share q, d_out and dQ's
// accumulator only while all of those fit in the L2 cache. It pays to take the heads singly where one fills much of it.
bool wants_single_heads(const core::Problem& problem) {
  constexpr int64_t kCachedBytes = 8 << 20;
  const int64_t head_bytes = int64_t{problem.expected_q_len} * problem.head_dim *
                             ((2 * size_of(problem.compute_type)) + size_of(core::DType::f32));
  const bool causal = problem.window_right != rules::kUnbounded && problem.window_left == rules::kUnbounded;
  return causal && !problem.has(core::Feature::varlen) && problem.expected_kv_len <= problem.expected_q_len &&
         head_bytes > kCachedBytes / 3 && head_bytes <= 2 * kCachedBytes;
}

// A block sums dK and dV over a whole GQA group. With few KV heads that leaves too few blocks to fill the GPU, or to
// even out a causal mask, so the groups are cut into parts.
int choose_group_parts(const core::Problem& problem, const Gpu& gpu, const Tiling& tiling, bool accumulates_dq) {
  constexpr int kLongEnough = 256;  // This many query rows repay a part's extra traffic.
  const int group = problem.group_size();
  if (accumulates_dq && wants_single_heads(problem)) return group;
  const int64_t blocks =
      batch_count(problem, Side::keys) * problem.kv_heads * tile_count(problem, Side::keys, tiling.block_kv);
  const int64_t blocks_at_once = int64_t{gpu.multiprocessors} * std::max(128 / tiling.block_kv, 1);
  const int64_t wanted = blocks_at_once * (is_banded(problem) ? 7 : 3) / 4;
  int parts = 1;
  for (int more = 2; more <= group && blocks * parts < wanted; ++more) {
    if (group % more == 0 && int64_t{problem.expected_q_len} * (group / more) >= kLongEnough) parts = more;
  }
  return parts;
}

// Counts the rows of one head in RowStats.
int64_t count_padded_rows(const core::Problem& problem, int log2_tile) {
  return batch_count(problem, Side::queries) * tile_count(problem, Side::queries, 1 << log2_tile) << log2_tile;
}

}  // namespace

bool may_accumulate_dq(const core::Problem& problem) {
  constexpr double kAlwaysAffordableBytes = 64 << 20;
  constexpr double kTimesTheOperands = 3;
  double operand_bytes = 0;
  for (const Operand operand : {Operand::q, Operand::k, Operand::v, Operand::out}) {
    // Each has a gradient of its own size.
    operand_bytes += 2.0 * static_cast<double>(problem[operand].element_count()) * size_of(problem[operand].dtype);
  }
  const double accum_bytes = static_cast<double>(count_padded_rows(problem, RowStats::kLog2AccumTile)) * problem.heads *
                             round_up(problem.head_dim, DqAccum::kColumnStep) * sizeof(float);
  return !problem.has(core::Feature::deterministic) &&
         accum_bytes <= std::max(kAlwaysAffordableBytes, kTimesTheOperands * operand_bytes);
}

BackwardExecutable::BackwardExecutable(const core::Problem& problem, const Gpu& gpu, const Tiling& tiling,
                                       std::optional<AccumOrder> accum_order, bool wants_records)
    : Executable(problem, gpu, tiling, {.tile_mask = true, .index_check = true}),
      accum_order_(accum_order),
      group_parts_(choose_group_parts(problem, gpu, tiling, accum_order.has_value())),
      accum_columns_(accum_order ? round_up(problem.head_dim, DqAccum::kColumnStep) : 0),
      log2_row_tile_(accum_order ? RowStats::kLog2AccumTile : RowStats::kLog2Vector),
      padded_rows_(count_padded_rows(problem, log2_row_tile_)),
      row_schedule_(make_schedule(problem, gpu, Side::queries, kRowPassTile)),
      lses_(reserve_for_each_row(1)),
      deltas_(reserve_for_each_row(1)),
      records_(wants_records ? reserve_for_each_row(sizeof(StatsRecord) / sizeof(float)) : WorkspaceLayout::Part{}),
      shifts_(problem.may_have_coarse_lse() ? reserve_for_each_row(2) : WorkspaceLayout::Part{}),
      dq_accum_(reserve_for_each_row(accum_columns_)),
      dk_parts_(reserve_parts(Operand::dk)),
      dv_parts_(reserve_parts(Operand::dv)) {
  if (problem[Operand::dbias]) make_ready(bias_gradient_kernel(problem.compute_type));
}

WorkspaceLayout::Part BackwardExecutable::reserve_for_each_row(int floats) {
  return reserve(padded_rows_ * problem().heads * floats * size_of(core::DType::f32));
}

core::TensorLayout BackwardExecutable::parts_layout(Operand gradient) const {
  const core::Axes& whole = problem()[gradient].extent;
  return core::dense_layout(core::DType::f32, {whole.batch, whole.head * group_parts_, whole.row,
                                               padded_dim(static_cast<int>(whole.column), problem().compute_type)});
}

WorkspaceLayout::Part BackwardExecutable::reserve_parts(Operand gradient) {
  return reserve(group_parts_ == 1 ? 0 : parts_layout(gradient).element_count() * size_of(core::DType::f32));
}

void BackwardExecutable::launch_in_parts(const Run& run, const DqAccum& dq_accum) const {
  const core::TensorLayout dk = parts_layout(Operand::dk);
  const core::TensorLayout dv = parts_layout(Operand::dv);
  Run partial = run;
  partial.params.dk = matrix_at(dk_parts_.in(run.workspace), dk);
  partial.params.dv = matrix_at(dv_parts_.in(run.workspace), dv);
  partial.params.f32_results = true;
  launch_gradients(partial, dq_accum);
  sum_parts(partial.params.dk, dk.extent, group_parts_, run.params.dk, problem().compute_type, run.stream);
  sum_parts(partial.params.dv, dv.extent, group_parts_, run.params.dv, problem().compute_type, run.stream);
}

void BackwardExecutable::launch_kernels(Run& run) const {
  run.params.row_stats = {lses_.in<float>(run.workspace),
                          deltas_.in<float>(run.workspace),
                          records_.in<StatsRecord>(run.workspace),
                          shifts_.in<RowShift>(run.workspace),
                          padded_rows_,
                          log2_row_tile_};
  const DqAccum dq_accum{dq_accum_.in<float>(run.workspace), accum_columns_};
  prepare_row_stats(run.params, problem().compute_type, problem().may_have_coarse_lse(), row_schedule_, dq_accum,
                    run.counters, run.stream);
  run.params.group_parts = make_divisor(group_parts_);
  run.params.part_size = problem().group_size() / group_parts_;
  if (group_parts_ == 1) {
    launch_gradients(run, dq_accum);
  } else {
    launch_in_parts(run, dq_accum);
  }
  if (accum_order_) finish_dq(run.params, problem().compute_type, row_schedule_, dq_accum, *accum_order_, run.stream);
  // Sequences without queries add nothing but a bad length's NaN, and may be too many to walk through.
  if (problem().q_len == 0 && !has_device_lengths(problem())) run.params.batch = 0;
  if (problem()[Operand::dbias]) launch_bias_gradient(problem(), run.params, run.stream);
  if (problem()[Operand::dsinks]) sum_sink_gradients(run.params, run.stream);
}

}  // namespace anyattn::cuda
