#include "cpu/config.hpp"

#include <algorithm>
#include <cstdint>
#include <iterator>
#include <span>
#include <stdexcept>

#include "core/rounding.hpp"
#include "os/machine.hpp"

namespace anyattn::cpu {
namespace {

// Below this many multiply-adds, a thread costs more than it saves. Waking the first costs the caller the most.
constexpr double kWorkPerThread = 200'000;
constexpr double kWorkOfWaking = 400'000;
// Brief tasks are claimed in runs of about this many multiply-adds.
constexpr double kWorkPerClaim = 1'000'000;
// A wider strip of scores would leave the first-level cache between the steps of its softmax.
constexpr int kWidestForwardStrip = 256;
// With fewer keys in a block, reading the strips again costs more than a wide head's K and V lose by leaving the cache.
constexpr int kKeysWorthASweep = 256;
// A tall backward strip passes over dK and dV less often. Its P and dS must fit in the cache, and each thread must have
// several, since a block in a wavefront starts a strip after the one before it.
constexpr int kTallStrip = 96;
// Of all the tiling, only the bounds of the key blocks reach a row's bits.
constexpr int kInvariantKeyBlock = 128;

// This sizes the work, by the caller's expectation where the lengths are not known yet.
struct Extent {
  explicit Extent(const core::Problem& problem)
      : groups(int64_t{problem.batch} * problem.kv_heads),
        queries(int64_t{problem.expected_q_len} * problem.group_size()),
        sharing(queries),
        keys(problem.expected_kv_len),
        most_keys(problem.kv_len),
        row_bytes(static_cast<int64_t>(sizeof(float)) * (problem.head_dim + problem.value_dim)) {
    if (problem.has(core::Feature::varlen)) {
      groups = int64_t{problem.kv_heads} * divide_up(problem.q_len, std::max(problem.expected_q_len, 1));
    }
    if (const core::TensorLayout& indices = problem[core::Operand::key_indices]) {
      sharing = problem.group_size();
      keys = most_keys = static_cast<int>(indices.extent.column);
    }
  }

