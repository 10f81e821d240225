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

// What is settled before any operand is read.
struct Setup {
  const core::Problem& problem;
  const Routines& routines;
  int threads;   // the most that are worth using
  int block_q;   // queries that share packed keys in forward; queries in a strip in backward
  int block_kv;  // keys packed at a time
};

Setup choose_setup(const core::Problem& problem, const Routines& routines, int available_threads);

// The most workspace that many threads may need beyond what two do.
uint64_t budget_for_threads(const core::Problem& problem);

// Takes one step towards a smaller workspace: smaller blocks while there are any, and then fewer threads.
void economise(Setup& setup);

}  // namespace anyattn::cpu
