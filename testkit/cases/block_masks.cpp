// In these cases each block of 64 by 64 pairs is hidden, is visible, or has a pattern.
#include <fmt/format.h>

#include <cstdlib>

#include "testkit/cases/tile_masks.hpp"

namespace anyattn::testkit {
namespace {

Case in_blocks(const std::string& name, const Sizes& sizes, const BlockMask& blocks) {
  return {.name = "block-mask/" + name, .sizes = sizes, .block_mask = blocks, .planted = true};
}

void add_block_shapes(CaseList& list) {
  for (AxisSet axes = 0; axes <= kAllAxes; ++axes)
    list.add_in_each_width(in_blocks(axis_letters(axes), {2, 2, 135, 200, 64, axes % 3 == 0 ? 2 : 1}, {.axes = axes}));
  list.add_in_each_width(in_blocks("no-patterns", {1, 2, 200, 330}, {.patterns = 0}));
  list.add_in_each_width(in_blocks("one-block", {2, 4, 9, 50}, {}));
}

void add_block_uses(CaseList& list) {
  const auto add = [&](const char* name, int patterns, bool (*shows)(const Index&)) {
    list.add_in_each_width(in_blocks(name, {1, 2, 300, 300, 64, 1}, {.shows = shows, .patterns = patterns}));
  };
  add("everything", 0, [](const Index&) { return true; });
  add("nothing", 0, [](const Index&) { return false; });
  add("checkers", 0, [](const Index& pair) { return (pair[1] + pair[2] / 64 + pair[3] / 64) % 2 == 0; });
  add("middle", 0, [](const Index& pair) { return pair[2] / 128 == 1 && pair[3] / 128 == 1; });
  add("causal", 1, [](const Index& pair) { return pair[3] <= pair[2]; });
  add("all-but-one", 2, [](const Index& pair) { return pair[2] != 127 + pair[1] || pair[3] != 159 + pair[1]; });
  // The tokens are the pixels of an image 16 wide.
  add("neighbourhood", 3, [](const Index& pair) {
    return std::abs(pair[2] / 16 - pair[3] / 16) <= 3 && std::abs(pair[2] % 16 - pair[3] % 16) <= 3;
  });
}

}  // namespace

void add_block_mask_cases(CaseList& list) {
  add_block_shapes(list);
  add_block_uses(list);
  add_in_each_call(list, {.name = "block-mask/", .block_mask = BlockMask{}});
  add_in_each_call(list, {.name = "block-mask/shared-", .block_mask = BlockMask{.axes = kRows | kColumns}});
  Case every_mask = in_blocks("with-ranges-and-mask", {2, 2, 200, 270}, {});
  every_mask.ranges = documents({135, 150});
  every_mask.mask = Mask{kBatch | kColumns};
  list.add_in_each_width(every_mask);
  add_long_masks(list, "block-mask/", [](Case& spec, const KeyRanges& ranges) {
    spec.block_mask = BlockMask{.axes = ranges.axes | kColumns, .shows = pairs_of(ranges), .patterns = 100};
  });
  // Here the blocks within one of a kernel's tiles differ.
  add_long(list, "block-mask/random-", [](Case& spec) { spec.block_mask = BlockMask{}; });
}

}  // namespace anyattn::testkit
