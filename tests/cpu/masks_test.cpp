// Each instruction set must walk and mask exactly the pairs that the masks leave, as the scalar rules read them.
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <functional>
#include <random>
#include <vector>

#include "cpu/scores.hpp"
#include "cpu/targets.hpp"
#include "rules/tile_mask.h"
#include "tests/cpu/dense_operands.hpp"
#include "tests/cpu/target_names.hpp"

namespace anyattn::cpu {
namespace {

constexpr int kHeads = 2;
constexpr int kBlockKeys = 512;
constexpr int kStripRows = 45;

// This is one GQA group whose heads have masks of their own, which are added one at a time.
class TileMasks : public testing::TestWithParam<Target> {
 protected:
  void begin(int rows, int keys) {
    given_ = {};
    rules_.clear();
    rows_ = rows;
    keys_ = keys;
    for (const Operand operand : {Operand::q, Operand::out}) given_.fill(operand, {1, kHeads, rows, 1}, 0);
    for (const Operand operand : {Operand::k, Operand::v}) given_.fill(operand, {1, 1, keys, 1}, 0);
  }

  void add_ranges() {
    constexpr int kRanges = 3;
    std::vector<Range> ranges;
    for (int index = 0; index < kHeads * rows_; ++index) {
      const int far = keys_ / 2 + index / rows_ * 130;
      const int end = index % rows_ < 64 ? INT32_MAX : keys_ - 90 - random(20);
      ranges.insert(ranges.end(), {{INT32_MIN, random(70)}, {far + random(9), far + 200}, {keys_ - 100, end}});
    }
    given_.set(Operand::key_ranges, ANYATTN_I32, {kHeads, rows_, 2 * kRanges}, ranges);
    rules_.emplace_back([this, ranges](Query query, int key) {
      const auto first = ranges.begin() + ptrdiff_t{query.head * rows_ + query.row} * kRanges;
      return std::any_of(first, first + kRanges, [&](Range range) { return rules::contains(range, key); });
    });
  }

  void add_block_mask() {
    constexpr int kPatterns = 2;
    const int block_rows = divide_up(rows_, 64);
    const int columns = divide_up(keys_, 64);
    std::vector<int> entries(static_cast<size_t>(kHeads) * block_rows * columns);
    std::vector<uint32_t> patterns(size_t{kPatterns} * 64 * 2);
    for (int& entry : entries) entry = random(2) == 0 ? rules::kBlockHidden : random(kPatterns + 2) - 2;
    for (uint32_t& word : patterns) word = generator_() & generator_() & 0x0ffffff0U;
    given_.set(Operand::block_mask, ANYATTN_I32, {kHeads, block_rows, columns}, entries);
    given_.set(Operand::block_patterns, ANYATTN_I32, {kPatterns, 64, 2}, patterns);
    rules_.emplace_back([=](Query query, int key) {
      const int entry = entries[(query.head * block_rows + query.row / 64) * columns + key / 64];
      if (!rules::has_pattern(entry, kPatterns)) return entry == rules::kBlockVisible;
      return (patterns[(entry * 64 + query.row % 64) * 2 + key % 64 / 32] >> (key % 32) & 1U) != 0;
    });
  }

  // Each tile is hidden, full, or has one pair that differs from the rest.
  template <class Element>
  void add_dense(Operand operand, int32_t dtype, Element visible, Element hidden) {
    std::vector<Element> values(static_cast<size_t>(rows_) * keys_);
    for (int row = 0; row < rows_; row += 64) {
      for (int key = 0; key < keys_; key += 64) {
        const int height = std::min(rows_ - row, 64);
        const int width = std::min(keys_ - key, 64);
        const auto any_value = [&] { return random(2) == 0 ? visible : hidden; };
        const Element usual = any_value();
        for (int line = row; line < row + height; ++line) std::fill_n(&values[line * keys_ + key], width, usual);
        values[(row + random(height)) * keys_ + key + random(width)] = any_value();
      }
    }
    given_.set(operand, dtype, {rows_, keys_}, values);
    rules_.emplace_back(
        [this, values, hidden](Query query, int key) { return values[query.row * keys_ + key] != hidden; });
  }

