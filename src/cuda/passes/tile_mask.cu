// This kernel builds the tile mask from the mask and the bias. A scan stops as soon as the rest of the tile could
// change nothing, so a finite bias costs one read a tile.
#include "cuda/passes/passes.hpp"
#include "cuda/passes/warp_per_item.cuh"

namespace anyattn::cuda {
namespace {

// A Region is one operand's part of a tile.
struct Region {
  const Strided& tensor;
  int64_t corner;
  int rows;
  int keys;

  ANYATTN_DEVICE Region(const Strided& operand, const Params& params, const core::Axes& tile) : tensor(operand) {
    const int first_row = tile.row * TileMask::kRows;
    const int first_key = tile.column << params.tile_mask.log2_keys;
    corner = index_of(tensor, tile.batch, tile.head, first_row, first_key);
    rows = tensor.row == 0 ? 1 : min(params.q_len - first_row, TileMask::kRows);
    keys = tensor.column == 0 ? 1 : min(params.kv_len - first_key, 1 << params.tile_mask.log2_keys);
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
  return (some_visible ? TileMask::kSomeVisible : 0) | (some_masked ? TileMask::kSomeMasked : 0);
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
  return 0 == region.scan<1>(TileMask::kSomeVisible,
                             [&](int64_t index) { return flags_of(load_float(values + index) != -kInfinity, false); });
}

struct BuildTileMask : WarpPerItem, DependentLaunch {
  ANYATTN_DEVICE static void run(const Params& params, const core::Axes& counts) {
    const core::Axes tile = item(counts);
    ptx::wait_for_earlier_kernels();
    if (tile.batch >= counts.batch) return;
    unsigned flags = params.mask.data == nullptr ? TileMask::kSomeVisible : mask_flags({params.mask, params, tile});
    if (params.bias.data != nullptr && (flags & TileMask::kSomeVisible) != 0) {
      const Region region(params.bias, params, tile);
      if (with_float_type(params.bias.dtype, [&]<class Element>(Element) { return bias_hides_all<Element>(region); }))
        flags &= ~TileMask::kSomeVisible;
    }
    const TileMask& tile_mask = params.tile_mask;
    if (lane_index() == 0) {
      tile_mask.data[tile.batch * tile_mask.batch + tile.head * tile_mask.head + tile.row * tile_mask.row +
                     tile.column * tile_mask.column] = flags;
    }
  }
};

}  // namespace

void build_tile_mask(const Params& params, const core::Axes& counts, Stream stream) {
  launch(entry_point_of<BuildTileMask>(), BuildTileMask::grid(counts), stream, params, counts);
}

}  // namespace anyattn::cuda
