#pragma once

#include <array>
#include <cstdint>

#include "core/problem.hpp"
#include "cpu/routines.hpp"

namespace anyattn::cpu {

inline constexpr std::array kQueryBlocks = {32, 48, 96, 192, 384, 768};
inline constexpr std::array kKeyBlocks = {64, 128, 256, 512};

inline constexpr int kMostThreads = 4096;

// Packing a key costs about as much as multiplying it with this many queries.
inline constexpr int kPackingQueries = 8;

// With fewer queries in a task, packing K and V again costs more than a wide head's Q and O lose by leaving the cache.
inline constexpr int kQueriesWorthPacking = 192;

// A plan settles these before any operand is read.
struct Config {
  const core::Problem& problem;
  const Routines& routines;
  int threads;   // More threads than this are not worth using.
  int block_q;   // A forward task has this many queries, and so has a backward strip.
  int block_kv;  // This many keys are packed at a time.
  // The decode GEMMs take this many keys at a time. It exceeds block_kv only where decode may come with prefill.
  int decode_block_kv = block_kv;
  int grain = 1;  // A thread claims this many tasks in a row.
};

Config choose_config(const core::Problem& problem, const Routines& routines, int available_threads);

// Says how many copies of dbias, which must have elements, the workspace may hold.
int64_t room_for_dbias_sums(const core::Problem& problem);

// Gives the most workspace that many threads may need beyond what two do.
uint64_t budget_for_threads(const core::Problem& problem);

// Takes one step towards a smaller workspace: smaller blocks while there are any, and then fewer threads.
void shrink_workspace(Config& config);

}  // namespace anyattn::cpu
