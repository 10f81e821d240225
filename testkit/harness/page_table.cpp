#include "testkit/harness/page_table.hpp"

#include <algorithm>
#include <limits>

#include "testkit/random.hpp"

namespace anyattn::testkit {

PageTable page_table_of(const Case& spec, const std::vector<Sequence>& sequences) {
  constexpr int32_t kMost = std::numeric_limits<int32_t>::max();
  constexpr int32_t kLeast = std::numeric_limits<int32_t>::min();
  const Paging paging = spec.paging.value_or(Paging());
  const auto last_page = static_cast<int32_t>(spec.cache_extents(1)[0] - 1);
  Random random(spec.data_seed());

  // The first and the last page stay free, so that a clamped number leads to poison.
  const std::vector<int32_t> order = random.permutation(last_page - 1);
  PageTable table{Array<int32_t>(spec.table_extents()), Array<int32_t>(spec.table_extents())};
  std::ranges::transform(order, table.pages.values().begin(), [](int32_t page) { return page + 1; });
  table.pages.generate([&](const Index& at) { return table.pages[{at[2] < paging.shared ? 0 : at[0], 0, at[2], 0}]; });
  if (paging.out_of_range) {
    table.pages[{0, 0, 0, 0}] = table.pages[{1, 0, 1, 0}] = 0;
    table.pages[{1, 0, 0, 0}] = table.pages[{0, 0, 1, 0}] = last_page;
  }

  table.listed.generate([&](const Index& at) {
    const int32_t page = table.pages[at];
    if (at[2] * paging.size >= sequences[at[0]].keys.length) return random.pick({page, -1, 0, kLeast, kMost});
    if (page == 0) return at[0] == 0 ? -1 : kLeast;
    if (page == last_page) return at[0] == 0 ? last_page + 1 : kMost;
    return page;
  });
  return table;
}

}  // namespace anyattn::testkit
