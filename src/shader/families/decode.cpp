// This family is split-KV forward, where the limit is the memory's speed: for a few queries, or for any number that
// each list their own keys. It runs on every device.
#include "core/block_sizes.hpp"
#include "core/error.hpp"
#include "rules/visibility.h"
#include "shader/families/family.hpp"
#include "shader/split_kv.hpp"

namespace anyattn::shader {
namespace {

using enum core::Feature;

std::string objection(const core::Problem& problem, const drivers::Capabilities& device) {
  if (!problem.has(key_indices)) {
    // A row must have the same bits in a prompt, which this family takes only if its rows list their keys.
    if (problem.has(batch_invariant)) return "supports batch_invariant only with key_indices";
    if (problem.expected_q_len > kMostDecodeQueries) {
      return fmt::format("takes at most {} queries, not {}", kMostDecodeQueries, problem.expected_q_len);
    }
  }
  if (int64_t{problem.q_len} * problem.group_size() >= rules::kPositionLimit) {
    return "takes fewer than 2^30 rows for each KV head";
  }
  const Program& program = SplitKv(problem, device).program();
  return core::objection_to_blocks(problem, {&program.block_m, 1}, {&program.block_n, 1});
}

Schedule plan(const core::Problem& problem, const drivers::Capabilities& device, bool /*mixes*/) {
  const SplitKv split_kv(problem, device);
  Planner planner(problem, device, {.alignment = split_kv.alignment(), .is_split_kv = true});
  const Tensor lse = planner.result(core::Operand::lse, Tiled::rows);
  const Tensor out = planner.result(core::Operand::out, Tiled::rows);
  split_kv.add_combine(planner, split_kv.add_splits(planner, out), lse, out);
  return planner.finish(split_kv.program());
}

}  // namespace

constinit const Family kDecodeFamily{
    .name = "decode",
    .support = {.passes = {core::Pass::forward},
                .formats = kEveryFormat,
                .features = {mask,          bias,        softcap,         alibi,         sinks,
                             dropout,       varlen,      mixed_dtypes,    value_dim,     wide_heads,
                             deterministic, paged,       batch_invariant, mixed_formats, mixed_bias,
                             scales,        key_indices, key_ranges,      block_mask,    relative_bias}},
    .runs_on = [](const drivers::Capabilities&) { return true; },
    .objection = objection,
    .plan = plan};

}  // namespace anyattn::shader
