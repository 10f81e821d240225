#include "cpu/strip_gradients.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <tuple>

#include "cpu/pool.hpp"
#include "rules/score.h"

namespace anyattn::cpu {

StripGradients::StripGradients(const Setup& setup, Arena& arena)
    : setup_(setup),
      routines_(setup.routines),
      queries_(arena.array<Query>(setup.block_q)),
      lse_(arena.array<float>(setup.block_q)),
      delta_(arena.array<float>(setup.block_q)),
      sums_(arena.array<double>(setup.block_q)),
      out_(arena.tile(setup.block_q, setup.problem.value_dim)),
      q_(arena.tile(setup.block_q, setup.problem.head_dim)),
      d_out_(arena.tile(setup.block_q, setup.problem.value_dim)),
      d_scores_(arena.tile(setup.block_q, setup.block_kv)),
      scores_(setup, setup.block_q, arena),
      k_(setup, Operand::k, arena),
      v_(setup, Operand::v, arena),
      k_room_(arena.room(setup.problem.head_dim, setup.block_kv)),
      v_room_(arena.room(setup.problem.value_dim, setup.block_kv)),
      left_room_(arena.room(setup.block_q, std::max(setup.problem.head_dim, setup.problem.value_dim))) {}

void StripGradients::begin_block(Range keys) {
  block_ = keys;
  packed_.reset();
}

Patch StripGradients::last_strip(const Call& call, const HeadGroup& group, QueryRange queries) const {
  const QueryRange tall{std::max(queries.hi - setup_.block_q, queries.lo), queries.hi};
  const int height = scores_.strip_height(group, tall, block_, static_cast<int>(tall.size()));
  return scores_.visible_part(call, {group, group.list({queries.hi - height, queries.hi}, queries_), block_});
}

Matrix StripGradients::load_d_out(const Call& call, const HeadGroup& group, Strip strip) const {
  const Matrix d_out = group.rows_as_f32(routines_, call[Operand::d_out], strip, d_out_);
  routines_.dot_rows(d_out, group.rows_as_f32(routines_, call[Operand::out], strip, out_), delta_);
  if (const Tensor& d_lse = call[Operand::d_lse]) {
    for (int index = 0; index < height_of(strip); ++index) delta_[index] -= *group.floats(d_lse, strip[index]);
  }
  return d_out;
}

float StripGradients::delta_of(const Call& call, const HeadGroup& group, Query query) const {
  std::ignore = load_d_out(call, group, {&query, 1});
  return *delta_;
}

bool StripGradients::load_lse(const Call& call, const HeadGroup& group, Strip strip) const {
  for (int index = 0; index < height_of(strip); ++index) lse_[index] = *group.floats(call[Operand::lse], strip[index]);
  return row_factors_ && std::any_of(lse_, lse_ + strip.size(), rules::is_coarse_lse);
}

void StripGradients::find_row_factors(const Call& call) {
  if (!row_factors_) return;
  call.for_each_group([&](const HeadGroup& group) {
    const QueryRange all = group.queries_of({0, group.sequence.band.rows});
    for (int64_t first = 0; first < all.hi; first += setup_.block_q) {
      const Strip strip = group.list({first, std::min(first + setup_.block_q, all.hi)}, queries_);
      if (load_lse(call, group, strip)) find_row_factors(call, group, strip);
    }
  });
}

void StripGradients::find_row_factors(const Call& call, const HeadGroup& group, Strip strip) {
  const Multiplier& multiplier = routines_.multiplier;
  const int rows = height_of(strip);
  const int keys = group.sequence.band.keys;
  const Factor q = multiplier.left(group.rows_as_f32(routines_, call[Operand::q], strip, q_), left_room_);
  std::fill_n(sums_, rows, 0);
  std::fill_n(delta_, rows, 0);
  packed_.reset();
  for (int index = 0; index < divide_up(keys, setup_.block_kv); ++index) {
    checkpoint();
    const Range block = block_of(index, setup_.block_kv, keys);
    const Patch patch = scores_.visible_part(call, {group, strip, block});
    if (is_empty(patch.keys)) continue;
    const Factor k = multiplier.right(k_.matrix(call, group, block).transposed(), setup_.block_q, k_room_);
    const ScoreTile scores = scores_.compute(call, patch, q, k.from(patch.keys.lo - block.lo, 0));
    routines_.differentiate_softmax(scores, d_scores_, lse_, delta_);  // only for the probabilities
    // Summing in the keys' order gives a row the same bits in any strip.
    for (int row = 0; row < rows; ++row) {
      sums_[row] = std::accumulate(scores.values.row(row), scores.values.row(row) + scores.keys, sums_[row]);
    }
  }
  for (int row = 0; row < rows; ++row) {
    const Tensor& sinks = call[Operand::sinks];
    const double sum = sums_[row] + (sinks ? std::exp(*sinks.at<float>(0, strip[row].head) - lse_[row]) : 0);
    const bool is_whole = rules::is_sum_of_whole_row(static_cast<float>(std::log(sum)), lse_[row]);
    row_factor(group, strip[row]).store(is_whole ? static_cast<float>(1 / sum) : 1, std::memory_order_relaxed);
  }
}

bool StripGradients::lacks_row_factors(const Patch& patch) const {
  return std::ranges::any_of(
      patch.strip, [&](Query query) { return row_factor(patch.group, query).load(std::memory_order_relaxed) == 0; });
}

float StripGradients::sink_probability(const Call& call, const HeadGroup& group, Query query) {
  const Strip strip(&query, 1);
  const bool is_coarse = load_lse(call, group, strip);
  const float probability = std::exp(*call[Operand::sinks].at<float>(0, query.head) - *lse_);
  if (!is_coarse || probability == 0) return probability;
  if (lacks_row_factors({group, strip, {}})) find_row_factors(call, group, strip);
  return probability * row_factor(group, query).load(std::memory_order_relaxed);
}

void StripGradients::renormalise(const Patch& patch, const ScoreTile& probabilities) const {
  for (int row = 0; row < probabilities.rows; ++row) {
    if (!rules::is_coarse_lse(lse_[row])) continue;
    const float factor = row_factor(patch.group, patch.strip[row]).load(std::memory_order_relaxed);
    for (const Tile& tile : {probabilities.values, d_scores_})
      routines_.scale(tile.row(row), probabilities.keys, factor);
  }
}

StripGradients::Result StripGradients::compute(const Call& call, const Patch& patch) {
  const Multiplier& multiplier = routines_.multiplier;
  const HeadGroup& group = patch.group;
  const bool is_coarse = load_lse(call, group, patch.strip);
  if (is_coarse && lacks_row_factors(patch)) find_row_factors(call, group, patch.strip);
  if (!packed_) {
    packed_ = {multiplier.right(keys(call, group).transposed(), setup_.block_q, k_room_),
               multiplier.right(v_.matrix(call, group, block_).transposed(), setup_.block_q, v_room_)};
  }
  const int rows = height_of(patch.strip);
  const Matrix d_out = load_d_out(call, group, patch.strip);
  const Matrix q = group.rows_as_f32(routines_, call[Operand::q], patch.strip, q_);

  const int skipped = patch.keys.lo - block_.lo;
  const ScoreTile scores = scores_.compute(call, patch, multiplier.left(q, left_room_), packed_->k.from(skipped, 0));
  multiplier.multiply({multiplier.left(d_out, left_room_),
                       packed_->v.from(skipped, 0),
                       {rows, scores.keys, d_out.columns},
                       d_scores_,
                       Update::overwrite});
  scores_.drop(call, patch, d_scores_);
  routines_.differentiate_softmax(scores, d_scores_, lse_, delta_);
  if (is_coarse) renormalise(patch, scores);
  scores_.drop(call, patch, scores.values);
  return {q, d_out, scores.values.matrix(rows, scores.keys), d_scores_};
}

}  // namespace anyattn::cpu
