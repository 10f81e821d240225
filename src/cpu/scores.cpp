#include "cpu/scores.hpp"

#include <algorithm>
#include <limits>

#include "os/machine.hpp"
#include "rules/score.h"

namespace anyattn::cpu {
namespace {

Range rows_of(Strip strip) { return {strip.front().row, strip.back().row + 1}; }

Matrix row_of(const Tensor& mask_or_bias, const TileInfo& tile, Query query) {
  return mask_or_bias.block(tile.group.sequence.batch_index, query.head, query.row, 1, tile.keys);
}

// A small bias stays in the cache from one sequence or head to the next.
bool has_large_bias(const core::Problem& problem) {
  const core::TensorLayout& bias = problem[Operand::bias];
  return bias && bias.element_count() > os::second_level_cache_bytes() / 4 / core::size_of(bias.dtype);
}

}  // namespace

Scores::Scores(const Call& call, int strip_rows, int block_keys, Arena& arena)
    : call_(call),
      routines_(call.routines),
      is_plain_(call.problem.has_plain_scores()),
      prefetches_bias_(has_large_bias(call.problem)),
      block_keys_(block_keys),
      s_(arena.tile(strip_rows, block_keys)),
      tanh_values_(arena.tile(call.problem.has(Feature::softcap) ? strip_rows : 0, block_keys)),
      bias_row_(arena.row(call.problem.has(Feature::key_indices) ? block_keys : 0)),
      listed_(arena.array<int>(call.problem.has(Feature::key_indices) ? block_keys : 0)) {}

int Scores::strip_height(const GqaGroup& group, QueryRange queries, Range block) const {
  const Range rows = group.rows_of(queries);
  const Range any = overlap(rules::keys_of_any_row(group.sequence.band, rows), block);
  const Range every = overlap(rules::keys_of_every_row(group.sequence.band, rows), block);
  const int all = static_cast<int>(queries.size());
  const int few = routines_.gemm.edge_rows;
  return length_of(any) - length_of(every) > few ? std::min(few, all) : all;
}

Range Scores::keys_left_by(const Tensor& mask_or_bias, const TileInfo& tile) const {
  if (!mask_or_bias || is_empty(tile.keys)) return tile.keys;
  const bool rows_agree = mask_or_bias.stride.row == 0 && (mask_or_bias.stride.head == 0 || tile.group.heads == 1);
  Range hull{tile.columns(), 0};
  for (const Query query : tile.strip) {
    const Range span = routines_.visible_span(row_of(mask_or_bias, tile, query));
    if (!is_empty(span)) hull = {std::min(hull.lo, span.lo), std::max(hull.hi, span.hi)};
    if (rows_agree || length_of(hull) == tile.columns()) break;
  }
  return {tile.keys.lo + hull.lo, tile.keys.lo + hull.hi};
}

TileInfo Scores::visible_tile(const GqaGroup& group, Strip strip, Range block) const {
  TileInfo tile{group, strip, block, overlap(rules::keys_of_any_row(group.sequence.band, rows_of(strip)), block)};
  tile.keys = keys_left_by(call_[Operand::mask], tile);
  tile.keys = keys_left_by(call_[Operand::bias], tile);
  if (!is_empty(tile.keys)) tile.keys.lo -= tile.skipped_keys() % routines_.gemm.key_step;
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

void Scores::multiply(const TileInfo& tile, const Panel& q, const Panel& kt, Prefetcher* prefetcher) const {
  Prefetcher of_bias;
  if (prefetches_bias_ && !tile.is_listed()) {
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

// The bias is added in the same pass as the scale is applied.
void Scores::scale_and_add_bias(const TileInfo& tile) const {
  const float factor = cap_rows(tile);
  const Tensor& bias = call_[Operand::bias];
  if (!bias) {
    for (int row = 0; factor != 1 && row < tile.rows(); ++row) routines_.scale(s_.row(row), tile.columns(), factor);
  } else if (!tile.is_listed()) {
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

// Applies ALiBi and the mask.
void Scores::modify_row(const TileInfo& tile, int row) const {
  const Sequence& sequence = tile.group.sequence;
  const Query query = tile.strip[row];
  const int count = tile.columns();
  float* const scores = s_.row(row);
  if (const Tensor& slopes = call_[Operand::alibi_slopes]) {
    const float slope = *slopes.at<float>(sequence.batch_index, query.head);
    routines_.add_alibi(scores, tile.keys, slope, sequence.band.offset, query.row);
  }
  if (const Tensor& mask = call_[Operand::mask]) {
    const uint8_t* const flags = mask.at<uint8_t>(sequence.batch_index, query.head, query.row, tile.keys.lo);
    routines_.apply_mask(scores, count, flags, mask.stride.column);
  }
}

// Takes the same steps as modify_row, a key at a time.
void Scores::modify_listed_row(const TileInfo& tile, int row) const {
  const int batch_index = tile.group.sequence.batch_index;
  const Query query = tile.strip[row];
  float* const scores = s_.row(row);
  if (const Tensor& slopes = call_[Operand::alibi_slopes]) {
    const float slope = *slopes.at<float>(batch_index, query.head);
    for (int place = 0; place < tile.columns(); ++place) {
      scores[place] += rules::alibi_bias(slope, tile.group.sequence.band.offset, query.row, tile.listed[place]);
    }
  }
  if (const Tensor& mask = call_[Operand::mask]) {
    for (int place = 0; place < tile.columns(); ++place) {
      if (*mask.at<uint8_t>(batch_index, query.head, query.row, tile.listed[place]) == 0) scores[place] = kHidden;
    }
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
  if (!is_plain_) scale_and_add_bias(tile);
  if (tile.is_listed()) {
    for (int row = 0; row < tile.rows(); ++row) modify_listed_row(tile, row);
    routines_.hide_outside(s_, tile.rows(), tile.columns(), tile.keys);
  } else {
    if (call_.problem.features.has_any({Feature::alibi, Feature::mask})) {
      for (int row = 0; row < tile.rows(); ++row) modify_row(tile, row);
    }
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
  const int heads = tile.group.heads;
  for (int first = 0; first < std::min(heads, tile.rows()); ++first) {
    const Query query = tile.strip[first];
    const rules::DropoutStream stream = rules::dropout_stream(
        static_cast<uint32_t>(seed), static_cast<uint32_t>(seed >> 32U), tile.group.sequence.batch_index, query.head);
    const HeadDropout dropout{stream, problem.dropout_threshold, problem.dropout_scale};
    const Range rows{query.row, query.row + divide_up(tile.rows() - first, heads)};
    const Tile of_head{values.row(first), values.stride * heads};
    if (!tile.is_listed()) routines_.apply_dropout(of_head, rows, tile.keys, dropout);
    for (int place = 0; const int key : tile.listed)
      routines_.apply_dropout(of_head.from(0, place++), rows, {key, key + 1}, dropout);
  }
}

}  // namespace anyattn::cpu
