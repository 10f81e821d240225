#include "cuda/host/filling.hpp"

#include <algorithm>
#include <cmath>

#include "core/rounding.hpp"
#include "cuda/host/binding.hpp"

namespace anyattn::cuda {
namespace {

using core::Feature;

int keys_of_tile(const core::Problem& problem) {
  return problem.has(Feature::key_indices) ? static_cast<int>(problem[core::Operand::key_indices].extent.column)
                                           : typical_keys_in_use(problem);
}

// Applies the rule to sequences that are equally long.
int even_splits(const SplitRule& rule, const Method& method, const core::Problem& problem, int packed_heads) {
  const int64_t all_tiles = query_tiles(problem, method.block_q, packed_heads);
  if (all_tiles == 0) return 1;
  const int keys = keys_of_tile(problem);
  const auto tiles = static_cast<float>(all_tiles * packed_heads) / static_cast<float>(problem.heads);
  const auto longest = static_cast<float>(keys);
  return std::max(divide_up(keys, rule.split_size({tiles, tiles * longest, longest})), 1);
}

}  // namespace

bool wants_work_list(const core::Problem& problem) {
  constexpr int kFewKeys = 512;
  const bool may_differ = problem.has(Feature::varlen) || problem.may_have_uneven_keys();
  // The longest sequence of a varlen batch may have most of the keys.
  const int keys = is_varlen(problem, Side::keys) ? problem.expected_kv_len : typical_keys_in_use(problem);
  return may_differ && problem.batch > 1 && problem.reads_a_cache() && keys > kFewKeys &&
         !problem.features.has_any({Feature::batch_invariant, Feature::key_indices});
}

QueryMix query_mix(const core::Problem& problem) {
  if (!problem.has(Feature::varlen)) return {problem.expected_q_len, 0};
  const int batch = std::max(problem.batch, 1);
  const int mean = divide_up(problem.q_len, batch);
  const int more =
      problem.expected_q_len > 2 * int64_t{mean} ? std::clamp(problem.q_len - batch, 0, problem.expected_q_len) : 0;
  return {divide_up(problem.q_len - more, batch), more};
}

// A decode costs about as much as a prompt's tile of 64 rows.
int typical_queries(const core::Problem& problem) {
  const auto [usual, more] = query_mix(problem);
  return int64_t{more} * problem.group_size() > int64_t{64} * problem.batch ? more : usual;
}

int64_t query_tiles(const core::Problem& problem, int block_q, int packed_heads) {
  const auto [usual, more] = query_mix(problem);
  const int size = queries_in_tile(problem, block_q, packed_heads);
  return ((int64_t{problem.batch} * divide_up(usual, size)) + divide_up(more, size)) * (problem.heads / packed_heads);
}

int best_packed_heads(const core::Problem& problem, int block_q) {
  int best = 1;
  for (int heads = 2; heads <= std::min(problem.group_size(), block_q); ++heads) {
    if (problem.group_size() % heads == 0 && query_tiles(problem, block_q, heads) < query_tiles(problem, block_q, best))
      best = heads;
  }
  return best;
}

int resident_blocks(const Method& method, int shared_bytes, const Gpu& gpu) {
  constexpr int kReservedBytes = 1024;  // The driver takes this much shared memory for each block.
  const int fitting = (gpu.shared_bytes + kReservedBytes) / (shared_bytes + kReservedBytes);
  return gpu.multiprocessors * std::clamp(fitting, 1, method.latency.blocks_per_sm);
}

SplitRule split_rule(const Method& method, const core::Problem& problem, int packed_heads, int blocks,
                     int fewest_keys) {
  const int sets = std::max(problem.heads / packed_heads, 1) * slice_count(method, problem);
  const float slots = static_cast<float>(blocks) / static_cast<float>(sets);
  // The tiles that are split have at most twice as many parts as splitting adds.
  const double rows = std::min(queries_in_tile(problem, method.block_q, packed_heads), std::max(problem.q_len, 1));
  const double tile_bytes = rows * problem.heads * problem.value_dim * sizeof(float);
  const double most_more =
      std::min<double>(std::ceil(SplitRule::kMostRounds * slots), affordable_bytes(problem) / (2 * tile_bytes));
  return {slots, fewest_keys, std::max(static_cast<int>(most_more), 1)};
}

Choice filling_choice(const Method& method, const core::Problem& problem, int blocks, int fewest_keys) {
  Cuts cuts{.packed_heads = best_packed_heads(problem, method.block_q)};
  const SplitRule rule = split_rule(method, problem, cuts.packed_heads, blocks, fewest_keys);
  if (wants_work_list(problem)) {
    cuts.listing = rule;
  } else if (!problem.has(Feature::batch_invariant)) {
    cuts.key_splits = even_splits(rule, method, problem, cuts.packed_heads);
  }
  return {&method, cuts, DqSum::none, 0};
}

EvenLoad even_load(const Choice& choice, const core::Problem& problem) {
  const Method& method = *choice.method;
  const Cuts& cuts = choice.cuts;
  const int splits = cuts.listing ? even_splits(*cuts.listing, method, problem, cuts.packed_heads) : cuts.key_splits;
  const auto tiles = static_cast<double>(query_tiles(problem, method.block_q, cuts.packed_heads));
  return {tiles * splits * slice_count(method, problem),
          divide_up(divide_up(keys_of_tile(problem), splits), method.block_kv), splits, cuts.listing.has_value()};
}

}  // namespace anyattn::cuda
