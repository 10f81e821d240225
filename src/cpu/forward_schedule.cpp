// Forward divides the blocks of queries among the threads, and uses split-KV where those are too few.
#include <algorithm>

#include "core/rounding.hpp"
#include "cpu/executable.hpp"
#include "cpu/forward_mainloop.hpp"
#include "cpu/split_kv.hpp"

namespace anyattn::cpu {
namespace {

class ForwardWorker {
 public:
  ForwardWorker(const Call& call, Scheduler& scheduler, const SplitKv& split_kv, Arena& scratch)
      : call_(call),
        scheduler_(scheduler),
        split_kv_(split_kv),
        mainloop_(call, scratch),
        softmax_(scratch.softmax(call.block_q, call.problem)) {}

  void run() {
    // A static schedule cannot count finished splits, since nothing runs before its shares to reset the counts.
    const bool may_split = scheduler_.is_dynamic() && scheduler_.threads() > 1 && split_kv_.capacity() > 0;
    double total = 0;
    if (may_split) for_each_task([&](const ForwardTask& task) { total += cost_of(task); });
    Range splits{0, 0};
    for_each_task([&](const ForwardTask& task) {
      const double cost = cost_of(task);
      if (const int count = may_split ? split_count(task, cost, total) : 1; count > 1) {
        splits = {splits.hi, splits.hi + count};
        offer_splits(task, splits);
      } else if (scheduler_.claims(cost)) {
        mainloop_.run(task, softmax_);
        mainloop_.epilogue(task, softmax_);
      }
    });
  }

 private:
  [[nodiscard]] double cost_of(const ForwardTask& task) const {
    const auto queries = static_cast<double>(task.queries.size());
    const double keys = length_of(task.keys);
    if (!call_[Operand::key_indices]) return task.group.pairs(task.queries) + queries + kPackingQueries * keys;
    return queries * (keys + 1) + kPackingQueries * keys * length_of(task.group.rows_of(task.queries));
  }

  [[nodiscard]] Range keys_of(const GqaGroup& group, QueryRange queries) const {
    const Range visible = rules::keys_of_any_row(group.sequence.band, group.rows_of(queries));
    const Tensor& indices = call_[Operand::key_indices];
    return indices && !is_empty(visible) ? Range{0, indices.columns} : visible;
  }

  template <class Visit>
  void for_each_task(const Visit& visit) const {
    call_.for_each_group([&](const GqaGroup& group) {
      const int64_t count = group.queries_of({0, length_of(group.sequence.rows)}).hi;
      // Later queries see more keys, and the longest tasks should start first.
      for (int64_t index = divide_up(count, call_.block_q) - 1; index >= 0; --index) {
        const QueryRange queries{index * call_.block_q, std::min((index + 1) * call_.block_q, count)};
        visit(ForwardTask{group, queries, keys_of(group, queries)});
      }
    });
  }

  [[nodiscard]] int split_count(const ForwardTask& task, double cost, double total_cost) const {
    if (task.queries.size() > split_kv_.most_rows()) return 1;
    return std::min(static_cast<int>(cost * SplitKv::kSplitsPerThread * scheduler_.threads() / total_cost),
                    length_of(task.keys) / std::max(SplitKv::kFewestKeys, call_.block_kv));
  }

  void offer_splits(const ForwardTask& task, Range splits) {
    const Range blocks = rules::tiles_touching(task.keys, call_.block_kv);
    const auto first_key = [&](int split) {
      const int64_t before = int64_t{split - splits.lo} * length_of(blocks) / length_of(splits);
      return (blocks.lo + static_cast<int>(before)) * call_.block_kv;
    };
    for (int split = splits.lo; split < splits.hi; ++split) {
      if (!scheduler_.claims(1)) continue;
      const Range keys = overlap({first_key(split), first_key(split + 1)}, task.keys);
      mainloop_.run({task.group, task.queries, keys}, split_kv_.softmax_of(split));
      if (!split_kv_.completes(splits)) continue;
      split_kv_.merge(splits, static_cast<int>(task.queries.size()), mainloop_.softmax_scale(), softmax_);
      mainloop_.epilogue(task, softmax_);
    }
  }

  const Call& call_;
  Scheduler& scheduler_;
  const SplitKv& split_kv_;
  ForwardMainloop mainloop_;
  OnlineSoftmax softmax_;
};

}  // namespace

std::unique_ptr<core::Executable> prepare_forward(const Config& config) {
  return std::make_unique<Executable<ForwardWorker, SplitKv>>(config);
}

}  // namespace anyattn::cpu
