#include "cpu/scores.hpp"

#include <algorithm>

namespace anyattn::cpu {
namespace {

using core::Feature;

Range rows_of(Strip strip) { return {strip.front().row, strip.back().row + 1}; }

bool covers(Range outer, Range inner) { return outer.lo <= inner.lo && outer.hi >= inner.hi; }

// Of a mask or a bias.
Matrix row_of(const Tensor& tensor, const Patch& patch, Query query) {
  return tensor.block(patch.group.sequence.entry, query.head, query.row, 1, patch.keys);
}

}  // namespace

Scores::Scores(const Setup& setup, int strip_rows, Arena& arena)
    : problem_(setup.problem),
      routines_(setup.routines),
      is_plain_(problem_.has_plain_scores()),
      values_(arena.tile(strip_rows, setup.block_kv)),
      tanh_values_(arena.tile(problem_.has(Feature::softcap) ? strip_rows : 0, setup.block_kv)),
      bias_row_{arena.array<float>(setup.block_kv), 0} {}

int Scores::strip_height(const HeadGroup& group, QueryRange queries, Range block, int tall) const {
  const Range rows = group.rows_of(queries);
  const Range any = overlap(rules::keys_of_any_row(group.sequence.band, rows), block);
  const Range every = overlap(rules::keys_of_every_row(group.sequence.band, rows), block);
  const int low = routines_.multiplier.edge_rows;
  return length_of(any) - length_of(every) > low ? std::min(low, tall) : tall;
}

Range Scores::trimmed(const Tensor& hider, const Patch& patch) const {
  if (!hider || is_empty(patch.keys)) return patch.keys;
  const bool rows_agree = hider.stride.row == 0 && (hider.stride.head == 0 || patch.group.heads == 1);
  const int count = length_of(patch.keys);
  Range hull{count, 0};
  for (const Query query : patch.strip) {
    const Range span = routines_.visible_span(row_of(hider, patch, query));
    if (!is_empty(span)) hull = {std::min(hull.lo, span.lo), std::max(hull.hi, span.hi)};
    if (rows_agree || length_of(hull) == count) break;
  }
  return {patch.keys.lo + hull.lo, patch.keys.lo + hull.hi};
}

Patch Scores::visible_part(const Call& call, const Patch& block) const {
  Patch patch = block;
  patch.keys = overlap(rules::keys_of_any_row(block.group.sequence.band, rows_of(block.strip)), block.keys);
  patch.keys = trimmed(call[Operand::mask], patch);
  patch.keys = trimmed(call[Operand::bias], patch);
  if (!is_empty(patch.keys)) patch.keys.lo -= (patch.keys.lo - block.keys.lo) % routines_.multiplier.key_step;
  return patch;
}

void Scores::modify_row(const Call& call, const Patch& patch, int index) const {
  const Sequence& sequence = patch.group.sequence;
  const Query query = patch.strip[index];
  const int count = length_of(patch.keys);
  float* const scores = values_.row(index);
  if (problem_.has(Feature::softcap)) {
    routines_.softcap(scores, count, problem_.softcap_factor, problem_.softcap, tanh_values_.row(index));
  } else if (!is_plain_) {
    routines_.scale(scores, count, problem_.scale);
  }
  if (const Tensor& bias = call[Operand::bias]) {
    routines_.load(row_of(bias, patch, query), bias_row_);
    routines_.add_bias(scores, count, bias_row_.data);
  }
  if (const Tensor& slopes = call[Operand::alibi_slopes]) {
    routines_.add_alibi(scores, patch.keys, *slopes.at<float>(sequence.entry, query.head), sequence.band.offset,
                        query.row);
  }
  if (const Tensor& mask = call[Operand::mask]) {
    routines_.apply_mask(scores, count, mask.at<uint8_t>(sequence.entry, query.head, query.row, patch.keys.lo),
                         mask.stride.column);
  }
}

void Scores::hide_outside_band(const Patch& patch) const {
  const rules::Band& band = patch.group.sequence.band;
  const int count = length_of(patch.keys);
  const bool fills_vectors = count % routines_.multiplier.key_step == 0;
  if (fills_vectors && covers(rules::keys_of_every_row(band, rows_of(patch.strip)), patch.keys)) return;
  for (int index = 0; index < height_of(patch.strip); ++index) {
    const Range seen = overlap(rules::keys_of_row(band, patch.strip[index].row), patch.keys);
    routines_.hide_outside(values_.row(index), count, {seen.lo - patch.keys.lo, seen.hi - patch.keys.lo});
  }
}

ScoreTile Scores::compute(const Call& call, const Patch& patch, const Factor& queries, const Factor& keys) const {
  const int rows = height_of(patch.strip);
  const int count = length_of(patch.keys);
  Lookahead lookahead;
  if (const Tensor& bias = call[Operand::bias]) {
    patch.group.for_each_head(bias, patch.strip, patch.keys,
                              [&](const Matrix& part, int /*first*/) { lookahead.add(part); });
  }
  routines_.multiplier.multiply(
      {queries, keys, {rows, count, problem_.head_dim}, values_, Update::overwrite, &lookahead});
  return modify(call, patch);
}

ScoreTile Scores::modify(const Call& call, const Patch& patch) const {
  if (!is_plain_ || problem_.has(Feature::mask)) {
    for (int index = 0; index < height_of(patch.strip); ++index) modify_row(call, patch, index);
  }
  hide_outside_band(patch);
  return {values_, height_of(patch.strip), length_of(patch.keys), unit()};
}

void Scores::drop(const Call& call, const Patch& patch, Tile values) const {
  if (!problem_.has(Feature::dropout)) return;
  const uint64_t seed = call[Operand::seed] ? *call[Operand::seed].at<uint64_t>(0) : problem_.seed;
  for (int index = 0; index < height_of(patch.strip); ++index) {
    const Query query = patch.strip[index];
    const rules::DropoutStream stream = rules::dropout_stream(
        static_cast<uint32_t>(seed), static_cast<uint32_t>(seed >> 32U), patch.group.sequence.entry, query.head);
    routines_.drop(values.row(index), patch.keys,
                   {stream, query.row, problem_.dropout_threshold, problem_.dropout_scale});
  }
}

void Scores::undo_softcap(const Patch& patch, Tile gradients) const {
  if (!problem_.has(Feature::softcap)) return;
  for (int index = 0; index < height_of(patch.strip); ++index) {
    routines_.differentiate_softcap(gradients.row(index), length_of(patch.keys), tanh_values_.row(index));
  }
}

}  // namespace anyattn::cpu
