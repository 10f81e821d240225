// Forward: how blocks of queries, and where they are too few their keys, are divided among threads.
#include <algorithm>

#include "core/rounding.hpp"
#include "cpu/key_splits.hpp"
#include "cpu/pass.hpp"
#include "cpu/query_block.hpp"

namespace anyattn::cpu {
namespace {

double cost_of(const QueryTask& task) {
  return task.group.pairs(task.queries) + static_cast<double>(task.queries.size()) +
         1.0 * kPackingQueries * length_of(task.keys);
}

class ForwardWorker {
 public:
  ForwardWorker(const Setup& setup, Arena& own)
      : setup_(setup), block_(setup, own), state_(make_softmax(setup.block_q, setup.problem.value_dim, own)) {}

  void run(const Call& call, Share& share, const KeySplits& splits) const {
    // Only the pool can count finished pieces, since nothing runs before the caller's threads to reset the counts.
    const bool may_split = share.may_wait() && share.threads() > 1 && splits.capacity() > 0;
    double total = 0;
    if (may_split) for_each_task(call, [&](const QueryTask& task) { total += cost_of(task); });
    Range pieces{0, 0};
    for_each_task(call, [&](const QueryTask& task) {
      const double cost = cost_of(task);
      const int count = may_split && task.queries.size() <= splits.most_rows()
                            ? piece_count(task, cost * KeySplits::kPiecesPerThread * share.threads() / total)
                            : 1;
      if (count > 1) {
        pieces = {pieces.hi, pieces.hi + count};
        offer_pieces(call, share, task, splits, pieces);
      } else if (share.takes(cost)) {
        block_.attend(call, task, state_);
        block_.finish(call, task, state_);
      }
    });
  }

 private:
  template <class Visit>
  void for_each_task(const Call& call, const Visit& visit) const {
    call.for_each_group([&](const HeadGroup& group) {
      const int64_t count = group.queries_of({0, length_of(group.sequence.rows)}).hi;
      // Later queries see more keys, and the longest tasks should start first.
      for (int64_t index = divide_up(count, setup_.block_q) - 1; index >= 0; --index) {
        const QueryRange queries{index * setup_.block_q, std::min((index + 1) * setup_.block_q, count)};
        visit(QueryTask{group, queries, rules::keys_of_any_row(group.sequence.band, group.rows_of(queries))});
      }
    });
  }

  [[nodiscard]] int piece_count(const QueryTask& task, double deserved) const {
    return std::min(static_cast<int>(deserved),
                    length_of(task.keys) / std::max(KeySplits::kFewestKeys, setup_.block_kv));
  }

  void offer_pieces(const Call& call, Share& share, const QueryTask& task, const KeySplits& splits,
                    Range pieces) const {
    const Range blocks = rules::tiles_touching(task.keys, setup_.block_kv);
    const auto first_key = [&](int piece) {
      const int64_t before = int64_t{piece - pieces.lo} * length_of(blocks) / length_of(pieces);
      return (blocks.lo + static_cast<int>(before)) * setup_.block_kv;
    };
    for (int piece = pieces.lo; piece < pieces.hi; ++piece) {
      if (!share.takes(1)) continue;
      const Range keys = overlap({first_key(piece), first_key(piece + 1)}, task.keys);
      block_.attend(call, {task.group, task.queries, keys}, splits.piece(piece));
      if (!splits.completes(pieces)) continue;
      splits.merge(pieces, static_cast<int>(task.queries.size()), block_.score_unit(), state_);
      block_.finish(call, task, state_);
    }
  }

  const Setup& setup_;
  QueryBlock block_;
  RunningSoftmax state_;
};

}  // namespace

std::unique_ptr<Pass> prepare_forward(const Setup& setup) {
  return std::make_unique<PassOf<ForwardWorker, KeySplits>>(setup);
}

}  // namespace anyattn::cpu
