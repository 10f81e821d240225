#include "testkit/harness/page_table.hpp"

#include <algorithm>

#include "testkit/random.hpp"

namespace anyattn::testkit {

PageTable page_table_of(const Case& spec, const Inputs& inputs, const std::vector<Sequence>& sequences) {
  const Paging paging = spec.paging.value_or(Paging());
  const auto last_page = static_cast<int32_t>(spec.cache_extents(1)[0] - 1);
  Random random(spec.data_seed());

  // The first and the last page stay free, for a bad number to be clamped to.
  const std::vector<int32_t> order = random.permutation(last_page - 1);
  PageTable table{Array<int32_t>(spec.table_extents()), Array<int32_t>(spec.table_extents())};
  std::ranges::transform(order, table.pages.values().begin(), [](int32_t page) { return page + 1; });
  table.pages.generate([&](const Index& at) { return table.pages[{at[2] < paging.shared ? 0 : at[0], 0, at[2], 0}]; });

  table.listed.generate([&](const Index& at) {
    const int32_t page = table.pages[at];
    return sequences[at[0]].is_bad ? page : random.pick({page, -1, 0, kLeast, kMost});
  });
  for (const Sequence& sequence : sequences) {
    std::vector<Index> used;
    for (int64_t key = 0; key < sequence.keys.length; ++key) {
      if (is_in_use(inputs, sequence, key)) used.push_back({sequence.number, 0, key / paging.size, 0});
    }
    for (const Index& at : used) table.listed[at] = table.pages[at];
    if (used.empty() || std::ranges::count(inputs.lengths.with_bad_page, sequence.number) == 0) continue;
    const Index at = random.pick({used.front(), used.back(), used[random.bits() % used.size()]});
    table.listed[at] = random.pick({-1, last_page + 1, kLeast, kMost});
  }
  return table;
}

}  // namespace anyattn::testkit
