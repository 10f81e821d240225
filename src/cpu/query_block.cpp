#include "cpu/query_block.hpp"

#include <algorithm>
#include <optional>

#include "cpu/pool.hpp"

namespace anyattn::cpu {
namespace {

// Reading in place sums in another order, so a row's bits would depend on how many queries came with it.
bool can_read_in_place(const core::Problem& problem) {
  const auto has_whole_vectors = [&](Operand operand) {
    return problem[operand].stride.column == 1 && problem[operand].extent.column % kRowListStep == 0;
  };
  return !problem.has(core::Feature::batch_invariant) && has_whole_vectors(Operand::k) && has_whole_vectors(Operand::v);
}

}  // namespace

RunningSoftmax make_softmax(int rows, int value_dim, Arena& arena) {
  return {arena.array<float>(rows + kCacheLineFloats), arena.array<float>(rows + kCacheLineFloats),
          arena.tile(rows, value_dim), value_dim};
}

QueryBlock::QueryBlock(const Setup& setup, Arena& arena)
    : setup_(setup),
      problem_(setup.problem),
      routines_(setup.routines),
      multiplier_(routines_.multiplier),
      queries_(arena.array<Query>(setup.block_q)),
      q_(arena.tile(setup.block_q, problem_.head_dim)),
      lse_(arena.array<float>(setup.block_q)),
      scores_(setup, multiplier_.forward_rows, arena),
      k_(setup, Operand::k, arena),
      v_(setup, Operand::v, arena),
      k_room_(arena.room(problem_.head_dim, setup.block_kv)),
      v_room_(arena.room(setup.block_kv, problem_.value_dim)),
      q_room_(arena.room(setup.block_q, problem_.head_dim)),
      weights_room_(arena.room(multiplier_.forward_rows, setup.block_kv)) {}

void QueryBlock::attend(const Call& call, const QueryTask& task, const RunningSoftmax& state) const {
  std::fill_n(state.maximum, task.queries.size(), kHidden);
  std::fill_n(state.sum, task.queries.size(), 0.0F);
  if (is_empty(task.keys)) return;

  QueryTask used = task;
  used.queries.hi = std::min(task.queries.hi, task.group.queries_of({0, task.group.sequence.band.rows}).hi);
  const Matrix q = task.group.rows_as_f32(routines_, call[Operand::q], task.group.list(used.queries, queries_), q_);
  if (q.rows <= multiplier_.unpacked_rows && can_read_in_place(problem_)) {
    attend_in_place(call, used, q, state);
  } else {
    attend_packed(call, used, q, state);
  }
}

void QueryBlock::attend_in_place(const Call& call, const QueryTask& task, const Matrix& q,
                                 const RunningSoftmax& state) const {
  const Tile q_rows{reinterpret_cast<float*>(q.data), q.row_stride};
  const Range blocks = rules::tiles_touching(task.keys, setup_.block_kv);
  for (int block = blocks.lo; block < blocks.hi; ++block) {
    checkpoint();
    const Patch patch = scores_.visible_part(
        call, {task.group, Strip(queries_, q.rows), block_of(block, setup_.block_kv, task.keys.hi)});
    if (is_empty(patch.keys)) continue;
    routines_.multiply_keys({q_rows, q.rows, k_.list(call, task.group, patch.keys), scores_.products()});
    const ScoreTile scores = scores_.modify(call, patch);
    routines_.advance_softmax(scores, state);
    scores_.drop(call, patch, scores.values);
    routines_.multiply_values({scores.values, q.rows, v_.list(call, task.group, patch.keys), state.out});
  }
}

void QueryBlock::attend_packed(const Call& call, const QueryTask& task, const Matrix& q,
                               const RunningSoftmax& state) const {
  const Factor packed_q = multiplier_.left(q, q_room_);
  const Range blocks = rules::tiles_touching(task.keys, setup_.block_kv);
  for (int block = blocks.lo; block < blocks.hi; ++block) {
    Lookahead lookahead;
    if (const Range next = block_of(block + 1, setup_.block_kv, task.keys.hi); is_empty(next)) {
      task.group.expect(call[Operand::out], task.group.rows_of(task.queries), lookahead);
    } else {
      v_.expect(call, task.group, next, lookahead);
      k_.expect(call, task.group, next, lookahead);
    }
    pass_strips(call, {task.group, task.queries, block_of(block, setup_.block_kv, task.keys.hi)}, packed_q, state,
                lookahead);
  }
}

QueryBlock::PackedKeys QueryBlock::pack(const Call& call, const QueryTask& block) const {
  return {multiplier_.right(k_.matrix(call, block.group, block.keys).transposed(), block.queries.size(), k_room_),
          multiplier_.right(v_.matrix(call, block.group, block.keys), block.queries.size(), v_room_)};
}

void QueryBlock::pass_strips(const Call& call, const QueryTask& block, const Factor& q, const RunningSoftmax& state,
                             Lookahead& lookahead) const {
  std::optional<PackedKeys> packed;
  for (int64_t next = block.queries.lo; next < block.queries.hi;) {
    checkpoint();
    const QueryRange tall{next, std::min(next + multiplier_.forward_rows, block.queries.hi)};
    const int height = scores_.strip_height(block.group, tall, block.keys, static_cast<int>(tall.size()));
    const int first = static_cast<int>(next - block.queries.lo);
    next += height;

    const Patch patch = scores_.visible_part(call, {block.group, Strip(queries_ + first, height), block.keys});
    if (is_empty(patch.keys)) continue;
    if (!packed) packed = pack(call, block);
    const int skipped = patch.keys.lo - block.keys.lo;
    const ScoreTile scores = scores_.compute(call, patch, q.from(first, 0), packed->k.from(skipped, 0));
    const Factor weights = weigh(call, patch, scores, state.from(first));
    const ProductShape shape{height, problem_.value_dim, scores.keys};
    multiplier_.multiply({weights, packed->v.from(0, skipped), shape, state.from(first).out, Update::add, &lookahead});
  }
}

Factor QueryBlock::weigh(const Call& call, const Patch& patch, const ScoreTile& scores,
                         const RunningSoftmax& state) const {
  if (!problem_.has(core::Feature::dropout)) return routines_.advance_softmax_and_pack(scores, state, weights_room_);
  routines_.advance_softmax(scores, state);
  scores_.drop(call, patch, scores.values);
  return multiplier_.left(scores.values.matrix(scores.rows, scores.keys), weights_room_);
}

void QueryBlock::finish(const Call& call, const QueryTask& task, const RunningSoftmax& state) const {
  const HeadGroup& group = task.group;
  const Strip all = group.list(task.queries, queries_);
  std::fill_n(lse_, all.size(), kHidden);
  if (const Tensor& sinks = call[Operand::sinks]; sinks && !group.sequence.is_gap) {
    std::ranges::transform(all, lse_, [&](Query query) { return *sinks.at<float>(0, query.head); });
  }
  routines_.finish_softmax(state, height_of(all), scores_.unit(), lse_);
  group.for_each_head(call[Operand::out], all, {0, problem_.value_dim}, [&](const Matrix& part, int first) {
    routines_.store({state.out.row(first), state.out.stride * group.heads}, {state.sum + first, group.heads}, part);
  });
  if (const Tensor& lse = call[Operand::lse]) {
    for (int index = 0; index < height_of(all); ++index) *group.floats(lse, all[index]) = lse_[index];
  }
}

}  // namespace anyattn::cpu
