#include "core/block_sizes.hpp"

#include <algorithm>
#include <vector>

#include "core/error.hpp"

namespace anyattn::core {

std::string objection_to_block(const char* name, int forced, std::span<const int> offered) {
  if (forced == 0 || std::ranges::find(offered, forced) != offered.end()) return "";
  std::vector<std::string> sizes;
  for (const int size : offered) sizes.push_back(std::to_string(size));
  return fmt::format("has no {} of {}; it has {}", name, forced, listed(sizes));
}

std::string objection_to_blocks(const Problem& problem, std::span<const int> rows, std::span<const int> keys) {
  const std::string objection = objection_to_block("block_q", problem.block_q, rows);
  return objection.empty() ? objection_to_block("block_kv", problem.block_kv, keys) : objection;
}

}  // namespace anyattn::core
