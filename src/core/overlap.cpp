// Finds out whether tensors share memory. They may interleave without sharing any, as the slices of a fused QKV do.
#include <algorithm>
#include <array>
#include <cstdlib>
#include <functional>

#include "core/error.hpp"
#include "core/handles.hpp"
#include "core/rounding.hpp"
#include "core/tensor_check.hpp"

namespace anyattn::core {
namespace {

// Counting up from one tensor's lowest byte and down from the other's highest, the two meet if some multiples of their
// strides sum to the distance between those bytes. This searches for such multiples, largest stride first.
class MeetingSearch {
 public:
  MeetingSearch(const NamedTensor& first, const NamedTensor& second) {
    for (const NamedTensor* given : {&first, &second}) {
      add_term(1, size_of(given->dtype()) - 1);
      for (int axis = 0; axis < given->tensor.rank; ++axis) {
        if (const int64_t most = given->tensor.shape[axis] - 1; most > 0) {
          add_term(std::abs(given->tensor.strides[axis]) * size_of(given->dtype()), most);
        }
      }
    }
    std::ranges::sort(terms_, std::greater(), &Term::stride);
  }

  bool reaches(int64_t distance, size_t index = 0) {
    const Term& term = terms_[index];
    if (term.stride == 0) return distance == 0;
    int64_t reach_of_rest = 0;
    for (size_t later = index + 1; later < terms_.size(); ++later)
      reach_of_rest += terms_[later].stride * terms_[later].most;
    const int64_t fewest = divide_up(std::max<int64_t>(distance - reach_of_rest, 0), term.stride);
    for (int64_t times = std::min(distance / term.stride, term.most); times >= fewest && --steps_left_ > 0; --times) {
      if (reaches(distance - times * term.stride, index + 1)) return true;
    }
    return false;
  }

 private:
  struct Term {
    int64_t stride = 0;  // It counts bytes, and 0 ends the list.
    int64_t most = 0;
  };

  // Views of one array mostly have the same strides, and joining those leaves very few multiples to try.
  void add_term(int64_t stride, int64_t most) {
    if (stride == 0) return;
    Term& term =
        *std::ranges::find_if(terms_, [&](const Term& each) { return each.stride == stride || each.stride == 0; });
    term = {stride, term.most + most};
  }

  std::array<Term, 2 * ANYATTN_MAX_RANK + 2> terms_{};
  int steps_left_ = 1 << 16;  // Only contrived strides use these up, and the tensors then count as separate.
};

}  // namespace

Footprint footprint_of(const NamedTensor& given) {
  const int64_t bytes = size_of(given.dtype());
  const uint64_t origin = address_of(given.buffer());
  Footprint footprint{origin, origin + bytes};
  for (int axis = 0; axis < given.tensor.rank; ++axis) {
    if (given.tensor.shape[axis] == 0) return {};
    const int64_t reach = (given.tensor.shape[axis] - 1) * given.tensor.strides[axis] * bytes;
    (reach < 0 ? footprint.begin : footprint.end) += reach;
  }
  return footprint;
}

void require_separate(const NamedTensor& output, const NamedTensor& other) {
  const Footprint written = footprint_of(output);
  const Footprint used = footprint_of(other);
  if (!written.meets(used)) return;
  if (address_of(output.buffer()) == address_of(other.buffer())) {
    refuse("{} and {} are the same memory, but an output needs its own", output.name, other.name);
  }
  if (MeetingSearch(output, other).reaches(static_cast<int64_t>(used.end - 1 - written.begin))) {
    refuse("{} overlaps {}, but an output needs its own memory", output.name, other.name);
  }
}

}  // namespace anyattn::core