  void expect_the_visible_pairs() {
    const core::Problem problem = core::Problem::validated(core::Pass::forward, {}, given_.operands());
    Call call({problem, *GetParam().routines, 1, 48, kBlockKeys}, given_.buffers());
    const core::TensorLayout layout = TileMask::layout_for(problem);
    std::vector<std::byte> flags(layout.element_count());
    if (layout) call.tile_flags = {layout, flags.data()};
    std::vector<std::byte> memory(1 << 20);
    Arena arena(memory.data());
    const Scores scores(call, kStripRows, arena);
    const GqaGroup group = call.group_of(call.sequence_at(0), 0);
    std::array<Query, kStripRows> queries{};
    for (int first = 0; first < kHeads * rows_; first += kStripRows) {
      const Strip strip = group.list({first, std::min(first + kStripRows, kHeads * rows_)}, queries.data());
      for (int index = 0; index < divide_up(keys_, kBlockKeys); ++index) {
        const Range block = block_of(index, kBlockKeys, keys_);
        ASSERT_TRUE(pairs_by_scores(scores, scores.visible_tile(group, strip, block)) == pairs_by_rules(strip, block))
            << "queries from " << first << ", keys from " << block.lo;
      }
    }
  }

 private:
  int random(int limit) { return static_cast<int>(generator_() % limit); }

  // Both count how often each pair of a block is visible.
  static std::vector<int> pairs_by_scores(const Scores& scores, TileInfo tile) {
    std::vector<int> counts(static_cast<size_t>(tile.rows()) * kBlockKeys);
    for (; !is_empty(tile.keys); scores.advance(tile)) {
      std::fill(scores.products().data, scores.products().row(tile.rows()), 1.0F);
      const ScoreTile s = scores.modify(tile);
      for (int row = 0; row < s.rows; ++row) {
        for (int key = 0; key < s.keys; ++key)
          counts[row * kBlockKeys + tile.skipped_keys() + key] += s.values.row(row)[key] == kHidden ? 0 : 1;
      }
    }
    return counts;
  }

  [[nodiscard]] std::vector<int> pairs_by_rules(Strip strip, Range block) const {
    std::vector<int> counts(strip.size() * kBlockKeys);
    for (int row = 0; row < height_of(strip); ++row) {
      for (int key = block.lo; key < block.hi; ++key) {
        const bool is_visible = std::ranges::all_of(rules_, [&](const auto& sees) { return sees(strip[row], key); });
        counts[row * kBlockKeys + key - block.lo] = is_visible ? 1 : 0;
      }
    }
    return counts;
  }

  DenseOperands given_;
  std::vector<std::function<bool(Query, int)>> rules_;
  std::minstd_rand generator_;
  int rows_ = 0;
  int keys_ = 0;
};

TEST_P(TileMasks, LeaveWhatEachMaskAndTheirIntersectionsLeave) {
  for (const int keys : {100, 2213}) {
    for (unsigned chosen = 1; chosen < 16; ++chosen) {
      SCOPED_TRACE(testing::Message() << keys << " keys, operands " << chosen);
      begin(83, keys);
      if ((chosen & 1U) != 0) add_ranges();
      if ((chosen & 2U) != 0) add_block_mask();
      if ((chosen & 4U) != 0) add_dense<uint8_t>(Operand::mask, ANYATTN_BOOL, 2, 0);
      if ((chosen & 9U) == 8) add_dense<uint16_t>(Operand::bias, ANYATTN_F16, 0, 0xfc00);
      if ((chosen & 9U) == 9) add_dense<float>(Operand::bias, ANYATTN_F32, 0, kHidden);
      expect_the_visible_pairs();
    }
  }
}

TEST_P(TileMasks, LeaveTheSameWhereTilesAreWiderThanBlocks) {
  begin(2, 300'007);
  add_block_mask();
  expect_the_visible_pairs();
  begin(2, 300'007);
  add_ranges();
  expect_the_visible_pairs();
}

INSTANTIATE_TEST_SUITE_P(Cpu, TileMasks, testing::ValuesIn(supported_targets()), name_for_test);

}  // namespace
}  // namespace anyattn::cpu
