#pragma once

#include <anyattn/anyattn.h>

#include <vector>

#include "core/operand.hpp"

namespace anyattn::core {

struct AppendPart {
  BoundTensor cache;  // its batch axis counts pages
  BoundTensor fresh;  // the cache's heads and columns, in its dtype or f32; packed rows have one batch entry
};

// A validated append: fresh row (b, i) goes to slot slots[b, i] of its cache, by the rules of rules/paging.h.
struct Append {
  static Append validated(const anyattn_append_operands& operands);
  // The same, but it takes no notice of the addresses.
  static Append described(const anyattn_append_operands& operands);

  std::vector<AppendPart> parts;  // the keys, then the values if there are any
  BoundTensor slots;              // i32 or i64, along `batch` and `row`; may be empty
  int page_size = 1;
  int slot_count = 0;  // pages x page_size; may be 0
};

}  // namespace anyattn::core