  int64_t groups;
  int64_t queries;  // Each GQA group has this many.
  int64_t sharing;  // This many queries read the same keys.
  int keys;
  int most_keys;
  int64_t row_bytes;  // A key with its value takes this many as f32, and so does a query with its result.
};

// Gives the largest size that `suits`, but no larger than it takes to hold `length`.
int largest_block(std::span<const int> sizes, int64_t length, const auto& suits) {
  int chosen = sizes.front();
  for (const int size : sizes) {
    if (chosen < length && suits(size)) chosen = size;
  }
  return chosen;
}

// Small blocks repack more, so only large ones must leave each thread many tasks to balance with.
bool leaves_enough_tasks(int64_t tasks, int size, int threads) {
  return threads == 1 || tasks >= int64_t{threads} * std::max(size / 64, 1);
}

void choose_forward_blocks(const Extent& extent, Config& config) {
  const int64_t cache = os::second_level_cache_bytes();
  config.block_q = largest_block(kQueryBlocks, extent.queries, [&](int size) {
    return (size <= kQueriesWorthPacking || size * extent.row_bytes <= cache / 2) &&
           leaves_enough_tasks(extent.groups * divide_up(extent.queries, size), size, config.threads);
  });
  if (config.problem.has(core::Feature::batch_invariant)) {
    config.block_kv = kInvariantKeyBlock;
    return;
  }
  // Nothing is packed for few queries, and longer runs of keys stream faster.
  const int for_decode =
      largest_block(kKeyBlocks, extent.keys, [&](int size) { return size * extent.row_bytes <= cache; });
  const int for_prefill = largest_block(kKeyBlocks, extent.keys, [&](int size) {
    return size <= kWidestForwardStrip && size * extent.row_bytes <= cache / 4;
  });
  config.block_kv = extent.sharing <= config.routines.gemm.decode_rows ? for_decode : for_prefill;
  if (config.problem.has(core::Feature::varlen) || config.problem[core::Operand::q_lengths])
    config.decode_block_kv = for_decode;
}

// Sequences that share a bias run side by side only as far as there is room for their sums of dbias.
int64_t independent_groups(const core::Problem& problem, const Extent& extent) {
  const core::TensorLayout& dbias = problem[core::Operand::dbias];
  if (!dbias || dbias.extent.batch != 1 || dbias.element_count() == 0) return extent.groups;
  return std::min(extent.groups, std::max<int64_t>(room_for_dbias_sums(problem), 1) * problem.kv_heads);
}

// A block of keys keeps K, K^T, V^T, dK and dV in the cache.
void choose_backward_blocks(const Extent& extent, Config& config) {
  const int64_t cache = os::second_level_cache_bytes();
  config.block_kv = largest_block(kKeyBlocks, extent.keys, [&](int size) {
    return (size <= kKeysWorthASweep || size * extent.row_bytes <= cache / 4) &&
           leaves_enough_tasks(independent_groups(config.problem, extent) * divide_up(extent.keys, size), size,
                               config.threads);
  });
  const bool suits_tall_strips = extent.groups * extent.queries >= int64_t{config.threads} * 4 * kTallStrip &&
                                 int64_t{2} * kTallStrip * config.block_kv * int64_t{sizeof(float)} <= cache / 4;
  const int usual = std::max(config.routines.gemm.backward_rows, suits_tall_strips ? kTallStrip : 0);
  // A second strip of a few queries would cost nearly as much in dK and dV as a whole one.
  const int tallest = extent.queries <= usual + usual / 2 ? 2 * usual : usual;
  config.block_q = largest_block(kQueryBlocks, extent.queries, [&](int size) { return size <= tallest; });
}

struct PassTuning {
  int gemms;
  uint64_t budget_megabytes;  // Threads may add this much workspace for each 128 of head_dim + value_dim.
  void (*choose_blocks)(const Extent& extent, Config& config);
};

PassTuning tuning_of(core::Pass pass) {
  switch (pass) {
    case core::Pass::forward: return {.gemms = 2, .budget_megabytes = 36, .choose_blocks = choose_forward_blocks};
    case core::Pass::backward: return {.gemms = 5, .budget_megabytes = 54, .choose_blocks = choose_backward_blocks};
  }
  throw std::logic_error("unknown pass");
}

// Counts the multiply-adds for so many pairs of a query and a key.
double work_of(const core::Problem& problem, double pairs) {
  return pairs * (problem.head_dim + problem.value_dim) / 2 * tuning_of(problem.pass).gemms;
}

int useful_threads(const core::Problem& problem, const Extent& extent, int available) {
  const int64_t packings = extent.sharing < extent.queries ? extent.queries / extent.sharing : 1;
  const double pairs = static_cast<double>(extent.groups) *
                       static_cast<double>(extent.queries + packings * kPackingQueries) * (extent.most_keys + 1);
  const double work = work_of(problem, pairs);
  return static_cast<int>(
      std::clamp<double>((work - kWorkOfWaking) / kWorkPerThread, 1, std::min(available, kMostThreads)));
}

// Where each group is one brief task, claiming them singly would have the threads contend for the tickets, and cut up
// one another's streams of memory. Longer tasks, and those that sum dbias or dsinks, are claimed singly.
int grain_of(const Config& config, const Extent& extent) {
  constexpr int kClaimsPerThread = 16;
  const core::Problem& problem = config.problem;
  if (problem.has(core::Feature::varlen) || problem[core::Operand::dbias] || problem[core::Operand::dsinks]) return 1;
  const int64_t queries = int64_t{problem.q_len} * problem.group_size();
  const double work = work_of(problem, static_cast<double>(queries + kPackingQueries) * (problem.kv_len + 1));
  const double most = static_cast<double>(extent.groups) / (kClaimsPerThread * config.threads);
  return static_cast<int>(std::max(std::min(kWorkPerClaim / work, most), 1.0));
}

int next_smaller(std::span<const int> sizes, int size) { return *std::prev(std::ranges::find(sizes, size)); }

}  // namespace

Config choose_config(const core::Problem& problem, const Routines& routines, int available_threads) {
  const Extent extent(problem);
  Config config{problem, routines, useful_threads(problem, extent, available_threads), 0, 0};
  tuning_of(problem.pass).choose_blocks(extent, config);
  if (problem.block_q != 0) config.block_q = problem.block_q;
  if (problem.block_kv != 0) config.block_kv = problem.block_kv;
  if (problem.block_kv != 0 || config.decode_block_kv == 0) config.decode_block_kv = config.block_kv;
  config.grain = grain_of(config, extent);
  return config;
}

// The sums take no more elements than q, so the workspace stays linear in the lengths.
int64_t room_for_dbias_sums(const core::Problem& problem) {
  constexpr int64_t kMostSums = int64_t{4} << 20U;
  return std::min(problem[core::Operand::q].element_count(), kMostSums) / problem[core::Operand::dbias].element_count();
}

uint64_t budget_for_threads(const core::Problem& problem) {
  return (tuning_of(problem.pass).budget_megabytes << 20U) * std::max((problem.head_dim + problem.value_dim) / 128, 1);
}

void shrink_workspace(Config& config) {
  const core::Problem& problem = config.problem;
  const bool can_lower_q = problem.block_q == 0 && config.block_q > kQueryBlocks.front();
  const bool can_lower_kv =
      problem.block_kv == 0 && config.block_kv > kKeyBlocks.front() && !problem.has(core::Feature::batch_invariant);
  if (can_lower_q && (!can_lower_kv || config.block_q > config.block_kv)) {
    config.block_q = next_smaller(kQueryBlocks, config.block_q);
  } else if (can_lower_kv) {
    config.decode_block_kv = config.block_kv = next_smaller(kKeyBlocks, config.block_kv);
  } else {
    config.threads -= divide_up(config.threads, 8);
  }
}

}  // namespace anyattn::cpu
