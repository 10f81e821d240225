#include "testkit/key_lists.hpp"

#include <algorithm>

namespace anyattn::testkit {
namespace {

// Moves a random choice of `count` numbers to the front, in random order.
void choose(std::span<int32_t> numbers, size_t count, Random& random) {
  for (size_t index = 0; index < std::min(count, numbers.size()); ++index)
    std::swap(numbers[index], numbers[index + random.bits() % (numbers.size() - index)]);
}

void draw_list(std::span<int32_t> list, std::vector<int32_t> candidates, const TopK& top_k, Random& random) {
  choose(candidates, list.size(), random);
  candidates.resize(std::min(candidates.size(), list.size()));
  if (top_k.sorted) std::ranges::sort(candidates);
  candidates.resize(list.size(), -1);
  if (!top_k.sorted) choose(candidates, list.size(), random);
  std::ranges::transform(candidates, list.begin(), [&](int32_t key) {
    return random.chance(top_k.skipped) ? random.pick({-1, -2, kLeast}) : key;
  });
}

void spoil_one_index(Array<int32_t>& indices, const Sequence& sequence, Random& random) {
  const auto pick_below = [&](int64_t count) {
    return random.pick<int64_t>({0, count - 1, static_cast<int64_t>(random.bits() % count)});
  };
  if (sequence.queries.length == 0 || indices.values().empty()) return;
  const int64_t head = pick_below(indices.extents()[1]);
  const int64_t row = pick_below(sequence.queries.length);
  const auto length = static_cast<int32_t>(sequence.keys.length);
  indices[sequence.queries.index(head, row, pick_below(indices.extents()[3]))] =
      random.pick({length, length, static_cast<int32_t>(sequence.keys.capacity), kMost});
}

}  // namespace

KeyLists draw_key_lists(const TopK& top_k, const Inputs& inputs, Random& random) {
  const Index& queries = inputs.q.extents();
  Array<int32_t> indices({queries[0], top_k.per_head ? inputs.k.extents()[1] : 1, queries[2], top_k.count});
  indices.generate([&](const Index&) { return random.pick({kMost, 1 << 29, 0, kLeast}); });
  if (top_k.count == 0) return KeyLists(indices);
  for (const Sequence& sequence : sequences_of(inputs)) {
    for (int64_t head = 0; head < indices.extents()[1]; ++head) {
      std::vector<int32_t> pool;
      for (int32_t key = 0; key < sequence.keys.length; ++key) {
        if (!random.chance(top_k.never_listed)) pool.push_back(key);
      }
      for (int64_t row = 0; row < sequence.queries.length; ++row) {
        std::vector<int32_t> candidates = pool;
        if (top_k.within_band)
          std::erase_if(candidates, [&](int32_t key) { return !is_in_band(inputs, sequence, row, key); });
        draw_list({&indices[sequence.queries.index(head, row)], static_cast<size_t>(top_k.count)},
                  std::move(candidates), top_k, random);
      }
    }
    if (std::ranges::count(top_k.with_bad_index, sequence.number) > 0) spoil_one_index(indices, sequence, random);
  }
  return KeyLists(std::move(indices));
}

}  // namespace anyattn::testkit
