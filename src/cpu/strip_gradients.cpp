#include "cpu/strip_gradients.hpp"

#include <algorithm>
#include <tuple>

namespace anyattn::cpu {

StripGradients::StripGradients(const Setup& setup, Arena& arena)
    : setup_(setup),
      routines_(setup.routines),
      queries_(arena.array<Query>(setup.block_q)),
      lse_(arena.array<float>(setup.block_q)),
      delta_(arena.array<float>(setup.block_q)),
      out_(arena.tile(setup.block_q, setup.problem.value_dim)),
      q_(arena.tile(setup.block_q, setup.problem.head_dim)),
      d_out_(arena.tile(setup.block_q, setup.problem.value_dim)),
      d_scores_(arena.tile(setup.block_q, setup.block_kv)),
      scores_(setup, setup.block_q, arena),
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

StripGradients::Result StripGradients::compute(const Call& call, const Patch& patch) {
  const Multiplier& multiplier = routines_.multiplier;
  const HeadGroup& group = patch.group;
  if (!packed_) {
    packed_ = {multiplier.right(group.key_rows(call[Operand::k], block_).transposed(), setup_.block_q, k_room_),
               multiplier.right(group.key_rows(call[Operand::v], block_).transposed(), setup_.block_q, v_room_)};
  }
  const int rows = height_of(patch.strip);
  for (int index = 0; index < rows; ++index) lse_[index] = *group.floats(call[Operand::lse], patch.strip[index]);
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
  scores_.drop(call, patch, scores.values);
  return {q, d_out, scores.values.matrix(rows, scores.keys), d_scores_};
}

}  // namespace anyattn::cpu
