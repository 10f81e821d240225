#include "testkit/sparse_masks.hpp"

#include <algorithm>
#include <array>
#include <stdexcept>

namespace anyattn::testkit {
namespace {

// The `count` ranges of a row together cover about half of its keys.
KeyRange random_range(int keys, int count, Random& random) {
  const int width = random.between(keys / (4 * count), keys / count + 1);
  const int lo = random.between(-width / 4, keys - width / 2);
  if (random.chance(0.1)) return random.pick<KeyRange>({{lo, lo}, {lo + width, lo}, {kMost, kLeast}});
  if (random.chance(0.3 / count)) return random.pick<KeyRange>({{kLeast, lo}, {lo, kMost}});
  return {lo, lo + width};
}

void draw_ranges_of_head(const KeyRanges& ranges, const Sequence& sequence, int64_t head, Array<int32_t>& bounds,
                         Random& random) {
  std::vector<KeyRange> drawn(ranges.count);
  int64_t end_of_run = 0;
  for (int64_t row = 0; row < std::min(sequence.queries.length, bounds.extents()[2]); ++row) {
    if (row == end_of_run) {
      end_of_run += random.pick({1, 1, 2, 30, 64, 150});
      const auto keys = static_cast<int>(sequence.keys.length);
      std::ranges::generate(drawn, [&] { return random_range(keys, ranges.count, random); });
    }
    for (int64_t number = 0; number < ranges.count; ++number) {
      const KeyRange range = ranges.range_at ? ranges.range_at({sequence.number, head, row, number}) : drawn[number];
      bounds[sequence.queries.index(head, row, 2 * number)] = range.lo;
      bounds[sequence.queries.index(head, row, 2 * number + 1)] = range.hi;
    }
  }
}

// Returns the bits that shows(column) gives for one word of a pattern's row.
template <class Shows>
int32_t word_of(int64_t word, const Shows& shows) {
  uint32_t bits = 0;
  for (int64_t bit = 0; bit < kWordBits; ++bit) bits |= shows(word * kWordBits + bit) ? 1U << bit : 0;
  return static_cast<int32_t>(bits);
}

// Blocks with equal bits share a pattern. The bits beyond the last row and key are set as `shows` pleases.
void lower_to_blocks(const BlockMask& blocks, Inputs& inputs) {
  constexpr int64_t kWords = kMaskBlock / kWordBits;
  using Pattern = std::array<int32_t, kMaskBlock * kWords>;
  std::vector<Pattern> patterns;
  inputs.block_mask.generate([&](const Index& at) -> int64_t {
    Pattern pattern;
    for (int64_t word = 0; word < std::ssize(pattern); ++word) {
      pattern[word] = word_of(word % kWords, [&](int64_t column) {
        return blocks.shows({at[0], at[1], at[2] * kMaskBlock + word / kWords, at[3] * kMaskBlock + column});
      });
    }
    if (std::ranges::count(pattern, 0) == std::ssize(pattern)) return ANYATTN_BLOCK_HIDDEN;
    if (std::ranges::count(pattern, -1) == std::ssize(pattern)) return ANYATTN_BLOCK_VISIBLE;
    const int64_t number = std::ranges::find(patterns, pattern) - patterns.begin();
    if (number >= blocks.patterns) throw std::invalid_argument("a case's block mask needs more patterns than it has");
    if (number == std::ssize(patterns)) patterns.push_back(pattern);
    std::ranges::copy(pattern, &inputs.block_patterns[{number, 0, 0, 0}]);
    return number;
  });
}

}  // namespace

Array<int32_t> draw_key_ranges(const KeyRanges& ranges, const Index& extents, const Inputs& inputs, Random& random) {
  Array<int32_t> bounds(extents);
  bounds.generate([&](const Index&) { return random.pick({kMost, 1 << 29, 0, kLeast}); });
  for (const Sequence& sequence : sequences_of(inputs)) {
    for (int64_t head = 0; head < extents[1]; ++head) draw_ranges_of_head(ranges, sequence, head, bounds, random);
  }
  return bounds;
}

Index pattern_extents(const BlockMask& blocks) { return {blocks.patterns, 1, kMaskBlock, kMaskBlock / kWordBits}; }

void draw_block_mask(const BlockMask& blocks, const Index& extents, Inputs& inputs, Random& random) {
  if (blocks.patterns > 0) {
    constexpr std::array kDensities = {0.6, 0.02, 0.99, 1.0, 0.0};
    inputs.block_patterns = Array<int32_t>(pattern_extents(blocks));
    inputs.block_patterns.generate([&](const Index& at) {
      return word_of(at[3], [&](int64_t) { return random.chance(kDensities[at[0] % kDensities.size()]); });
    });
  }
  inputs.block_mask = Array<int32_t>(extents);
  if (blocks.shows) {
    lower_to_blocks(blocks, inputs);
  } else {
    inputs.block_mask.generate([&](const Index&) {
      if (blocks.patterns > 0 && random.chance(0.4)) return random.between(0, blocks.patterns - 1);
      return random.pick<int32_t>({ANYATTN_BLOCK_HIDDEN, ANYATTN_BLOCK_VISIBLE});
    });
  }
  for (const int32_t sequence : blocks.with_bad_entry) {
    Index at{sequence};
    for (size_t axis = 1; axis < at.size(); ++axis) at[axis] = random.between(0, static_cast<int>(extents[axis]) - 1);
    inputs.block_mask[at] = random.pick({-3, blocks.patterns, blocks.patterns, kMost, kLeast});
  }
}

}  // namespace anyattn::testkit
