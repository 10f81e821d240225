// These give a kernel's objection to block sizes that the caller forces, or nothing. A size of 0 forces nothing.
#pragma once

#include <span>
#include <string>

#include "core/problem.hpp"

namespace anyattn::core {

std::string objection_to_block(const char* name, int forced, std::span<const int> offered);

// This serves a kernel that takes any block_q of `rows` with any block_kv of `keys`.
std::string objection_to_blocks(const Problem& problem, std::span<const int> rows, std::span<const int> keys);

}  // namespace anyattn::core
