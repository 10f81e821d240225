#include "cuda/host/forward.hpp"

#include <algorithm>

#include "core/rounding.hpp"
#include "cuda/host/binding.hpp"
#include "cuda/host/filling.hpp"

namespace anyattn::cuda {

using core::Operand;

bool blocks_need_index_check(const core::Problem& problem) {
  constexpr int kFewSequences = 128;
  return problem.has(core::Feature::key_indices) ||
         (problem.has(core::Feature::varlen) && problem.batch > kFewSequences && !wants_work_list(problem));
}

ForwardExecutable::ForwardExecutable(const core::Problem& problem, const Gpu& gpu, const Choice& choice,
                                     const Needs& needs)
    : Executable(problem, gpu, *choice.method, needs, choice.cuts),
      schedule_(make_schedule(problem, gpu, Side::queries, block_q, choice.cuts)),
      splits_(choice.cuts.key_splits) {
  const int64_t rows = problem[Operand::q].extent.batch * problem.q_len;
  const int64_t tile_rows = std::min<int64_t>(schedule_.tile_size.value, problem.q_len);
  if (splits_ > 1) part_rows_ = rows * splits_;
  if (const std::optional<SplitRule>& rule = choice.cuts.listing) {
    list_ = {*rule, schedule_.tile_size, static_cast<int>(schedule_.tiles.value), nullptr, nullptr, nullptr};
    const int64_t most_splits = divide_up(problem.kv_len, rule->fewest_keys);
    part_rows_ = std::min(rows * most_splits, 2 * (int64_t{rule->most_more} + 2) * tile_rows);
    most_split_rows_ = std::min(rows, part_rows_ / 2);
    splits_ = divide_up(rule->most_more, SplitRule::kMostRounds * problem.batch);
    tiles_ = reserve(int64_t{list_.capacity} * WorkList::kTileBytes);
  } else if (const int shares = choice.cuts.shares; shares > 0) {
    most_split_rows_ = shares * tile_rows;
    part_rows_ = 2 * most_split_rows_;
    splits_ = divide_up(shares, problem.batch) + 1;
  }
  if (choice.cuts.listing || choice.cuts.shares > 0) {
    split_rows_ = reserve(most_split_rows_ * int64_t{sizeof(SplitRow)});
    split_row_count_ = reserve(sizeof(int));
  }
  if (part_rows_ == 0) return;
  const int64_t column_bytes = part_rows_ * problem.heads * size_of(core::DType::f32);
  out_ = reserve(column_bytes * padded_dim(problem.value_dim, problem.compute_type));
  states_ = reserve(column_bytes * 2);
}

WorkList ForwardExecutable::work_list(const Run& run) const {
  WorkList list = list_;
  list.tiles = tiles_.in<WorkTile>(run.workspace);
  list.split_rows = split_rows_.in<SplitRow>(run.workspace);
  list.split_row_count = split_row_count_.in<int>(run.workspace);
  return list;
}

void ForwardExecutable::launch_kernels(Run& run) const {
  Params& params = run.params;
  params.partial_out = {out_.in(run.workspace), 0, part_rows_ * params.value_dim, params.value_dim};
  params.partial_states = {states_.in(run.workspace), 0, part_rows_ * 2, 2};
  const WorkList list = work_list(run);
  params.has_device_lengths |= list.split_rows != nullptr;  // Finding a work tile then touches the workspace.
  Schedule schedule = schedule_;
  if (list.capacity > 0) {
    schedule.listed = list.tiles;
    make_work_list(params, list, run.counters, run.stream);
  } else {
    zero_counters(run.counters, run.stream);
  }
  launch_attention(run, schedule);
  if (part_rows_ == 0) return;
  core::Axes extent = problem()[Operand::out].extent;
  extent.column = params.value_dim;
  const Strided out{params.out.data,
                    params.out.batch,
                    params.out.head,
                    params.out.row,
                    1,
                    dtype_for_kernels(problem(), Operand::out)};
  combine_splits({params.partial_out, params.value_dim, splits_, out, extent, true}, params.partial_states, params.lse,
                 list, most_split_rows_, run.stream);
}

}  // namespace anyattn::cuda
