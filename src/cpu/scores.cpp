#include "cpu/scores.hpp"

#include <algorithm>

namespace anyattn::cpu {
namespace {

Range rows_of(Strip strip) { return {strip.front().row, strip.back().row + 1}; }

Matrix row_of(const Tensor& mask_or_bias, const TileInfo& tile, Query query) {
  return mask_or_bias.block(tile.group.sequence.batch_index, query.head, query.row, 1, tile.keys);
}

}  // namespace

Scores::Scores(const Call& call, int strip_rows, Arena& arena)
    : call_(call),
      routines_(call.routines),
      is_plain_(call.problem.has_plain_scores()),
      s_(arena.tile(strip_rows, call.block_kv)),
      tanh_values_(arena.tile(call.problem.has(Feature::softcap) ? strip_rows : 0, call.block_kv)),
      bias_row_(arena.row(call.block_kv)) {}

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

void Scores::multiply(const TileInfo& tile, const Panel& q, const Panel& kt) const {
  Prefetcher prefetcher;
  if (const Tensor& bias = call_[Operand::bias]) {
    tile.group.for_each_head(bias, tile.strip, tile.keys,
                             [&](const Matrix& part, int /*first*/) { prefetcher.add(part); });
  }
  const GemmShape shape{tile.rows(), tile.columns(), call_.problem.head_dim};
  routines_.gemm.multiply({q, kt, shape, s_, Update::overwrite, &prefetcher});
}

void Scores::modify_row(const TileInfo& tile, int row) const {
  const core::Problem& problem = call_.problem;
  const Sequence& sequence = tile.group.sequence;
  const Query query = tile.strip[row];
  const int count = tile.columns();
  float* const scores = s_.row(row);
  if (problem.has(Feature::softcap)) {
    routines_.softcap(scores, count, problem.softcap_factor, problem.softcap, tanh_values_.row(row));
  } else if (!is_plain_) {
    routines_.scale(scores, count, problem.scale);
  }
  if (const Tensor& bias = call_[Operand::bias]) {
    routines_.load(row_of(bias, tile, query), bias_row_);
    routines_.add_bias(scores, count, bias_row_.data);
  }
  if (const Tensor& slopes = call_[Operand::alibi_slopes]) {
    const float slope = *slopes.at<float>(sequence.batch_index, query.head);
    routines_.add_alibi(scores, tile.keys, slope, sequence.band.offset, query.row);
  }
  if (const Tensor& mask = call_[Operand::mask]) {
    const uint8_t* const flags = mask.at<uint8_t>(sequence.batch_index, query.head, query.row, tile.keys.lo);
    routines_.apply_mask(scores, count, flags, mask.stride.column);
  }
}

void Scores::hide_outside_band(const TileInfo& tile) const {
  const rules::Band& band = tile.group.sequence.band;
  const int count = tile.columns();
  const int unmasked = length_of(overlap(rules::keys_of_every_row(band, rows_of(tile.strip)), tile.keys));
  const bool fills_vectors = count % routines_.gemm.key_step == 0;
  if (unmasked == count && fills_vectors) return;
  for (int row = 0; row < tile.rows(); ++row) {
    const Range seen = overlap(rules::keys_of_row(band, tile.strip[row].row), tile.keys);
    routines_.hide_outside(s_.row(row), count, {seen.lo - tile.keys.lo, seen.hi - tile.keys.lo});
  }
}

ScoreTile Scores::modify(const TileInfo& tile) const {
  if (!is_plain_ || call_.problem.has(Feature::mask)) {
    for (int row = 0; row < tile.rows(); ++row) modify_row(tile, row);
  }
  hide_outside_band(tile);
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
  for (int row = 0; row < tile.rows(); ++row) {
    const Query query = tile.strip[row];
    const rules::DropoutStream stream = rules::dropout_stream(
        static_cast<uint32_t>(seed), static_cast<uint32_t>(seed >> 32U), tile.group.sequence.batch_index, query.head);
    routines_.apply_dropout(values.row(row), tile.keys,
                            {stream, query.row, problem.dropout_threshold, problem.dropout_scale});
  }
}

}  // namespace anyattn::cpu
