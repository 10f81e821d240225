#include "shader/families/mixed.hpp"

#include <algorithm>

#include "core/rounding.hpp"
#include "rules/visibility.h"
#include "shader/split_kv.hpp"

namespace anyattn::shader {
namespace {

using core::Operand;

// Split-KV reads the keys again for every few rows of packed GQA. Beyond this many, the tiled programs are faster.
constexpr int kMostPackedRows = 32;

int short_rows_of(const core::Problem& problem) {
  return std::clamp(kMostPackedRows / problem.group_size(), 1, kMostDecodeQueries);
}

}  // namespace

bool may_be_mixed_batch(const core::Problem& problem) {
  if (problem.pass != core::Pass::forward || !problem[Operand::cu_seqlens_q] || problem.batch < 2) return false;
  if (problem.has(core::Feature::batch_invariant) || problem.block_q != 0 || problem.block_kv != 0) return false;
  if (problem.expected_q_len <= kMostDecodeQueries) return false;  // Every sequence then gains from split-KV.
  if (int64_t{problem.q_len} * problem.group_size() >= rules::kPositionLimit) return false;
  // With no more keys than queries in all, the batch is one of prompts.
  const bool has_past_keys = !problem[Operand::cu_seqlens_k] || problem.kv_len > problem.q_len;
  const int64_t most_beside_a_short_one = int64_t{problem.batch - 1} * problem.expected_q_len;
  return has_past_keys && problem.q_len <= most_beside_a_short_one + short_rows_of(problem);
}

Schedule plan_mixed_batch(const core::Problem& problem, const drivers::Capabilities& device, ProgramTraits traits,
                          const Program& tiled) {
  const int short_rows = short_rows_of(problem);
  const SplitKv split_kv(problem, device, short_rows);
  traits.alignment = std::max(traits.alignment, split_kv.alignment());
  Planner planner(problem, device, traits, {short_rows, tiled.block_m});
  const Tensor lse = planner.result(Operand::lse, Tiled::rows);
  const Tensor out = planner.result(Operand::out, Tiled::rows);

  // The tiles that the rows would fill come first. Any sequence may add a ragged one, but few do, and even a group that
  // finds no tile needs a whole compute unit. Those groups therefore come last, when split-KV leaves units idle.
  const int64_t most_long = std::min(problem.batch, problem.q_len / (short_rows + 1));
  const int64_t most_tiles = (problem.q_len + most_long * (tiled.block_m - 1)) / tiled.block_m;
  Job likely = planner.forward_job(tiled, lse, out);
  likely.pipeline.constants[kMixedBatch] = 1;
  likely.grid.row = std::min<int64_t>(divide_up(problem.q_len, tiled.block_m), most_tiles);
  likely.params.tiles_from_end = static_cast<int>(likely.grid.row);
  Job unlikely = likely;
  unlikely.grid.row = most_tiles - likely.grid.row;
  unlikely.params.tiles_from_end = static_cast<int>(most_tiles);
  // Counting them all would cut most calls into more submissions. At worst, one takes twice its limit.
  unlikely.work_per_item *= 0.5 * static_cast<double>(mean_keys(problem)) / std::max(problem.expected_kv_len, 1);
  unlikely.may_overlap = true;

  planner.add(likely);
  const Tensor partials = split_kv.add_splits(planner, out);
  planner.add(unlikely);
  split_kv.add_combine(planner, partials, lse, out);
  return planner.finish(tiled);
}

}  // namespace anyattn::shader
