#include "cpu/scores.hpp"

#include <algorithm>
#include <limits>
#include <utility>

#include "cpu/relative_bias.hpp"
#include "os/machine.hpp"
#include "rules/score.h"

namespace anyattn::cpu {
namespace {

// A small bias stays in the cache from one sequence or head to the next.
bool has_large_bias(const core::Problem& problem) {
  const core::TensorLayout& bias = problem[Operand::bias];
  return bias && bias.element_count() > os::second_level_cache_bytes() / 4 / core::size_of(bias.dtype);
}

}  // namespace

Scores::Scores(const Call& call, int strip_rows, int block_keys, Arena& arena)
    : call_(call),
      routines_(call.routines),
      tile_mask_(call),
      is_plain_(call.problem.has_plain_scores()),
      prefetches_bias_(has_large_bias(call.problem)),
      block_keys_(block_keys),
      s_(arena.tile(strip_rows, block_keys)),
      tanh_values_(arena.tile(call.problem.has(Feature::softcap) ? strip_rows : 0, block_keys)),
      bias_row_(arena.row(call.problem.has(Feature::key_indices) ? block_keys : 0)),
      diagonals_(arena.array<float>(call.problem.has(Feature::relative_bias) ? strip_rows + block_keys : 0)),
      listed_(arena.array<int>(call.problem.has(Feature::key_indices) ? block_keys : 0)) {}

int Scores::strip_height(const GqaGroup& group, QueryRange queries, Range block) const {
  const Range rows = group.rows_of(queries);
  const Range any = overlap(rules::keys_of_any_row(group.sequence.band, rows), block);
  const Range every = overlap(rules::keys_of_every_row(group.sequence.band, rows), block);
  const int all = static_cast<int>(queries.size());
  const int few = routines_.gemm.edge_rows;
  if (length_of(any) - length_of(every) > few) return std::min(few, all);
  return call_.tile_flags ? height_within_tile_row(group, queries, block) : all;
}

// A strip ends with its row of tiles if the rest of it would see other tiles.
int Scores::height_within_tile_row(const GqaGroup& group, QueryRange queries, Range block) const {
  const int all = static_cast<int>(queries.size());
  const bool is_forward = call_.problem.pass == core::Pass::forward;
  const Range rows = group.rows_of(queries);
  const Range tile_rows = rules::tiles_touching(rows, rules::kMaskBlock);
  // A packed Q cannot be entered at any row.
  if (length_of(tile_rows) < 2 || (is_forward && routines_.gemm.packs_a)) return all;
  const int border = (is_forward ? tile_rows.lo + 1 : tile_rows.hi - 1) * rules::kMaskBlock;
  const auto visible = [&](Range part) { return tile_mask_.flags(group, part, block, block.lo).visible; };
  if (visible({rows.lo, border}) == visible({border, rows.hi})) return all;
  const int before = static_cast<int>(int64_t{border} * group.heads - queries.lo);
  return is_forward ? before : all - before;
}

TileInfo Scores::visible_tile(const GqaGroup& group, Strip strip, Range block) const {
  TileInfo tile{group, strip, block, overlap(rules::keys_of_any_row(group.sequence.band, rows_of(strip)), block)};
  if (is_empty(tile.keys)) return tile;
  if (tile_mask_.masks().exist()) {
    tile.flags = tile_mask_.flags(group, rows_of(strip), tile.keys, block.lo);
    advance(tile);
  } else {
    tile.keys.lo -= tile.skipped_keys() % routines_.gemm.key_step;
  }
  return tile;
}

TileInfo Scores::listed_tile(const GqaGroup& group, Strip strip, Range& places) const {
  const Tensor& indices = call_[Operand::key_indices];
  const Sequence& sequence = group.sequence;
  const int row = strip.front().row;
  const Range visible = rules::keys_of_row(sequence.band, row);
  const int32_t* const list = indices.at<int32_t>(sequence.batch_index, group.kv_head, sequence.rows.lo + row);
  int count = 0;
  for (; !is_empty(places) && count < block_keys_; ++places.lo) {
    const int key = list[places.lo * indices.stride.column];
    listed_[count] = key;
    count += rules::contains(visible, key) ? 1 : 0;
  }
  return {group, strip, {0, count}, {0, count}, std::span(listed_, count)};
}

bool Scores::reads_bias(const TileInfo& tile) const { return call_[Operand::bias] && tile.masked_words() != 0; }

void Scores::multiply(const TileInfo& tile, const Panel& q, const Panel& kt, Prefetcher* prefetcher) const {
  Prefetcher of_bias;
  if (prefetches_bias_ && !tile.is_listed() && reads_bias(tile)) {
    prefetcher = &of_bias;
    tile.group.for_each_head(call_[Operand::bias], tile.strip, tile.keys,
                             [&](const Matrix& part, int /*first*/) { of_bias.add(part); });
  }
  const GemmShape shape{tile.rows(), tile.columns(), call_.problem.head_dim};
  routines_.gemm.multiply({q, kt, shape, s_, Update::overwrite, prefetcher});
}

// Applies the softcap, or else gives the factor by which the products are still to be multiplied.
float Scores::cap_rows(const TileInfo& tile) const {
  const core::Problem& problem = call_.problem;
  constexpr double kLargest = std::numeric_limits<float>::max();
  const bool caps = problem.has(Feature::softcap);
  const double product = double{caps ? problem.softcap_factor : problem.scale} *
                         call_.scale_of(Operand::q_scales, tile.group) * call_.scale_of(Operand::k_scales, tile.group);
  const float factor = static_cast<float>(std::clamp(product, -kLargest, kLargest));
  if (!caps) return factor;
  for (int row = 0; row < tile.rows(); ++row)
    routines_.softcap(s_.row(row), tile.columns(), factor, problem.softcap, tanh_values_.row(row));
  return 1;
}

// The first bias is added in the same pass as the scale is applied.
void Scores::scale_and_add_biases(const TileInfo& tile) const {
  float factor = cap_rows(tile);
  if (reads_bias(tile)) add_bias(tile, std::exchange(factor, 1));
  if (!call_[Operand::relative_bias]) {
    for (int row = 0; factor != 1 && row < tile.rows(); ++row) routines_.scale(s_.row(row), tile.columns(), factor);
  } else if (tile.is_listed()) {
    add_listed_relative_bias(tile, factor);
  } else {
    add_relative_bias(tile, factor);
  }
}

void Scores::add_bias(const TileInfo& tile, float factor) const {
  const Tensor& bias = call_[Operand::bias];
  if (!tile.is_listed()) {
    tile.group.for_each_head(bias, tile.strip, tile.keys, s_,
                             [&](const Matrix& part, Tile scores) { routines_.add_bias(scores, factor, part); });
  } else {
    for (int row = 0; const Query query : tile.strip) {
      std::ranges::transform(tile.listed, bias_row_.data, [&](int key) {
        return core::load_float(bias.at(tile.group.sequence.batch_index, query.head, query.row, key), bias.dtype, 0);
      });
      routines_.add_bias(s_.from(row++, 0), factor, bias_row_.matrix(1, tile.columns()));
    }
  }
}

void Scores::add_relative_bias(const TileInfo& tile, float factor) const {
  const Tensor& table = call_[Operand::relative_bias];
  tile.group.for_each_head(tile.strip, [&](int head, Range rows, int first) {
    const Diagonals diagonals(call_.problem.relative_radius, tile.group.sequence.band, rows, tile.keys);
    const float* const values = table.at<float>(0, head, 0, diagonals.columns.lo);
    const Tile scores{s_.row(first), s_.stride * tile.group.heads};
    if (diagonals.is_constant() && *values != kHidden) {
      routines_.add_constant(scores, diagonals.height, diagonals.width, factor, *values);
      return;
    }
    const auto [inner_lo, inner_hi] = diagonals.inner;
    std::fill_n(diagonals_, inner_lo, *values);
    for (int index = inner_lo; index < inner_hi; ++index)
      diagonals_[index] = values[(index - inner_lo) * table.stride.column];
    std::fill(diagonals_ + inner_hi, diagonals_ + diagonals.count, diagonals_[inner_hi - 1]);
    routines_.add_bias(scores, factor, diagonals.as_tile(diagonals_));
  });
}

void Scores::add_listed_relative_bias(const TileInfo& tile, float factor) const {
  const int offset = tile.group.sequence.band.offset;
  for (int row = 0; const Query query : tile.strip) {
    std::ranges::transform(tile.listed, bias_row_.data, [&](int key) {
      const int column = rules::relative_column(call_.problem.relative_radius, offset, query.row, key);
      return *call_[Operand::relative_bias].at<float>(0, query.head, 0, column);
    });
    routines_.add_bias(s_.from(row++, 0), factor, bias_row_.matrix(1, tile.columns()));
  }
}

void Scores::add_alibi(const TileInfo& tile) const {
  const Sequence& sequence = tile.group.sequence;
  for (int row = 0; row < tile.rows(); ++row) {
    const Query query = tile.strip[row];
    const float slope = *call_[Operand::alibi_slopes].at<float>(sequence.batch_index, query.head);
    float* scores = s_.row(row);
    if (!tile.is_listed()) routines_.add_alibi(scores, tile.keys, slope, sequence.band.offset, query.row);
    for (const int key : tile.listed) *scores++ += rules::alibi_bias(slope, sequence.band.offset, query.row, key);
  }
}

void Scores::hide_outside_band(const TileInfo& tile) const {
  const rules::Band& band = tile.group.sequence.band;
  const int count = tile.columns();
  const int unmasked = length_of(overlap(rules::keys_of_every_row(band, rows_of(tile.strip)), tile.keys));
  if (unmasked == count) {
    routines_.hide_outside(s_, tile.rows(), count, {0, count});
    return;
  }
  for (int row = 0; row < tile.rows(); ++row) {
    const Range seen = overlap(rules::keys_of_row(band, tile.strip[row].row), tile.keys);
    routines_.hide_outside(s_.from(row, 0), 1, count, {seen.lo - tile.keys.lo, seen.hi - tile.keys.lo});
  }
}

ScoreTile Scores::modify(const TileInfo& tile) const {
  if (!is_plain_) scale_and_add_biases(tile);
  if (call_[Operand::alibi_slopes]) add_alibi(tile);
  if (call_.problem.has_masks()) tile_mask_.masks().apply(tile, s_);
  if (tile.is_listed()) {
    routines_.hide_outside(s_, tile.rows(), tile.columns(), tile.keys);
  } else {
    hide_outside_band(tile);
  }
  return {s_, tile.rows(), tile.columns(), softmax_scale()};
}

void Scores::modify_backward(const TileInfo& tile, Tile ds) const {
  if (!call_.problem.has(Feature::softcap)) return;
  for (int row = 0; row < tile.rows(); ++row) {
    routines_.softcap_backward(ds.row(row), tile.columns(), tanh_values_.row(row));
  }
}

void Scores::apply_dropout(const TileInfo& tile, Tile values) const {
  const core::Problem& problem = call_.problem;
  if (!problem.has(Feature::dropout)) return;
  const uint64_t seed = call_[Operand::seed] ? *call_[Operand::seed].at<uint64_t>(0) : problem.seed;
  tile.group.for_each_head(tile.strip, [&](int head, Range rows, int first) {
    const rules::DropoutStream stream = rules::dropout_stream(
        static_cast<uint32_t>(seed), static_cast<uint32_t>(seed >> 32U), tile.group.sequence.batch_index, head);
    const HeadDropout dropout{stream, problem.dropout_threshold, problem.dropout_scale};
    const Tile of_head{values.row(first), values.stride * tile.group.heads};
    if (!tile.is_listed()) routines_.apply_dropout(of_head, rows, tile.keys, dropout);
    for (int place = 0; const int key : tile.listed)
      routines_.apply_dropout(of_head.from(0, place++), rows, {key, key + 1}, dropout);
  });
}

}  // namespace anyattn::cpu
