// These kernels build the tile mask. A scan of a dense operand stops as soon as the rest of the tile could change
// nothing, so a finite bias costs one read a tile.
#include <algorithm>

#include "cuda/passes/passes.hpp"
#include "cuda/passes/warp_per_item.cuh"
#include "cuda/tile/mask_bits.cuh"
#include "cuda/tile/scheduler.cuh"

namespace anyattn::cuda {
namespace {

// A Region is one operand's part of a tile.
struct Region {
  const Strided& tensor;
  int64_t corner;
  int rows;
  int keys;

  ANYATTN_DEVICE Region(const Strided& operand, const Params& params, const core::Axes& tile, int log2_keys)
      : tensor(operand) {
    const int first_row = tile.row * rules::kMaskBlock;
    const int first_key = tile.column << log2_keys;
    corner = index_of(tensor, tile.batch, tile.head, first_row, first_key);
    rows = tensor.row == 0 ? 1 : min(params.q_len - first_row, rules::kMaskBlock);
    keys = tensor.column == 0 ? 1 : min(params.kv_len - first_key, 1 << log2_keys);
  }

  // Gives the union of flags_at(index) over pieces of kWidth keys, and stops once that holds `enough`.
  template <int kWidth, class FlagsAt>
  ANYATTN_DEVICE unsigned scan(unsigned enough, const FlagsAt& flags_at) const {
    constexpr int kLoadsInFlight = 8;
    const unsigned in_row = keys / kWidth;
    const unsigned count = rows * in_row;
    const auto piece = [&](unsigned index) {
      index = min(index + lane_index(), count - 1);
      return flags_at(corner + index / in_row * tensor.row + index % in_row * kWidth * tensor.column);
    };
    unsigned flags = ptx::warp_or(piece(0));
    for (unsigned first = 32; first < count && flags != enough; first += 32 * kLoadsInFlight) {
#pragma unroll
      for (int load = 0; load < kLoadsInFlight; ++load) flags |= piece(first + 32 * load);
      flags = ptx::warp_or(flags);
    }
    return flags;
  }
};

ANYATTN_DEVICE unsigned flags_of(bool some_visible, bool some_masked) {
  return (some_visible ? rules::kSomeVisible : 0) | (some_masked ? rules::kSomeMasked : 0);
}

ANYATTN_DEVICE unsigned mask_flags(const Region& region) {
  const auto* const bytes = static_cast<const uint8_t*>(region.tensor.data);
  const bool in_vectors = region.tensor.column == 1 && region.tensor.row % 16 == 0 && region.keys % 16 == 0 &&
                          reinterpret_cast<uintptr_t>(bytes + region.corner) % 16 == 0;
  if (!in_vectors) {
    return region.scan<1>(flags_of(true, true),
                          [&](int64_t index) { return flags_of(bytes[index] != 0, bytes[index] == 0); });
  }
  return region.scan<16>(flags_of(true, true), [&](int64_t index) {
    const uint4 words = *reinterpret_cast<const uint4*>(bytes + index);
    const unsigned zeros =
        __vcmpeq4(words.x, 0) | __vcmpeq4(words.y, 0) | __vcmpeq4(words.z, 0) | __vcmpeq4(words.w, 0);
    return flags_of((words.x | words.y | words.z | words.w) != 0, zeros != 0);
  });
}

template <class Element>
ANYATTN_DEVICE bool bias_hides_all(const Region& region) {
  const auto* const values = static_cast<const Element*>(region.tensor.data);
  return 0 == region.scan<1>(rules::kSomeVisible,
                             [&](int64_t index) { return flags_of(load_float(values + index) != -kInfinity, false); });
}

ANYATTN_DEVICE unsigned dense_flags(const Params& params, const core::Axes& tile, int log2_keys) {
  const unsigned flags =
      params.mask.data == nullptr ? rules::kSomeVisible : mask_flags({params.mask, params, tile, log2_keys});
  if (params.bias.data == nullptr || (flags & rules::kSomeVisible) == 0) return flags;
  const Region region(params.bias, params, tile, log2_keys);
  const bool hides =
      with_float_type(params.bias.dtype, [&]<class Element>(Element) { return bias_hides_all<Element>(region); });
  return hides ? flags & ~rules::kSomeVisible : flags;
}

// A Strip is one row of tiles. Its methods give each lane the flags of tile `first` + lane_index().
struct Strip {
  const Params& params;
  core::Axes place;
  rules::Range rows;  // In a varlen batch these count from the first sequence.
  int keys;

  ANYATTN_DEVICE Strip(const Params& call, const core::Axes& item) : params(call), place(item), keys(call.kv_len) {
    rows = {static_cast<int>(item.row * rules::kMaskBlock), params.q_len};
    if (params.cu_seqlens_q.data != nullptr) {
      constexpr Divisor kSize = make_divisor(rules::kMaskBlock);
      const int batch_index = batch_index_of_slot(params, params.cu_seqlens_q, params.q_len, item.row, kSize);
      const Sequence sequence = sequence_by_lengths(params, batch_index, false);
      const int tile = item.row - rules::first_mask_tile_row(batch_index, sequence.q_begin);
      rows = {sequence.q_begin + max(tile, 0) * rules::kMaskBlock, sequence.q_begin + sequence.q_span};
      keys = is_in_batch(params, batch_index) ? sequence.kv_span : 0;
    }
    rows.hi = min(rows.hi, rows.lo + rules::kMaskBlock);
  }

