#include "cpu/tiling.hpp"

#include <algorithm>
#include <cstdint>
#include <iterator>

#include "core/rounding.hpp"
#include "cpu/machine.hpp"

namespace anyattn::cpu {
namespace {

// Below this many multiply-adds, a thread costs more than it saves.
constexpr double kWorkPerThread = 400'000;
// A wider strip of scores would leave the first-level cache between the steps of its softmax.
constexpr int kWidestForwardStrip = 256;
// Of all the tiling, only the bounds of the key blocks reach a row's bits.
constexpr int kInvariantKeyBlock = 128;

// The work's size, by the caller's expectation where the lengths are not known yet.
struct Extent {
  explicit Extent(const core::Problem& problem)
      : groups(int64_t{problem.batch} * problem.kv_heads),
        queries(int64_t{problem.expected_q_len} * problem.group_size()),
        keys(problem.expected_kv_len),
        row_bytes(static_cast<int64_t>(sizeof(float)) * (problem.head_dim + problem.value_dim)) {
    if (problem.has(core::Feature::varlen)) {
      groups = int64_t{problem.kv_heads} * divide_up(problem.q_len, std::max(problem.expected_q_len, 1));
    }
  }

  int64_t groups;
  int64_t queries;  // in a group
  int keys;
  int64_t row_bytes;  // of a key with its value, or a query with its result
};

int useful_threads(const core::Problem& problem, const Extent& extent, int available) {
  const double pairs =
      static_cast<double>(extent.groups) * static_cast<double>(extent.queries + kPackingQueries) * (problem.kv_len + 1);
  const double work = pairs * (problem.head_dim + problem.value_dim) * (problem.pass == core::Pass::forward ? 1 : 2.5);
  return static_cast<int>(std::clamp<double>(work / kWorkPerThread, 1, std::min(available, kMostThreads)));
}

// The largest size that `suits`, but no larger than it takes to hold `length`.
template <class Sizes, class Suits>
int largest_block(const Sizes& sizes, int64_t length, const Suits& suits) {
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

void choose_forward_blocks(const Extent& extent, Setup& setup) {
  const int64_t cache = second_level_cache_bytes();
  setup.block_q = largest_block(kQueryBlocks, extent.queries, [&](int size) {
    return size * extent.row_bytes <= cache / 2 &&
           leaves_enough_tasks(extent.groups * divide_up(extent.queries, size), size, setup.threads);
  });
  if (setup.problem.has(core::Feature::batch_invariant)) {
    setup.block_kv = kInvariantKeyBlock;
    return;
  }
  setup.block_kv = largest_block(kKeyBlocks, extent.keys, [&](int size) {
    // Nothing is packed for few queries, and longer runs of keys stream faster.
    if (extent.queries <= setup.routines.multiplier.unpacked_rows) return size * extent.row_bytes <= cache;
    return size <= kWidestForwardStrip && size * extent.row_bytes <= cache / 4;
  });
}

// A key block keeps k twice, v, dk and dv in the cache.
void choose_backward_blocks(const Extent& extent, Setup& setup) {
  const int64_t cache = second_level_cache_bytes();
  setup.block_q = largest_block(kQueryBlocks, extent.queries,
                                [&](int size) { return size <= setup.routines.multiplier.backward_rows; });
  setup.block_kv = largest_block(kKeyBlocks, extent.keys, [&](int size) {
    return size * extent.row_bytes <= cache / 4 &&
           leaves_enough_tasks(extent.groups * divide_up(extent.keys, size), size, setup.threads);
  });
}

template <class Sizes>
int next_smaller(const Sizes& sizes, int size) {
  return *std::prev(std::ranges::find(sizes, size));
}

}  // namespace

Setup choose_setup(const core::Problem& problem, const Routines& routines, int available_threads) {
  const Extent extent(problem);
  Setup setup{problem, routines, useful_threads(problem, extent, available_threads), 0, 0};
  if (problem.pass == core::Pass::forward) {
    choose_forward_blocks(extent, setup);
  } else {
    choose_backward_blocks(extent, setup);
  }
  if (problem.block_q != 0) setup.block_q = problem.block_q;
  if (problem.block_kv != 0) setup.block_kv = problem.block_kv;
  return setup;
}

uint64_t budget_for_threads(const core::Problem& problem) {
  const uint64_t megabytes = problem.pass == core::Pass::forward ? 36 : 54;
  return (megabytes << 20U) * std::max((problem.head_dim + problem.value_dim) / 128, 1);
}

void economise(Setup& setup) {
  const core::Problem& problem = setup.problem;
  const bool can_lower_q = problem.block_q == 0 && setup.block_q > kQueryBlocks.front();
  const bool can_lower_kv =
      problem.block_kv == 0 && setup.block_kv > kKeyBlocks.front() && !problem.has(core::Feature::batch_invariant);
  if (can_lower_q && (!can_lower_kv || setup.block_q > setup.block_kv)) {
    setup.block_q = next_smaller(kQueryBlocks, setup.block_q);
  } else if (can_lower_kv) {
    setup.block_kv = next_smaller(kKeyBlocks, setup.block_kv);
  } else {
    setup.threads -= divide_up(setup.threads, 8);
  }
}

}  // namespace anyattn::cpu
