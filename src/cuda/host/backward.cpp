#include "cuda/host/backward.hpp"

#include <algorithm>
#include <array>
#include <utility>
#include <vector>

#include "core/rounding.hpp"
#include "cuda/host/binding.hpp"
#include "cuda/passes/passes.hpp"
#include "cuda/sm80/instances.hpp"

namespace anyattn::cuda {
namespace {

using core::Operand;

int64_t count_bias_tiles(const core::Problem& problem, const Instance& kernel) {
  const core::Axes& axes = problem[Operand::dbias].extent;
  return axes.batch * axes.head * divide_up(axes.row, kernel.block_q) * divide_up(axes.column, kernel.block_kv);
}

// A block sums one tile of dbias over all that the bias is broadcast to. With few such tiles, several blocks share each
// sum.
int count_bias_parts(const core::Problem& problem, const Instance& kernel, const Gpu& gpu) {
  constexpr int kBlocksForEachSm = 16;
  constexpr int kFewestTerms = 2;
  if (!problem[Operand::dbias] || count_bias_tiles(problem, kernel) == 0) return 1;
  const core::Axes& axes = problem[Operand::dbias].extent;
  const double terms = (axes.batch == 1 ? 1.0 * problem.batch : 1) * (axes.head == 1 ? problem.heads : 1) *
                       (axes.row == 1 ? divide_up(problem.q_len, kernel.block_q) : 1);
  const double fitting =
      1.0 * kBlocksForEachSm * gpu.multiprocessors / static_cast<double>(count_bias_tiles(problem, kernel));
  return static_cast<int>(std::max(std::min(fitting, terms / kFewestTerms), 1.0));
}

// Counts the rows of one head in RowStats.
int64_t count_padded_rows(const core::Problem& problem, int log2_tile) {
  return batch_count(problem, Side::queries) * tile_count(problem, Side::queries, 1 << log2_tile) << log2_tile;
}

bool can_afford_accumulator(const core::Problem& problem) {
  return static_cast<double>(count_padded_rows(problem, RowStats::kLog2AccumTile)) * problem.heads *
             round_up(problem.head_dim, DqAccum::kColumnStep) * sizeof(float) <=
         affordable_bytes(problem);
}

}  // namespace

const Instance& first_that_fits(const std::vector<Instance>& kernels, const core::Problem& problem, const Gpu& gpu) {
  return *std::ranges::find_if(kernels, [&](const Instance& kernel) {
    return gpu.can_run(kernel) &&
           (kernel.variant == Variant::chunked || kernel.dim >= std::max(problem.head_dim, problem.value_dim));
  });
}

bool may_sum_dq(DqSum sum, const Tiling& tiling, const core::Problem& problem) {
  const bool deterministic = problem.has(core::Feature::deterministic);
  switch (sum) {
    case DqSum::none: return true;
    case DqSum::atomic: return !deterministic && can_afford_accumulator(problem);
    // The tile mask would hide from a tile of keys whether the next one adds anything.
    case DqSum::ordered:
      return deterministic && can_afford_accumulator(problem) && !problem.has_masks() &&
             !problem.has(core::Feature::bias);
    // With bad offsets no tile of keys would run, and dq would miss its NaN.
    case DqSum::direct:
      return !problem.has(core::Feature::varlen) && problem.kv_len > 0 && problem.kv_len <= tiling.block_kv;
  }
  return false;
}

BackwardExecutable::BackwardExecutable(const core::Problem& problem, const Gpu& gpu, const Choice& choice,
                                       AccumOrder accum_order, bool wants_records)
    : Executable(problem, gpu, *choice.method, {.tile_mask = true, .index_check = true}, choice.cuts),
      // These kernels run on every GPU, so every family uses them.
      bias_gradient_(first_that_fits(sm80::instances(problem.compute_type).backward.bias_gradient, problem, gpu)),
      dq_sum_(choice.dq_sum),
      adds_dbias_(adds_dbias(*choice.method, problem)),
      accum_order_(accum_order),
      accum_columns_(has_accumulator(dq_sum_) ? round_up(problem.head_dim, DqAccum::kColumnStep) : 0),
      log2_row_tile_(has_accumulator(dq_sum_) ? RowStats::kLog2AccumTile : RowStats::kLog2Vector),
      padded_rows_(count_padded_rows(problem, log2_row_tile_)),
      row_schedule_(make_schedule(problem, gpu, Side::queries, kRowPassTile)),
      lses_(reserve_for_each_row(1)),
      deltas_(reserve_for_each_row(1)),
      records_(wants_records ? reserve_for_each_row(sizeof(StatsRecord) / sizeof(float)) : WorkspaceLayout::Part{}),
      shifts_(problem.may_have_coarse_lse() ? reserve_for_each_row(2) : WorkspaceLayout::Part{}),
      dq_accum_(reserve_for_each_row(accum_columns_)),
      turns_(dq_sum_ == DqSum::ordered ? reserve((padded_rows_ >> log2_row_tile_) * problem.heads *
                                                 DqAccum::kTurnsInBlock * int64_t{sizeof(int)})
                                       : WorkspaceLayout::Part{}),
      dq_(reserve_partials(Operand::dq, choice.cuts.key_splits)),
      dk_(reserve_partials(Operand::dk, choice.cuts.group_parts * choice.cuts.query_splits)),
      dv_(reserve_partials(Operand::dv, dk_.count)),
      dbias_(adds_dbias_ ? reserve_in_f32(Operand::dbias, 1)
                         : reserve_partials(Operand::dbias, count_bias_parts(problem, bias_gradient_, gpu))) {
  if (problem[Operand::dbias] && !adds_dbias_) make_ready(bias_gradient_);
  if (problem[Operand::d_relative_bias] && problem.heads > 0)
    relative_sums_ = reserve(relative_gradient_.emplace(problem, gpu).bytes());
}

WorkspaceLayout::Part BackwardExecutable::reserve_for_each_row(int floats) {
  return reserve(padded_rows_ * problem().heads * floats * size_of(core::DType::f32));
}

void BackwardExecutable::launch_with_partials(const Run& run, const DqAccum& dq_accum) const {
  Run partial = run;
  if (dq_.count > 1) partial.params.dq = dq_.matrix(run.workspace);
  if (dk_.count > 1) {
    partial.params.dk = dk_.matrix(run.workspace);
    partial.params.dv = dv_.matrix(run.workspace);
    partial.params.f32_results = true;
  }
  if (adds_dbias_) {
    partial.params.dbias = strided(dbias_.matrix(run.workspace).data, dbias_.layout);
    partial.params.adds_dbias = true;
    fill_with_zeros(std::array{Zeroing{partial.params.dbias, dbias_.layout.extent}}, run.stream);
  }
  if (relative_gradient_)
    partial.params.relative_sums = relative_gradient_->begin(relative_sums_.in<float>(run.workspace), run.stream);
  launch_gradients(partial, dq_accum);
}

void BackwardExecutable::sum_partials(const Run& run) const {
  std::vector<Combining> sums;
  for (const auto& [partials, whole] : {std::pair{&dq_, run.params.dq}, {&dk_, run.params.dk}, {&dv_, run.params.dv}}) {
    if (partials->count > 1) sums.push_back(partials->to_combine(run.workspace, whole, problem().compute_type));
  }
  if (dbias_.layout)
    sums.push_back(dbias_.to_combine(run.workspace, run.params.dbias, problem()[Operand::dbias].extent));
  sum_parts(sums, run.stream);
}

void BackwardExecutable::launch_bias_gradient(const Run& run) const {
  Params params = run.params;
  if (problem().q_len == 0) params.heads = 0;
  if (dbias_.count > 1) params.dbias = strided(dbias_.matrix(run.workspace).data, dbias_.layout);
  const core::Axes& axes = problem()[Operand::dbias].extent;
  const BiasExtent extent{static_cast<int>(axes.batch), static_cast<int>(axes.head), static_cast<int>(axes.row),
                          static_cast<int>(axes.column)};
  launch(bias_gradient_, {count_bias_tiles(problem(), bias_gradient_), dbias_.count}, run.stream, params, extent);
}

void BackwardExecutable::launch_kernels(Run& run) const {
  run.params.row_stats = {lses_.in<float>(run.workspace),
                          deltas_.in<float>(run.workspace),
                          records_.in<StatsRecord>(run.workspace),
                          shifts_.in<RowShift>(run.workspace),
                          padded_rows_,
                          log2_row_tile_};
  const DqAccum dq_accum{dq_sum_, accum_columns_, dq_accum_.in<float>(run.workspace), turns_.in<int>(run.workspace)};
  prepare_row_stats(run.params, problem().compute_type, problem().may_have_coarse_lse(), row_schedule_, dq_accum,
                    run.counters, run.stream);
  launch_with_partials(run, dq_accum);
  if (has_accumulator(dq_sum_))
    finish_dq(run.params, problem().compute_type, row_schedule_, dq_accum, accum_order_, run.stream);
  // Sequences without queries add nothing but a bad length's NaN, and may be too many to walk through.
  if (problem().q_len == 0 && !may_have_bad_sequences(problem())) run.params.batch = 0;
  if (problem()[Operand::dbias] && !adds_dbias_) launch_bias_gradient(run);
  sum_partials(run);
  if (relative_gradient_) {
    const Strided gradient =
        strided(run.buffers[Operand::d_relative_bias].pointer(), problem()[Operand::d_relative_bias]);
    relative_gradient_->finish(run.params, relative_sums_.in<float>(run.workspace), gradient, run.stream);
  }
  if (problem()[Operand::dsinks]) sum_sink_gradients(run.params, run.stream);
}

}  // namespace anyattn::cuda
