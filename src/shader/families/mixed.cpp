#include "shader/families/mixed.hpp"

#include <algorithm>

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
  if (int64_t{problem.q_len} * problem.group_size() >= rules::kPositionLimit) return false;
  // With no more keys than queries in all, the batch is one of prompts.
  const bool has_past_keys = !problem[Operand::cu_seqlens_k] || problem.kv_len > problem.q_len;
  const int64_t most_beside_a_short_one = int64_t{problem.batch - 1} * problem.expected_q_len;
  return has_past_keys && problem.q_len <= most_beside_a_short_one + short_rows_of(problem);
}

Schedule plan_mixed_batch(const core::Problem& problem, const drivers::Capabilities& device, ProgramTraits traits,
                          const Program& tiled) {
  const SplitKv split_kv(problem, device, short_rows_of(problem));
  traits.alignment = std::max(traits.alignment, split_kv.alignment());
  Planner planner(problem, device, traits);
  const Tensor lse = planner.result(Operand::lse, Tiled::rows);
  const Tensor out = planner.result(Operand::out, Tiled::rows);
  Job job = planner.forward_job(tiled, lse, out);
  job.params.attention.short_rows = short_rows_of(problem);
  planner.add(job);
  split_kv.add_jobs(planner, lse, out, true);
  return planner.finish(tiled);
}

}  // namespace anyattn::shader
