// In these cases a row sees only the union of its key ranges.
#include <fmt/format.h>

#include <array>
#include <utility>

#include "testkit/cases/tile_masks.hpp"

namespace anyattn::testkit {
namespace {

Case ranged(const std::string& name, const Sizes& sizes, const KeyRanges& ranges) {
  return {.name = "ranges/" + name, .sizes = sizes, .ranges = ranges, .planted = true};
}

void add_range_shapes(CaseList& list) {
  for (AxisSet axes = 0; axes < kColumns; ++axes) {
    const Case spec = ranged(fmt::format("{:.3}", axis_letters(axes)), {2, 4, 70, 200, 64, 2}, {.axes = axes});
    list.add_in_each_width(spec);
    if (has_axis(axes, 0)) continue;
    Case packed = varlen(spec, {70, 3, 66}, {150, 130, 66});
    packed.name += "-packed";
    list.add_in_each_width(packed);
  }
  for (int count = 1; count <= ANYATTN_MAX_KEY_RANGES; ++count)
    list.add_in_each_width(ranged(fmt::format("r{}", count), {1, 2, 70, 270}, {.count = count}));
}

void add_range_bounds(CaseList& list) {
  const std::initializer_list<std::pair<const char*, std::vector<KeyRange>>> lists = {
      {"everything", {{kLeast, kMost}}},
      {"nothing", {{0, 0}, {70, 70}, {200, 10}, {kMost, kLeast}, {kLeast, 0}, {330, kMost}, {-9, -1}, {kMost, kMost}}},
      {"adjacent", {{100, 128}, {0, 31}, {128, 257}, {32, 100}, {31, 32}}},
      {"all-but-one", {{kLeast, 191}, {192, kMost}}},
      {"overlapping", {{130, 300}, {64, 140}, {130, 300}, {135, 136}}},
      {"single-keys", {{329, 330}, {0, 1}, {63, 64}, {128, 129}}},
      {"whole-tiles", {{256, 320}, {-64, 128}}},
  };
  for (const auto& [name, ranges] : lists) {
    const auto range_at = [all = ranges](const Index& at) { return all[at[3]]; };
    list.add_in_each_width(ranged(name, {1, 1, 135, 330}, {kRows, static_cast<int>(ranges.size()), range_at}));
  }
}

void add_range_uses(CaseList& list) {
  const std::initializer_list<std::pair<const char*, KeyRange (*)(int32_t row)>> uses = {
      {"prefix", [](int32_t row) { return KeyRange{0, row < 140 ? 140 : row + 1}; }},
      {"chunks", [](int32_t row) { return KeyRange{row / 96 * 96, row + 1}; }},
      {"sliding", [](int32_t row) { return KeyRange{row - 70, row + 71}; }},
      {"middle-rows", [](int32_t row) { return row / 128 == 1 ? KeyRange{128, 256} : KeyRange{}; }},
      {"one-short-row", [](int32_t row) { return KeyRange{row == 127 ? 1 : 0, row == 192 ? 255 : kMost}; }},
  };
  for (const auto& [name, use] : uses) {
    const auto range_at = [of_row = use](const Index& at) { return of_row(static_cast<int32_t>(at[2])); };
    list.add_in_each_width(ranged(name, {1, 2, 300, 300, 64, 1}, {kRows, 1, range_at}));
  }
  for (const AxisSet axes : {kRows, kBatch | kHeads | kRows}) {
    Case spec = ranged(fmt::format("documents-{:.3}", axis_letters(axes)), {2, 2, 300, 300, 64, 1},
                       documents({135, 150}, 0, axes));
    spec.options.causal = axes == kRows;
    list.add_in_each_width(spec);
  }
}

// A node of a speculative tree sees the cache, itself and its ancestors. The parent of node i is (i - 1) / branches.
void add_trees(CaseList& list) {
  static constexpr std::array<int32_t, 3> kCached{1400, 0, 507};
  for (const auto& [nodes, branches, depth] : {std::array{7, 2, 3}, {15, 1, 15}, {40, 3, 4}}) {
    const auto range_at = [children = branches](const Index& at) {
      const int32_t cached = kCached[at[0]];
      if (at[3] == 0) return KeyRange{0, cached};
      auto node = static_cast<int32_t>(at[2]);
      for (int64_t step = 1; step < at[3]; ++step) node = std::max(node - 1, 0) / children;
      return KeyRange{cached + node, cached + node + 1};
    };
    Case spec =
        ranged(fmt::format("tree-{}", nodes), {3, 4, nodes, 1440, 128, 1}, {kBatch | kRows, depth + 1, range_at});
    spec.options.threads = kSplittingThreads;
    for (const int32_t cached : kCached) spec.lengths.kv_lengths.push_back(cached + nodes);
    list.add_in_each_width(paged(spec, {}));
    spec.name += "-packed";
    list.add_in_each_width(paged(varlen(spec, {nodes, nodes, nodes}, {}), {.size = 64}));
  }
}

void add_long_packed_ranges(CaseList& list) {
  for (const int dim : {64, 128}) {
    Case spec =
        ranged(fmt::format("long-packed-d{}", dim), {0, 2, 0, 0, dim, 1}, documents({520, 600}, 0, kBatch | kRows));
    spec.options.causal = dim == 128;
    spec.large = true;
    list.add_in_16_bits(varlen(spec, {1030, 1, 0, 1100}, {1030, 900, 40, 1200}));
  }
}

}  // namespace

void add_range_cases(CaseList& list) {
  add_range_shapes(list);
  add_range_bounds(list);
  add_range_uses(list);
  add_trees(list);
  add_in_each_call(list, {.name = "ranges/", .ranges = KeyRanges{}});
  add_in_each_call(list, {.name = "ranges/shared-", .ranges = KeyRanges{.axes = kBatch | kRows, .count = 2}});
  add_long_masks(list, "ranges/", [](Case& spec, const KeyRanges& ranges) { spec.ranges = ranges; });
  add_long_packed_ranges(list);
}

}  // namespace anyattn::testkit
