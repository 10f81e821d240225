// Declares what the cases of key ranges, block masks, dense masks and the relative bias share.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "testkit/cases/list.hpp"

namespace anyattn::testkit {

// Row i sees the document that holds key i + offset. Documents begin at 0 and at `starts`, which each later sequence
// and head moves further on. The last has no end.
KeyRanges documents(std::vector<int32_t> starts, int offset = 0, AxisSet axes = kRows);

// Tells which pairs the ranges show. They must have a range_at.
std::function<bool(const Index&)> pairs_of(const KeyRanges& ranges);

// Adds the case under each thing that may come with its operand: bands, lengths, GQA, pages, varlen batches and so on.
void add_in_each_call(CaseList& list, const Case& operand);

// Adds a large case at each head dim and 16-bit dtype that kernels are built for, with and without causality.
void add_long(CaseList& list, const std::string& prefix, const std::function<void(Case&)>& change);

// This gives a case some form of the mask that the ranges describe.
using GiveMask = std::function<void(Case&, const KeyRanges&)>;

// Adds large cases in which even the widest tiles are hidden, full and partial.
void add_long_masks(CaseList& list, const std::string& prefix, const GiveMask& give);

}  // namespace anyattn::testkit
