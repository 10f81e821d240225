#include "cpu/tile_mask.hpp"

#include <algorithm>
#include <bit>

#include "core/tile_mask.hpp"
#include "cpu/pool.hpp"
#include "rules/tile_mask.h"

namespace anyattn::cpu {
namespace {

constexpr int kKeysAtOnce = kMostWords * kWordKeys;

}  // namespace

core::TensorLayout TileMask::layout_for(const core::Problem& problem) {
  if (!core::wants_tile_mask(problem) || problem.has(Feature::key_indices)) return {};
  return core::dense_layout(DType::u8, core::tile_mask_extent(problem));
}

void TileMask::forget(const Call& call) {
  static_assert(sizeof(Cell) == 1);
  if (!call.tile_flags) return;
  Cell* const cells = call.tile_flags.at<Cell>(0);
  const int64_t count = layout_for(call.problem).element_count();
  for (int64_t index = 0; index < count; ++index) cells[index].store(0, std::memory_order_relaxed);
}

unsigned TileMask::lower(const Sequence& sequence, int head, int tile_row, int key, Cell* cells) const {
  const int room = length_of(sequence.keys);
  const int log2_keys = rules::log2_mask_tile_keys(room);
  const int tile_keys = 1 << log2_keys;
  const Range rows = block_of(tile_row, rules::kMaskBlock, length_of(sequence.rows));
  const Range near = block_of(key / kKeysAtOnce, kKeysAtOnce, room);
  const Range in_band = overlap(near, rules::keys_of_any_row(sequence.band, rows));
  const Range tiles = rules::tiles_touching({std::min(in_band.lo, key), std::max(in_band.hi, key + 1)}, tile_keys);
  const Range keys{tiles.lo * tile_keys, std::min(tiles.hi * tile_keys, room)};

  unsigned wanted = 0;
  unsigned joined = 0;
  for (int first = keys.lo; first < keys.hi; first += kKeysAtOnce) {
    const Range part{first, std::min(first + kKeysAtOnce, keys.hi)};
    const WordFlags flags = masks_.lower(sequence, head, rows, part);
    for (int word = 0; word < divide_up(length_of(part), kWordKeys); ++word) {
      joined |= flags.of(word);
      const int end = first + (word + 1) * kWordKeys;
      if (end < keys.hi && (end & (tile_keys - 1)) != 0) continue;
      const int tile = (end - 1) >> log2_keys;
      cells[tile * call_.tile_flags.stride.column].store(static_cast<uint8_t>(joined), std::memory_order_relaxed);
      if (tile == key >> log2_keys) wanted = joined;
      joined = 0;
    }
  }
  return wanted;
}

// A tile that reaches past the sequence's lengths counts as partial, so that the padding cannot shape the work.
WordFlags TileMask::flags(const GqaGroup& group, Range rows, Range keys, int first_key) const {
  const Sequence& sequence = group.sequence;
  const Tensor& table = call_.tile_flags;
  const Range words = rules::tiles_touching({keys.lo - first_key, keys.hi - first_key}, kWordKeys);
  const uint32_t all = rules::bits_of_range(words, 0);
  if (!table) return {all, masks_.exist() ? all : 0};
  const Range tile_rows = rules::tiles_touching(overlap(rows, {0, sequence.band.rows}), rules::kMaskBlock);
  if (std::min(tile_rows.hi * rules::kMaskBlock, length_of(sequence.rows)) > sequence.band.rows) return {all, all};

  const int room = length_of(sequence.keys);
  const int log2_keys = rules::log2_mask_tile_keys(room);
  const int padded_tile = sequence.band.keys < room ? sequence.band.keys >> log2_keys : -1;
  const int first_row =
      call_.problem.has(Feature::varlen) ? rules::first_mask_tile_row(sequence.batch_index, sequence.rows.lo) : 0;
  WordFlags joined{0, 0};
  for (int head = group.first_head; head < group.first_head + (table.stride.head == 0 ? 1 : group.heads); ++head) {
    for (int tile_row = tile_rows.lo; tile_row < tile_rows.hi; ++tile_row) {
      Cell* const cells = table.at<Cell>(sequence.batch_index, head, first_row + tile_row);
      for (int word = words.lo; word < words.hi; ++word) {
        const int key = first_key + word * kWordKeys;
        const int tile = key >> log2_keys;
        const unsigned known = tile == padded_tile ? rules::kSomeVisible | rules::kSomeMasked
                                                   : cells[tile * table.stride.column].load(std::memory_order_relaxed);
        joined.add(word, known != 0 ? known : lower(sequence, head, tile_row, key, cells));
      }
    }
  }
  return joined;
}

bool TileMask::hides(const GqaGroup& group, Range rows, int block) const {
  if (!call_.tile_flags) return false;
  checkpoint();
  const Range keys = block_of(block, call_.block_kv, group.sequence.band.keys);
  return flags(group, rows, keys, keys.lo).visible == 0;
}

int TileMask::first_visible_block(const GqaGroup& group, Range rows, Range blocks) const {
  while (!is_empty(blocks) && hides(group, rows, blocks.lo)) ++blocks.lo;
  return blocks.lo;
}

Range TileMask::visible_blocks(const GqaGroup& group, Range rows, Range blocks) const {
  blocks.lo = first_visible_block(group, rows, blocks);
  while (!is_empty(blocks) && hides(group, rows, blocks.hi - 1)) --blocks.hi;
  return blocks;
}

void TileMask::take_run(TileInfo& tile) const {
  if (tile.flags.visible == 0) {
    tile.keys = {};
    return;
  }
  const int step = call_.routines.gemm.key_step;
  const Range in_band = overlap(rules::keys_of_any_row(tile.group.sequence.band, rows_of(tile.strip)), tile.block);
  const auto is_masked = [&](int key) { return tile.flags.is_masked((key - tile.block.lo) / kWordKeys); };
  while (tile.flags.visible != 0) {
    const int first = std::countr_zero(tile.flags.visible);
    // An invariant row's bits must not depend on where its neighbours leave gaps.
    const int end = call_.problem.has(Feature::batch_invariant) ? static_cast<int>(std::bit_width(tile.flags.visible))
                                                                : first + std::countr_one(tile.flags.visible >> first);
    tile.flags.visible &= ~rules::bits_of_range({first, end}, 0);
    Range keys = overlap(in_band, {tile.block.lo + first * kWordKeys, tile.block.lo + end * kWordKeys});

    while (!is_empty(keys) && is_masked(keys.lo)) {
      const Range part = overlap(keys, block_of(keys.lo / kWordKeys, kWordKeys, keys.hi));
      const uint64_t seen = masks_.seen_by(tile.group, tile.strip, part, low_bits(step - part.lo % step));
      keys.lo = seen == 0 ? part.hi : part.lo + std::countr_zero(seen);
      if (seen != 0) break;
    }
    while (!is_empty(keys) && is_masked(keys.hi - 1)) {
      const Range part = overlap(keys, block_of((keys.hi - 1) / kWordKeys, kWordKeys, keys.hi));
      const uint64_t seen = masks_.seen_by(tile.group, tile.strip, part, uint64_t{1} << (length_of(part) - 1));
      keys.hi = part.lo + static_cast<int>(std::bit_width(seen));
      if (seen != 0) break;
    }
    if (is_empty(keys)) continue;
    tile.keys = {keys.lo - keys.lo % step, keys.hi};
    return;
  }
  tile.keys = {};
}

// Each thread asks about every task, which would be slow with a dense operand for each head.
double TileMask::visible_share(const GqaGroup& group, Range rows) const {
  constexpr int kRowsPerSample = 256;
  constexpr int kMostSamples = 8;
  if (!call_.tile_flags || call_[Operand::mask].stride.head != 0 || call_[Operand::bias].stride.head != 0) return 1;
  const rules::Band& band = group.sequence.band;
  rows = overlap(rows, {0, band.rows});
  const int samples = std::min(divide_up(length_of(rows), kRowsPerSample), kMostSamples);
  int visible = 1;
  int words = 1;
  for (int sample = 0; sample < samples; ++sample) {
    const int row = rows.lo + static_cast<int>(int64_t{2 * sample + 1} * length_of(rows) / samples / 2);
    const Range keys = rules::keys_of_row(band, row);
    words += length_of(rules::tiles_touching(keys, kWordKeys));
    for (int first = keys.lo - keys.lo % kWordKeys; first < keys.hi; first += kKeysAtOnce)
      visible +=
          std::popcount(flags(group, {row, row + 1}, overlap(keys, {first, first + kKeysAtOnce}), first).visible);
  }
  return static_cast<double>(visible) / words;
}

}  // namespace anyattn::cpu
