#include "cpu/bias_gradient.hpp"

#include <algorithm>
#include <numeric>

#include "core/rounding.hpp"

namespace anyattn::cpu {
namespace {

// Enough rows to repay the packing of a key block.
constexpr int kTileRows = 192;

// The indices that add to `own` on an axis of dbias.
Range summed(int64_t extent, Range own, int all) { return extent == 1 ? Range{0, all} : overlap(own, {0, all}); }

}  // namespace

BiasGradient::BiasGradient(const Setup& setup, StripGradients& strips, Arena& arena)
    : setup_(setup),
      extent_(setup.problem[Operand::dbias].extent),
      strips_(strips),
      tile_rows_(setup.problem[Operand::dbias] ? kTileRows : 0),
      sums_(arena.tile(tile_rows_, setup.block_kv)) {}

void BiasGradient::run(const Call& call, Share& share) {
  if (!call[Operand::dbias]) return;
  const core::Problem& problem = setup_.problem;
  const int rows = static_cast<int>(extent_.row);
  const int keys = static_cast<int>(extent_.column);
  const double pairs = 1.0 * problem.batch * problem.heads * problem.q_len * problem.kv_len;
  const double pairs_per_element = pairs / static_cast<double>(problem[Operand::dbias].element_count());
  for (int64_t matrix = 0; matrix < extent_.batch * extent_.head; ++matrix) {
    for (int row_block = 0; row_block < divide_up(rows, tile_rows_); ++row_block) {
      for (int key_block = 0; key_block < divide_up(keys, setup_.block_kv); ++key_block) {
        const Place place{static_cast<int>(matrix / extent_.head), static_cast<int>(matrix % extent_.head),
                          block_of(row_block, tile_rows_, rows), block_of(key_block, setup_.block_kv, keys)};
        // Two products for each pair, where the main sweep has five.
        const double cost = 0.4 * pairs_per_element * length_of(place.rows) * length_of(place.keys);
        if (share.takes(cost + 1)) compute(call, place);
      }
    }
  }
}

void BiasGradient::compute(const Call& call, const Place& place) {
  std::fill(sums_.data, sums_.row(length_of(place.rows)), 0.0F);
  const Range entries = summed(extent_.batch, {place.entry, place.entry + 1}, setup_.problem.batch);
  const Range heads = summed(extent_.head, {place.head, place.head + 1}, setup_.problem.heads);
  for (int entry = entries.lo; entry < entries.hi; ++entry) {
    for (int head = heads.lo; head < heads.hi; ++head) add_head(call, call.head(call.entry(entry), head), place);
  }
  setup_.routines.store(
      sums_, kUnscaled,
      call[Operand::dbias].block(place.entry, place.head, place.rows.lo, length_of(place.rows), place.keys));
}

void BiasGradient::add_head(const Call& call, const HeadGroup& head, const Place& place) {
  const rules::Band& band = head.sequence.band;
  const Range rows = summed(extent_.row, place.rows, band.rows);
  const Range blocks = rules::tiles_touching(summed(extent_.column, place.keys, band.keys), setup_.block_kv);
  for (int block = blocks.lo; block < blocks.hi; ++block) {
    const Range keys = block_of(block, setup_.block_kv, band.keys);
    strips_.begin_block(keys);
    for (QueryRange rest = head.queries_of(overlap(rows, rules::rows_of_any_key(band, keys))); rest.size() > 0;) {
      checkpoint();
      const Patch patch = strips_.last_strip(call, head, rest);
      rest.hi -= height_of(patch.strip);
      if (!is_empty(patch.keys)) add_patch(call, patch, place);
    }
  }
}

void BiasGradient::add_patch(const Call& call, const Patch& patch, const Place& place) {
  const Tile d_scores = strips_.compute(call, patch).d_scores;
  const int count = length_of(patch.keys);
  for (int index = 0; index < height_of(patch.strip); ++index) {
    const float* const terms = d_scores.row(index);
    float* const sums = sums_.row(extent_.row == 1 ? 0 : patch.strip[index].row - place.rows.lo);
    if (extent_.column == 1) {
      *sums += std::reduce(terms, terms + count);
    } else {
      setup_.routines.add_scaled(terms, 1, sums + (patch.keys.lo - place.keys.lo), count);
    }
  }
}

}  // namespace anyattn::cpu
