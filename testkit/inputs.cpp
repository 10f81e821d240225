#include "testkit/inputs.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

namespace anyattn::testkit {
namespace {

Span span_of(int64_t number, int64_t rows, const std::vector<int32_t>& offsets, const std::vector<int32_t>& lengths) {
  Span span{.entry = number, .first = 0, .capacity = rows};
  if (!offsets.empty()) {
    span.entry = 0;
    span.first = std::clamp<int64_t>(offsets[number], 0, rows);
    span.capacity = std::clamp<int64_t>(offsets[number + 1], span.first, rows) - span.first;
  }
  span.length = lengths.empty() ? span.capacity : std::clamp<int64_t>(lengths[number], 0, span.capacity);
  return span;
}

constexpr uint32_t kFirstFactor = 0x7feb352d;
constexpr uint32_t kSecondFactor = 0x846ca68b;
constexpr uint32_t kGoldenRatio = 0x9e3779b9;

uint32_t stirred(uint32_t x) {
  x *= kFirstFactor;
  return (x ^ (x >> 15U)) * kSecondFactor;
}

uint32_t folded(uint32_t x) { return x ^ (x >> 16U); }

// Of the argument's low 32 bits.
uint32_t hashed(uint64_t x) { return folded(stirred(folded(static_cast<uint32_t>(x)))); }

}  // namespace

std::vector<Sequence> sequences_of(const Inputs& inputs) {
  const Lengths& given = inputs.lengths;
  const int64_t count = given.cu_seqlens_q.empty() ? inputs.q.extents()[0] : std::ssize(given.cu_seqlens_q) - 1;
  std::vector<Sequence> sequences;
  for (int64_t number = 0; number < count; ++number) {
    const Span queries = span_of(number, inputs.q.extents()[2], given.cu_seqlens_q, given.q_lengths);
    const Span keys = span_of(number, inputs.k.extents()[2], given.cu_seqlens_k, given.kv_lengths);
    int64_t offset = inputs.options.q_offset.value_or(keys.length - queries.length);
    if (!given.q_offsets.empty()) offset = given.q_offsets[number];
    sequences.push_back({number, queries, keys, offset});
  }
  return sequences;
}

bool is_visible(const Inputs& inputs, const Sequence& sequence, int64_t head, int64_t row, int64_t key) {
  if (row >= sequence.queries.length || key >= sequence.keys.length) return false;
  const Options& options = inputs.options;
  const int64_t position = row + sequence.offset;
  if (options.causal && key > position) return false;
  if (options.window.left && key < position - *options.window.left) return false;
  if (options.window.right && key > position + *options.window.right) return false;
  const Index pair{sequence.number, head, row, key};
  if (inputs.mask && inputs.mask[pair] == 0) return false;
  return !inputs.bias || inputs.bias[pair] != -std::numeric_limits<float>::infinity();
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
