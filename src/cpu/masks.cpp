#include "cpu/masks.hpp"

#include <algorithm>
#include <array>
#include <bit>

#include "rules/tile_mask.h"

namespace anyattn::cpu {
namespace {

// The sparse masks are turned into bits for this many queries at a time.
constexpr int kQueriesAtOnce = 32;

// This is rules::flags_under_both for each word.
WordFlags under_both(WordFlags first, WordFlags second) {
  return {first.visible & second.visible, first.masked | second.masked};
}

// This is rules::bits_of_range for up to a word of keys.
uint64_t bits_among(Range range, Range keys) {
  const auto below = [&](int key) { return low_bits(std::clamp(key, keys.lo, keys.hi) - keys.lo); };
  return below(range.hi) & ~below(range.lo);
}

Range range_at(const Tensor& ranges, const int32_t* row, int index) {
  return {row[ranges.stride.column * 2 * index], row[ranges.stride.column * (2 * index + 1)]};
}

// Finding that a tile of a bias is all zeros costs a pass over it, which only several users of its flags repay.
bool repays_finding_zeros(const Call& call) {
  const Tensor& bias = call[Operand::bias];
  const core::Axes& stride = call.tile_flags.stride;
  const int64_t users =
      int64_t{stride.batch == 0 ? call.problem.batch : 1} * (stride.head == 0 ? call.problem.heads : 1);
  return users >= int64_t{2} * bias.element_bytes;
}

// Rows that are the same memory count as one.
Matrix distinct_rows(const Matrix& part) { return part.row_stride == 0 ? part.slice(0, 1) : part; }

}  // namespace

Masks::Masks(const Call& call)
    : call_(call),
      mask_(call[Operand::mask]),
      bias_(call[Operand::bias]),
      ranges_(call[Operand::key_ranges]),
      blocks_(call[Operand::block_mask]),
      has_sparse_(ranges_ || blocks_) {}

WordFlags Masks::lower(const Sequence& sequence, int head, Range rows, Range keys) const {
  WordFlags flags{kAllWords, 0};
  if (ranges_) flags = lower_ranges(sequence, head, rows, keys);
  if (blocks_) flags = under_both(flags, lower_blocks(sequence, head, rows.lo, keys));
  const auto add_dense = [&](const Tensor& tensor, bool may_be_plain) {
    // The words that are hidden already are not read.
    const WordFlags known{~flags.visible, may_be_plain ? flags.masked | ~flags.visible : kAllWords};
    const Matrix part = tensor.block(sequence.batch_index, head, rows.lo, length_of(rows), keys);
    flags = under_both(flags, call_.routines.lower_dense(distinct_rows(part), known));
  };
  if (mask_) add_dense(mask_, true);
  if (bias_) add_dense(bias_, repays_finding_zeros(call_));
  return flags;
}

WordFlags Masks::lower_ranges(const Sequence& sequence, int head, Range rows, Range keys) const {
  const int first_word = keys.lo / kWordKeys;
  WordFlags flags{0, 0};
  for (int row = rows.lo; row < rows.hi; ++row) {
    const int32_t* const bounds = ranges_.at<int32_t>(sequence.batch_index, head, sequence.rows.lo + row);
    uint32_t covered = 0;
    for (int index = 0; index < call_.problem.range_count; ++index) {
      const Range range = range_at(ranges_, bounds, index);
      flags.visible |= rules::bits_of_range(rules::tiles_touched_by(range, keys.hi, rules::kLog2MaskBlock), first_word);
      covered |= rules::bits_of_range(rules::tiles_covered_by(range, keys.hi, rules::kLog2MaskBlock), first_word);
    }
    flags.masked |= ~covered;
  }
  return flags;
}

WordFlags Masks::lower_blocks(const Sequence& sequence, int head, int row, Range keys) const {
  const int32_t* const entries =
      blocks_.at<int32_t>(sequence.batch_index, head, row / rules::kMaskBlock, keys.lo / kWordKeys);
  WordFlags flags{0, 0};
  for (int word = 0; word < divide_up(length_of(keys), kWordKeys); ++word)
    flags.add(word, rules::flags_of_block(entries[word * blocks_.stride.column]));
  return flags;
}

void Masks::find_sparse_bits(const Sequence& sequence, int head, Range rows, Range keys, uint64_t* bits,
                             int step) const {
  const auto bits_of = [&](int row) -> uint64_t& { return bits[ptrdiff_t{row - rows.lo} * step]; };
  const int32_t* const first = ranges_.at<int32_t>(sequence.batch_index, head, sequence.rows.lo);
  for (int row = rows.lo; row < rows.hi; ++row) {
    uint64_t seen = ranges_ ? 0 : low_bits(length_of(keys));
    for (int index = 0; index < call_.problem.range_count; ++index)
      seen |= bits_among(range_at(ranges_, first + row * ranges_.stride.row, index), keys);
    bits_of(row) = seen;
  }
  if (!blocks_) return;
  const Tensor& patterns = call_[Operand::block_patterns];
  for (int row = rows.lo; row < rows.hi;) {
    const int block = row / rules::kMaskBlock;
    const int end = std::min((block + 1) * rules::kMaskBlock, rows.hi);
    const int entry = *blocks_.at<int32_t>(sequence.batch_index, head, block, keys.lo / kWordKeys);
    if (rules::has_pattern(entry, call_.problem.pattern_count)) {
      const uint32_t* const pattern = patterns.at<uint32_t>(entry);
      for (; row < end; ++row) {
        const uint32_t* const halves = pattern + (row - block * rules::kMaskBlock) * patterns.stride.row;
        bits_of(row) &= (halves[0] | uint64_t{halves[patterns.stride.column]} << 32U) >> keys.lo % kWordKeys;
      }
    } else if (entry != rules::kBlockVisible) {
      for (; row < end; ++row) bits_of(row) = 0;
    }
    row = end;
  }
}

void Masks::find_sparse_bits(const GqaGroup& group, Strip strip, Range keys, uint64_t* bits) const {
  group.for_each_head(strip, [&](int head, Range rows, int first) {
    find_sparse_bits(group.sequence, head, rows, keys, bits + first, group.heads);
  });
}

// A search that ends early tells nothing about the keys that it has not found.
uint64_t Masks::seen_by(const GqaGroup& group, Strip strip, Range keys, uint64_t enough) const {
  uint64_t seen = low_bits(length_of(keys));
  if (has_sparse_) {
    uint64_t any = 0;
    std::array<uint64_t, kQueriesAtOnce> bits;
    for (int first = 0; first < height_of(strip) && (any & enough) == 0; first += kQueriesAtOnce) {
      const int count = std::min(height_of(strip) - first, kQueriesAtOnce);
      find_sparse_bits(group, strip.subspan(first, count), keys, bits.data());
      for (int row = 0; row < count; ++row) any |= bits[row];
    }
    if ((any & enough) == 0) seen = any;
  }
  for (const Tensor* const tensor : {&mask_, &bias_}) {
    if (!*tensor || seen == 0) continue;
    uint64_t any = 0;
    const auto add = [&](const Matrix& part) {
      if ((any & enough) == 0) any |= call_.routines.visible_bits(distinct_rows(part), enough);
    };
    if (tensor->stride.head == 0) {
      const Range rows = rows_of(strip);
      add(tensor->block(group.sequence.batch_index, 0, rows.lo, length_of(rows), keys));
    } else {
      group.for_each_head(*tensor, strip, keys, [&](const Matrix& part, int /*first*/) { add(part); });
    }
    if ((any & enough) == 0) seen &= any;
  }
  return seen;
}

void Masks::apply(const TileInfo& tile, Tile scores) const {
  if (tile.is_listed()) {
    apply_to_listed(tile, scores);
    return;
  }
  const uint32_t words = tile.masked_words();
  if (words == 0) return;
  if (mask_) {
    const Range keys = tile.keys_of_words({std::countr_zero(words), static_cast<int>(std::bit_width(words))});
    const Tile part = scores.from(0, keys.lo - tile.keys.lo);
    tile.group.for_each_head(mask_, tile.strip, keys, part, [&](const Matrix& flags, Tile rows) {
      for (int row = 0; row < flags.rows; ++row) {
        const uint8_t* const first = reinterpret_cast<const uint8_t*>(flags.data) + row * flags.row_stride;
        call_.routines.apply_mask(rows.row(row), flags.columns, first, flags.column_stride);
      }
    });
  }
  for (uint32_t rest = has_sparse_ ? words : 0; rest != 0; rest &= rest - 1) {
    const int word = std::countr_zero(rest);
    const Range keys = tile.keys_of_words({word, word + 1});
    std::array<uint64_t, kQueriesAtOnce> bits;
    for (int first = 0; first < tile.rows(); first += kQueriesAtOnce) {
      const int count = std::min(tile.rows() - first, kQueriesAtOnce);
      find_sparse_bits(tile.group, tile.strip.subspan(first, count), keys, bits.data());
      call_.routines.apply_bits(scores.from(first, keys.lo - tile.keys.lo), count, length_of(keys), bits.data());
    }
  }
}

void Masks::apply_to_listed(const TileInfo& tile, Tile scores) const {
  const Sequence& sequence = tile.group.sequence;
  for (int row = 0; row < tile.rows(); ++row) {
    const Query query = tile.strip[row];
    for (int place = 0; place < tile.columns(); ++place) {
      const int key = tile.listed[place];
      uint64_t seen = mask_ ? *mask_.at<uint8_t>(sequence.batch_index, query.head, query.row, key) : 1;
      if (has_sparse_ && seen != 0)
        find_sparse_bits(sequence, query.head, {query.row, query.row + 1}, {key, key + 1}, &seen, 1);
      if (seen == 0) scores.row(row)[place] = kHidden;
    }
  }
}

}  // namespace anyattn::cpu
