#include "cpu/key_block.hpp"

#include <algorithm>

#include "cpu/pool.hpp"

namespace anyattn::cpu {
namespace {

int widest_dim(const core::Problem& problem) { return std::max(problem.head_dim, problem.value_dim); }

}  // namespace

KeyBlock::KeyBlock(const Setup& setup, StripGradients& strips, Arena& arena)
    : problem_(setup.problem),
      routines_(setup.routines),
      strips_(strips),
      dq_(arena.tile(setup.block_q, problem_.head_dim)),
      dk_(arena.tile(problem_.head_dim, setup.block_kv)),
      dv_(arena.tile(problem_.value_dim, setup.block_kv)),
      turned_(arena.tile(Arena::kPadding, widest_dim(problem_))),
      k_room_(arena.room(setup.block_kv, problem_.head_dim)),
      left_room_(arena.room(widest_dim(problem_), setup.block_q)),
      scores_room_(arena.room(setup.block_q, setup.block_kv)) {}

void KeyBlock::run(const Call& call, const Tensor& dq_sums, const HeadGroup& group, const KeyTask& task) {
  strips_.begin_block(task.keys);
  k_.reset();
  if (task.wants_dkv) {
    std::fill(dk_.data, dk_.row(problem_.head_dim), 0.0F);
    std::fill(dv_.data, dv_.row(problem_.value_dim), 0.0F);
  }
  for (QueryRange rest = task.queries; rest.size() > 0;) {
    checkpoint();
    const Patch patch = strips_.last_strip(call, group, rest);
    rest.hi -= height_of(patch.strip);
    if (!is_empty(patch.keys)) {
      Lookahead lookahead;
      const Range next = group.rows_of({std::max(rest.hi - height_of(patch.strip), rest.lo), rest.hi});
      group.expect(dq_sums, next, lookahead);
      for (const Operand operand : {Operand::q, Operand::d_out, Operand::out})
        group.expect(call[operand], next, lookahead);
      multiply_strip(call, patch, task, lookahead);
    }
    if (task.previous != nullptr) {
      wait_until([&] {
        checkpoint();
        return task.previous->query.load(std::memory_order_acquire) <= rest.hi;
      });
    }
    if (task.wants_dq) add_to_dq(call, dq_sums, patch, task.keys);
    if (task.own != nullptr) task.own->query.store(rest.hi, std::memory_order_release);
  }
  if (task.own != nullptr) task.own->query.store(0, std::memory_order_release);
  if (task.wants_dkv) {
    store_transposed(dk_, problem_.scale, group.key_rows(call[Operand::dk], task.keys));
    store_transposed(dv_, 1, group.key_rows(call[Operand::dv], task.keys));
  }
}

void KeyBlock::multiply_strip(const Call& call, const Patch& patch, const KeyTask& task, Lookahead& lookahead) {
  const Multiplier& multiplier = routines_.multiplier;
  const StripGradients::Result strip = strips_.compute(call, patch);
  strips_.scores().undo_softcap(patch, strip.d_scores);
  const Matrix d_scores = strip.d_scores.matrix(strip.weights.rows, strip.weights.columns);
  const int skipped = patch.keys.lo - task.keys.lo;
  if (task.wants_dkv) {
    add_transposed(strip.d_out, strip.weights, dv_.from(0, skipped), lookahead);
    add_transposed(strip.q, d_scores, dk_.from(0, skipped), lookahead);
  }
  if (task.wants_dq) {
    if (!k_) k_ = multiplier.right(strips_.keys(call, patch.group), task.queries.size(), k_room_);
    multiplier.multiply({multiplier.left(d_scores, scores_room_),
                         k_->from(0, skipped),
                         {d_scores.rows, problem_.head_dim, d_scores.columns},
                         dq_,
                         Update::overwrite,
                         &lookahead});
  }
}

void KeyBlock::add_transposed(const Matrix& left, const Matrix& right, Tile sums, Lookahead& lookahead) const {
  const Multiplier& multiplier = routines_.multiplier;
  multiplier.multiply({multiplier.left(left.transposed(), left_room_),
                       multiplier.right_of_tile(right, scores_room_),
                       {left.columns, right.columns, left.rows},
                       sums,
                       Update::add,
                       &lookahead});
}

// A row's first block starts its sum and its last one writes dq, so nothing has to run before or after the blocks.
void KeyBlock::add_to_dq(const Call& call, const Tensor& dq_sums, const Patch& patch, Range block) const {
  const HeadGroup& group = patch.group;
  for (int index = 0; index < height_of(patch.strip); ++index) {
    const Query query = patch.strip[index];
    const Range seen = rules::keys_of_row(group.sequence.band, query.row);
    const bool is_first = seen.lo >= block.lo;
    const bool is_last = seen.hi <= block.hi;
    const Tile part = dq_.from(index, 0);
    if (is_empty(patch.keys)) {
      if (!is_first && !is_last) continue;
      std::fill_n(part.data, problem_.head_dim, 0.0F);
    }
    if (is_last) {
      if (!is_first) routines_.add_scaled(group.floats(dq_sums, query), 1, part.data, problem_.head_dim);
      routines_.store(part, {&problem_.scale, 0}, group.row(call[Operand::dq], query));
    } else if (is_first) {
      routines_.store(part, kUnscaled, group.row(dq_sums, query));
    } else {
      routines_.add_scaled(part.data, 1, group.floats(dq_sums, query), problem_.head_dim);
    }
  }
}

void KeyBlock::store_transposed(Tile sums, float factor, const Matrix& to) const {
  for (int first = 0; first < to.rows; first += Arena::kPadding) {
    const Matrix rows = to.slice(first, std::min(to.rows - first, Arena::kPadding));
    routines_.load(sums.from(0, first).matrix(rows.columns, rows.rows).transposed(), turned_);
    routines_.store(turned_, {&factor, 0}, rows);
  }
}

}  // namespace anyattn::cpu
