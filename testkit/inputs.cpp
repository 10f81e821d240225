#include "testkit/inputs.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <string_view>
#include <utility>

namespace anyattn::testkit {
namespace {

bool are_good(const std::vector<int32_t>& offsets, int64_t rows) {
  if (offsets.empty()) return true;
  const bool are_lengths = offsets.front() > 0 && std::reduce(offsets.begin(), offsets.end(), int64_t{0}) == rows;
  return std::ranges::is_sorted(offsets) && offsets.front() >= 0 && offsets.back() <= rows && !are_lengths;
}

Span span_of(int64_t number, int64_t rows, const std::vector<int32_t>& offsets, const std::vector<int32_t>& lengths) {
  Span span{.batch_index = number, .first = 0, .capacity = rows};
  if (!offsets.empty())
    span = {.batch_index = 0, .first = offsets[number], .capacity = offsets[number + 1] - offsets[number]};
  span.length = lengths.empty() ? span.capacity : lengths[number];
  return span;
}

// Returns the sequence with its lengths as they are given, good or bad. The offsets must be good.
Sequence given_sequence(const Inputs& inputs, int64_t number) {
  const Lengths& given = inputs.lengths;
  const Span queries = span_of(number, inputs.q.extents()[2], given.cu_seqlens_q, given.q_lengths);
  const Span keys = span_of(number, inputs.k.extents()[2], given.cu_seqlens_k, given.kv_lengths);
  int64_t offset = inputs.options.q_offset ? *inputs.options.q_offset : keys.length - queries.length;
  if (!given.q_offsets.empty()) offset = given.q_offsets[number];
  return {number, queries, keys, offset, given.kv_starts.empty() ? 0 : given.kv_starts[number]};
}

bool has_bad_page(const Inputs& inputs, const Sequence& sequence) {
  if (std::ranges::count(inputs.lengths.with_bad_page, sequence.number) == 0) return false;
  for (int64_t key = 0; key < sequence.keys.length; ++key) {
    if (is_in_use(inputs, sequence, key)) return true;
  }
  return false;
}

bool has_bad_key_index(const Inputs& inputs, const Sequence& sequence) {
  for (int64_t head = 0; head < inputs.key_indices.given().extents()[1]; ++head) {
    for (int64_t row = 0; row < sequence.queries.length; ++row) {
      const std::span<const int32_t> list = inputs.key_indices.sorted(sequence.queries.index(head, row));
      if (!list.empty() && list.back() >= sequence.keys.length) return true;
    }
  }
  return false;
}

bool has_bad_block(const Inputs& inputs, const Sequence& sequence) {
  if (inputs.block_mask.values().empty()) return false;
  const auto [batch, heads, rows, columns] = inputs.block_mask.extents();
  const std::span entries(&inputs.block_mask[{sequence.number, 0, 0, 0}], heads * rows * columns);
  const int64_t patterns = inputs.block_patterns.extents()[0];
  return std::ranges::any_of(entries, [&](int32_t entry) { return entry < -2 || entry >= patterns; });
}

bool is_in_a_range(const Array<int32_t>& ranges, const Index& row, int64_t key) {
  const std::span bounds(&ranges[row], ranges.extents()[3]);
  for (size_t lo = 0; lo < bounds.size(); lo += 2) {
    if (bounds[lo] <= key && key < bounds[lo + 1]) return true;
  }
  return false;
}

bool block_shows(const Inputs& inputs, const Index& pair) {
  const auto [sequence, head, row, key] = pair;
  const int32_t entry = inputs.block_mask[{sequence, head, row / kMaskBlock, key / kMaskBlock}];
  if (entry < 0 || entry >= inputs.block_patterns.extents()[0]) return entry == ANYATTN_BLOCK_VISIBLE;
  const int32_t word = inputs.block_patterns[{entry, 0, row % kMaskBlock, key % kMaskBlock / kWordBits}];
  return (static_cast<uint32_t>(word) >> (key % kWordBits)) % 2 == 1;
}

bool has_bad_length(const Span& span) { return span.length < 0 || span.length > span.capacity; }

const char* bad_operand_of(const Inputs& inputs, const Sequence& sequence) {
  if (has_bad_length(sequence.queries)) return "q_lengths";
  if (has_bad_length(sequence.keys)) return "kv_lengths";
  if (sequence.start < 0 || sequence.start > sequence.keys.length) return "kv_starts";
  if (has_bad_block(inputs, sequence)) return "block_mask";
  if (has_bad_page(inputs, sequence)) return "page_table";
  return has_bad_key_index(inputs, sequence) ? "key_indices" : nullptr;
}

int64_t sequence_count(const Inputs& inputs) {
  const std::vector<int32_t>& offsets = inputs.lengths.cu_seqlens_q;
  return offsets.empty() ? inputs.q.extents()[0] : std::ssize(offsets) - 1;
}

constexpr uint32_t kFirstFactor = 0x7feb352d;
constexpr uint32_t kSecondFactor = 0x846ca68b;
constexpr uint32_t kGoldenRatio = 0x9e3779b9;

uint32_t stirred(uint32_t x) {
  x *= kFirstFactor;
  return (x ^ (x >> 15U)) * kSecondFactor;
}

uint32_t folded(uint32_t x) { return x ^ (x >> 16U); }

// Hashes the argument's low 32 bits.
uint32_t hashed(uint64_t x) { return folded(stirred(folded(static_cast<uint32_t>(x)))); }

}  // namespace

KeyLists::KeyLists(Array<int32_t> given) : given_(std::move(given)), sorted_(given_) {
  const int64_t count = sorted_.extents()[3];
  for (int64_t row = 0; row < row_count(sorted_.extents()); ++row)
    std::ranges::sort(sorted_.values().subspan(row * count, count));
}

std::span<const int32_t> KeyLists::sorted(const Index& start) const {
  const auto count = static_cast<size_t>(sorted_.extents()[3]);
  return {count == 0 ? nullptr : &sorted_[start], count};
}

double ScaledOperand::scale(const Inputs& inputs, int64_t sequence, int64_t kv_head) const {
  if (inputs.*scales) return (inputs.*scales)[{sequence, kv_head, 0, 0}];
  return inputs.options.*number == 0 ? 1 : inputs.options.*number;
}

bool has_bad_offsets(const Inputs& inputs) {
  return !are_good(inputs.lengths.cu_seqlens_q, inputs.q.extents()[2]) ||
         !are_good(inputs.lengths.cu_seqlens_k, inputs.k.extents()[2]);
}

std::vector<Sequence> sequences_of(const Inputs& inputs) {
  const auto whole = [](const Array<float>& array, int64_t number) {
    const Index& extents = array.extents();
    return Span{.batch_index = extents[0] == 1 ? 0 : number, .capacity = extents[2], .length = extents[2]};
  };
  const bool are_all_bad = has_bad_offsets(inputs);
  std::vector<Sequence> sequences;
  for (int64_t number = 0; number < sequence_count(inputs); ++number) {
    Sequence& sequence =
        sequences.emplace_back(are_all_bad ? Sequence{number, whole(inputs.q, number), whole(inputs.k, number)}
                                           : given_sequence(inputs, number));
    sequence.is_bad = are_all_bad || bad_operand_of(inputs, sequence) != nullptr;
    for (Span* span : {&sequence.queries, &sequence.keys})
      span->length = std::clamp<int64_t>(span->length, 0, span->capacity);
  }
  return sequences;
}

std::string bad_operand(const Inputs& inputs) {
  const Lengths& given = inputs.lengths;
  if (!are_good(given.cu_seqlens_q, inputs.q.extents()[2])) return "cu_seqlens_q";
  for (int64_t number = 0; number < sequence_count(inputs); ++number) {
    if (has_bad_length(span_of(number, inputs.q.extents()[2], given.cu_seqlens_q, given.q_lengths))) return "q_lengths";
  }
  if (has_bad_offsets(inputs)) return "cu_seqlens_k";
  for (const std::string_view wanted : {"kv_lengths", "kv_starts", "block_mask", "page_table", "key_indices"}) {
    for (int64_t number = 0; number < sequence_count(inputs); ++number) {
      const char* name = bad_operand_of(inputs, given_sequence(inputs, number));
      if (name != nullptr && name == wanted) return name;
    }
  }
  return {};
}

bool is_in_use(const Inputs& inputs, const Sequence& sequence, int64_t key) {
  const Options& options = inputs.options;
  const int64_t last_position = sequence.offset + sequence.queries.length - 1;
  if (sequence.queries.length == 0 || key < sequence.start || key >= sequence.keys.length) return false;
  if (options.causal && key > last_position) return false;
  if (options.window.right && key > last_position + *options.window.right) return false;
  return !options.window.left || key >= sequence.offset - *options.window.left;
}

std::vector<bool> keys_with_influence(const Inputs& inputs, const Sequence& sequence, int64_t kv_head) {
  std::vector<bool> keys(sequence.keys.capacity);
  if (!inputs.key_indices) {
    for (int64_t key = 0; key < sequence.keys.length; ++key) keys[key] = is_in_use(inputs, sequence, key);
    return keys;
  }
  for (int64_t row = 0; row < sequence.queries.length; ++row) {
    for (const int32_t key : inputs.key_indices.sorted(sequence.queries.index(kv_head, row))) {
      if (key >= 0 && is_in_band(inputs, sequence, row, key)) keys[key] = true;
    }
  }
  return keys;
}

bool is_in_band(const Inputs& inputs, const Sequence& sequence, int64_t row, int64_t key) {
  if (row >= sequence.queries.length || key < sequence.start || key >= sequence.keys.length) return false;
  const Options& options = inputs.options;
  const int64_t position = row + sequence.offset;
  if (options.causal && key > position) return false;
  if (options.window.left && key < position - *options.window.left) return false;
  return !options.window.right || key <= position + *options.window.right;
}

bool is_visible(const Inputs& inputs, const Sequence& sequence, int64_t head, int64_t row, int64_t key) {
  if (!is_in_band(inputs, sequence, row, key)) return false;
  if (inputs.key_indices) {
    const int64_t kv_head = head / (inputs.q.extents()[1] / inputs.k.extents()[1]);
    if (!std::ranges::binary_search(inputs.key_indices.sorted(sequence.queries.index(kv_head, row)), key)) return false;
  }
  const Index pair{sequence.number, head, row, key};
  if (inputs.mask && inputs.mask[pair] == 0) return false;
  if (inputs.key_ranges && !is_in_a_range(inputs.key_ranges, sequence.queries.index(head, row), key)) return false;
  if (inputs.block_mask && !block_shows(inputs, pair)) return false;
  constexpr float kHidden = -std::numeric_limits<float>::infinity();
  if (inputs.bias && inputs.bias[pair] == kHidden) return false;
  return !inputs.relative_bias || inputs.relative_bias[relative_index(inputs, sequence, head, row, key)] != kHidden;
}

Index relative_index(const Inputs& inputs, const Sequence& sequence, int64_t head, int64_t row, int64_t key) {
  const int64_t radius = inputs.relative_bias.extents()[3] / 2;
  return {0, head, 0, std::clamp(key - (row + sequence.offset), -radius, radius) + radius};
}

double scale_of(const Inputs& inputs) {
  return inputs.options.scale.value_or(1 / std::sqrt(static_cast<double>(inputs.q.extents()[3])));
}

DropoutPattern::DropoutPattern(double dropout, uint64_t seed, int64_t sequence, int64_t head)
    : threshold_(static_cast<uint32_t>(std::ldexp(dropout, 32))) {
  const uint64_t high = seed >> 32U;
  const uint32_t for_rows = hashed(hashed(seed + kGoldenRatio) ^ high);
  const uint32_t for_keys = hashed(for_rows + high + 0x85ebca6bU);
  row_stream_ = hashed(hashed(for_rows + sequence) + head);
  key_stream_ = hashed(hashed(for_keys + head) + sequence);
}

bool DropoutPattern::keeps(int64_t row, int64_t key) const {
  return stirred(hashed(row_stream_ + row * kGoldenRatio) ^ hashed(key_stream_ + key * 0xc2b2ae35U)) >= threshold_;
}

}  // namespace anyattn::testkit