  ANYATTN_DEVICE int log2_keys() const { return rules::log2_mask_tile_keys(keys); }
  ANYATTN_DEVICE int columns() const {
    if (rows.hi <= rows.lo || keys == 0) return 0;
    return params.tile_mask.column == 0 ? 1 : ((keys - 1) >> log2_keys()) + 1;
  }

  // Here each lane takes two rows, and holds a bit for each tile.
  ANYATTN_DEVICE unsigned range_flags(int first) const {
    const int shift = log2_keys();
    unsigned touched = 0;
    unsigned covered[2] = {};
    for (int index = 0; index < params.key_ranges.count; ++index) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int row = min(rows.lo + 32 * half + lane_index(), rows.hi - 1);
        const rules::Range range = key_range(params, place.batch, place.head, row, index);
        touched |= rules::bits_of_range(rules::tiles_touched_by(range, keys, shift), first);
        covered[half] |= rules::bits_of_range(rules::tiles_covered_by(range, keys, shift), first);
      }
    }
    const auto in_any_row = [](unsigned bits) { return (ptx::warp_or(bits) >> lane_index() & 1U) != 0; };
    return flags_of(in_any_row(touched), in_any_row(~(covered[0] & covered[1])));
  }

  ANYATTN_DEVICE unsigned block_flags(int first) const {
    const int shift = log2_keys() - rules::kLog2MaskBlock;
    const int tile = first + lane_index();
    const int end = min((tile + 1) << shift, (keys + rules::kMaskBlock - 1) / rules::kMaskBlock);
    unsigned flags = 0;
    for (int block = tile << shift; block < end; ++block)
      flags |= rules::flags_of_block(read_word(params.block_mask.blocks, place.batch, place.head, place.row, block));
    return flags;
  }
};

// A warp takes `width` tiles of a row at a time, which is one where it must scan a dense operand.
struct BuildTileMask : WarpPerItem, DependentLaunch {
  ANYATTN_DEVICE static void run(const Params& params, const core::Axes& counts, const int& width) {
    const core::Axes own = item(counts);
    ptx::wait_for_earlier_kernels();
    if (own.batch >= counts.batch) return;
    const Strip strip(params, own);
    const TileMask& tile_mask = params.tile_mask;
    uint8_t* const row =
        tile_mask.data + own.batch * tile_mask.batch + own.head * tile_mask.head + own.row * tile_mask.row;
    const int columns = strip.columns();
    for (int first = own.column * width; first < columns; first += counts.column * width) {
      unsigned flags = params.key_ranges.count > 0 ? strip.range_flags(first) : rules::kSomeVisible;
      if (params.block_mask.blocks.data != nullptr) flags = rules::flags_under_both(flags, strip.block_flags(first));
      if (width == 1 && (warp_uniform(flags) & rules::kSomeVisible) != 0) {
        flags = rules::flags_under_both(flags,
                                        dense_flags(params, {own.batch, own.head, own.row, first}, strip.log2_keys()));
      }
      if (lane_index() < min(width, columns - first)) row[first + lane_index()] = flags;
    }
  }
};

// A warp takes one row or column of tiles.
struct FindHulls : WarpPerItem, DependentLaunch {
  ANYATTN_DEVICE static void run(const Params& params, const core::Axes& counts) {
    const core::Axes own = item(counts);
    ptx::wait_for_earlier_kernels();
    if (own.batch >= counts.batch) return;
    const TileMask& tile_mask = params.tile_mask;
    const TileMask::Hulls& hulls = tile_mask.hulls;
    const bool is_row = own.row < hulls.rows;
    const int shift = is_row ? rules::log2_mask_tile_keys(params.kv_len) : rules::kLog2MaskBlock;
    const int64_t step = is_row ? tile_mask.column : tile_mask.row;
    const int count = step == 0 ? 1 : (((is_row ? params.kv_len : params.q_len) - 1) >> shift) + 1;
    const uint8_t* const line = tile_mask.data + own.batch * tile_mask.batch + own.head * tile_mask.head +
                                (is_row ? own.row * tile_mask.row : own.row - hulls.rows);
    rules::Range hull{rules::kPositionLimit, 0};
#pragma unroll 8
    for (int tile = lane_index(); tile < count; tile += 32) {
      if ((line[tile * step] & rules::kSomeVisible) != 0)
        hull = {min(hull.lo, tile << shift), step == 0 ? rules::kPositionLimit : (tile + 1) << shift};
    }
    hull = {-ptx::warp_max(-hull.lo), ptx::warp_max(hull.hi)};
    if (lane_index() == 0) hulls.data[own.batch * hulls.batch + own.head * hulls.head + own.row] = hull;
  }
};

}  // namespace

void build_tile_mask(const Params& params, const core::Axes& extent, Stream stream) {
  constexpr int64_t kWarpsInRow = 8;
  const int width = params.mask.data != nullptr || params.bias.data != nullptr ? 1 : 32;
  core::Axes counts = extent;
  if (width > 1) counts.column = std::min(divide_up(extent.column, width), kWarpsInRow);
  launch(entry_point_of<BuildTileMask>(), BuildTileMask::grid(counts), stream, params, counts, width);
  if (params.tile_mask.hulls.data == nullptr) return;
  counts = {extent.batch, extent.head, extent.row + extent.column, 1};
  launch(entry_point_of<FindHulls>(), FindHulls::grid(counts), stream, params, counts);
}

}  // namespace anyattn::cuda
