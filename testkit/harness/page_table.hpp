// Chooses the pages in which a case's keys and values lie.
#pragma once

#include <cstdint>
#include <vector>

#include "testkit/case.hpp"

namespace anyattn::testkit {

struct PageTable {
  Array<int32_t> pages;   // This says where each page is. Both arrays are B x 1 x max_pages x 1.
  Array<int32_t> listed;  // This is what the device is told.
};

// The pages are shuffled. Table entries that are not in use list pages of NaN, or numbers far outside the cache.
PageTable page_table_of(const Case& spec, const Inputs& inputs, const std::vector<Sequence>& sequences);

}  // namespace anyattn::testkit
