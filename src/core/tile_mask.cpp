#include "core/tile_mask.hpp"

#include <algorithm>
#include <array>

#include "core/rounding.hpp"
#include "rules/tile_mask.h"

namespace anyattn::core {
namespace {

static_assert(rules::kMaskBlock == ANYATTN_MASK_BLOCK && rules::kMostKeyRanges == ANYATTN_MAX_KEY_RANGES);
static_assert(rules::kBlockHidden == ANYATTN_BLOCK_HIDDEN && rules::kBlockVisible == ANYATTN_BLOCK_VISIBLE);

bool varies_along(const Problem& problem, Axis axis) {
  constexpr std::array kLowered = {Operand::mask, Operand::bias, Operand::key_ranges, Operand::block_mask};
  return std::ranges::any_of(kLowered, [&](Operand operand) { return problem[operand].stride.*axis != 0; });
}

}  // namespace

// With a few keys, a bias leaves too little to skip to repay the search.
bool wants_tile_mask(const Problem& problem) {
  constexpr int kFewKeys = 128;
  const bool has_scores = problem.batch > 0 && problem.heads > 0 && problem.q_len > 0 && problem.kv_len > 0;
  return has_scores && (problem.has_masks() || (problem.has(Feature::bias) && problem.kv_len > kFewKeys));
}

Axes tile_mask_extent(const Problem& problem) {
  Axes extent{.head = varies_along(problem, &Axes::head) ? problem.heads : 1};
  if (problem.has(Feature::varlen)) {
    extent.row = int64_t{problem.q_len / rules::kMaskBlock} + problem.batch + 2;
  } else {
    if (varies_along(problem, &Axes::batch)) extent.batch = problem.batch;
    if (varies_along(problem, &Axes::row)) extent.row = divide_up(problem.q_len, rules::kMaskBlock);
  }
  if (varies_along(problem, &Axes::column) || problem.has(Feature::key_ranges))
    extent.column = std::min(divide_up(problem.kv_len, rules::kMaskBlock), rules::kMostMaskTilesInRow);
  return extent;
}

bool heads_share_tile_mask(const Problem& problem) {
  return problem.group_size() == 1 || !varies_along(problem, &Axes::head);
}

}  // namespace anyattn::core
