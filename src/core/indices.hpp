// Refuses bad lengths, varlen offsets, page numbers and slots, where the host can read them.
#pragma once

#include "core/problem.hpp"

namespace anyattn::core {

// The buffers are host memory. An operand whose buffer is null goes unchecked, and so does what depends on its values.
void require_good_indices(const Problem& problem, const Buffers& buffers);

// The slots are in host memory. A negative one is good, and marks a row to skip.
void require_good_slots(const BoundTensor& slots, int slot_count);

}  // namespace anyattn::core
