#pragma once

#include <anyattn/anyattn.h>

#include <vector>

#include "core/format.hpp"
#include "core/operand.hpp"

namespace anyattn::core {

struct AppendPart {
  BoundTensor cache;  // Its batch axis counts pages.
  // It has the cache's heads and head dim, and its dtype or f32. For a quantised cache it may also be f16 or bf16.
  // Varlen rows have a batch of 1.
  BoundTensor fresh;
  Format format;
  // An e4m3 cache gets each value divided, in f32, by the element of `scales` if that is present, and else by `scale`.
  float scale;
  BoundTensor scales;
};

// An Append has been validated. Fresh row (b, i) goes to slot slots[b, i] of its cache, by the rules of rules/paging.h.
struct Append {
  static Append validated(const anyattn_append_operands& operands);
  // This validates likewise, but takes no notice of the addresses.
  static Append described(const anyattn_append_operands& operands);

  // These need the slots to be in host memory. A negative slot is good, and marks a row to skip.
  [[nodiscard]] int64_t slot_at(int64_t batch_index, int64_t row) const;
  void require_good_slots() const;

  std::vector<AppendPart> parts;  // The keys come first, and then the values if there are any.
  BoundTensor slots;              // They are i32 or i64, lie along `batch` and `row`, and may be empty.
  int page_size = 1;
  int slot_count = 0;  // This is pages x page_size, and may be 0.
};

}  // namespace anyattn::core
