#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "tests/api/support.hpp"

namespace anyattn::tests {

// Holds two sequences whose cache begins as NaN and grows. Every step is the same two calls, with the same operands.
class GrowingCache {
 public:
  // A page size of 0 makes the cache contiguous.
  GrowingCache(const Device& device, int page_size);

  // Returns the lengths to grow to in turn. They cross tiles, pages and any likely split of the keys.
  static std::vector<std::vector<int32_t>> stages();

  // Rewrites the lengths, the slots and the page table on the device.
  void grow_to(const std::vector<int32_t>& lengths);
  // Appends the new keys and values, and attends.
  void step(void* stream = nullptr) const;
  [[nodiscard]] std::string faults() const { return problem_.faults(Pass::forward); }

 private:
  [[nodiscard]] Operands operands() const;

  Problem problem_;  // Its k and v are all the rows that will ever be appended.
  int page_size_;
  std::vector<int32_t> pages_;  // The first sequence's pages come before the second's.
  Tensor k_cache_, v_cache_, lengths_, slots_, page_table_;
  Plan plan_;
  Workspace workspace_;
};

}  // namespace anyattn::tests
