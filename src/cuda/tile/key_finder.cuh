// Kernels that gather k and v row by row find each key's row here, whether it is paged, listed in key_indices, or
// neither.
#pragma once

#include "cuda/tile/iterator.cuh"
#include "cuda/tile/scheduler.cuh"

namespace anyattn::cuda {

struct FoundKey {
  int key;  // It is negative if there is none, or if the key may hold anything. Its row then reads as zeros.
  rules::PageRow place;

  // Gives null if there is no key.
  template <class Element>
  ANYATTN_DEVICE const Element* row_in(const Params& params, const Matrix& matrix, int kv_head) const {
    return key < 0 ? nullptr : any_row_in<Element>(params, matrix, kv_head);
  }

  template <class Element>
  ANYATTN_DEVICE const Element* any_row_in(const Params& params, const Matrix& matrix, int kv_head) const {
    const unsigned page = rules::listed_page(place.page, params.pages.count);
    return static_cast<const Element*>(matrix.data) + kv_head * matrix.head +
           (page * matrix.batch + static_cast<unsigned>(place.row) * matrix.row);
  }
};

ANYATTN_DEVICE FoundKey find_key_among(const Params& params, const Sequence& sequence, rules::Range usable, int key) {
  return rules::contains(usable, key) ? FoundKey{key, place_of_key(params, sequence, key)} : FoundKey{-1, {}};
}

// The nearest of the `usable` keys, which must not be empty, stands in for any other, whose P is 0.
ANYATTN_DEVICE FoundKey find_nearest_key(const Params& params, const Sequence& sequence, rules::Range usable, int key) {
  return {key, place_of_key(params, sequence, rules::clamped(key, usable.lo, usable.hi - 1))};
}

// This goes through a work tile's keys. With key_indices the work tile has one query, and the tiles lie along its list.
template <int kKeys>
class KeyFinder {
 public:
  ANYATTN_DEVICE KeyFinder(const Params& params, const KeyIndices& indices, const WorkTile& work, int queries)
      : params_(params),
        indices_(indices),
        work_(work),
        tiles_(params, along_tiles(), work.head, {work.first, work.first + queries}) {
    tiles_.keep_split(work.split, warp_uniform(work.splits.value));
  }

  ANYATTN_DEVICE bool is_listed() const { return indices_.count >= 0; }

  // Without a tile mask, every tile counts as masked.
  ANYATTN_DEVICE VisibleTile next() {
    VisibleTile tile = tiles_.next(params_, work_.sequence, work_.head);
    tile.masked |= params_.has_masks && params_.tile_mask.data == nullptr;
    return tile;
  }

  ANYATTN_DEVICE FoundKey find(VisibleTile tile, int index) const {
    const Sequence& sequence = work_.sequence;
    rules::Range usable{rules::first_key_in_use(sequence.band), sequence.band.keys};
    int key = tile ? tile.first + index : -1;
    if (is_listed()) {
      usable = rules::keys_of_row(sequence.band, work_.first);
      const int64_t entry =
          index_of(indices_.table, sequence.batch_index, work_.kv_head, sequence.q_begin + work_.first, key);
      key =
          rules::contains({0, indices_.count}, key) ? __ldca(static_cast<const int*>(indices_.table.data) + entry) : -1;
    }
    return find_key_among(params_, sequence, usable, key);
  }

 private:
  ANYATTN_DEVICE Sequence along_tiles() const {
    Sequence sequence = work_.sequence;
    if (is_listed())
      sequence.band =
          rules::make_band(sequence.band.rows, {0, indices_.count}, 0, rules::kUnbounded, rules::kUnbounded);
    return sequence;
  }

  const Params& params_;
  const KeyIndices& indices_;
  const WorkTile& work_;
  TileIterator<Side::keys, kKeys, true> tiles_;
};

}  // namespace anyattn::cuda
