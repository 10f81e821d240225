// These give a kernel's objection to block sizes that the caller forces, or nothing. A size of 0 forces nothing.
#pragma once

#include <algorithm>
#include <span>
#include <string>
#include <vector>

#include "core/error.hpp"
#include "core/problem.hpp"

namespace anyattn::core {

inline std::string objection_to_block(const char* name, int forced, std::span<const int> offered) {
  if (forced == 0 || std::ranges::find(offered, forced) != offered.end()) return "";
  std::vector<std::string> sizes;
  for (const int size : offered) sizes.push_back(std::to_string(size));
  return fmt::format("has no {} of {}; it has {}", name, forced, listed(sizes));
}

// This serves a kernel that takes any block_q of `rows` with any block_kv of `keys`.
inline std::string objection_to_blocks(const Problem& problem, std::span<const int> rows, std::span<const int> keys) {
  const std::string objection = objection_to_block("block_q", problem.block_q, rows);
  return objection.empty() ? objection_to_block("block_kv", problem.block_kv, keys) : objection;
}

}  // namespace anyattn::core
