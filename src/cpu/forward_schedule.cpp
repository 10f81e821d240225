// Forward divides the blocks of queries among the threads, and uses split-KV where those are too few.
#include <algorithm>
#include <optional>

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
      } else if (scheduler_.claims(scheduler_.is_dynamic() ? cost : cost * visible_share(task))) {
        const std::optional<GqaGroup> next = claimed_after(task);
        mainloop_.run({task.group, task.queries, task.keys, next ? &*next : nullptr}, softmax_);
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

  // A decode step's tasks are brief, so its KV heads share one estimate if they can.
  [[nodiscard]] double visible_share(const ForwardTask& task) {
    const bool is_known = task.group.kv_head > 0 && call_.tile_flags.stride.head == 0 &&
                          task.queries.size() == int64_t{length_of(task.group.sequence.rows)} * task.group.heads;
    if (!is_known) latest_share_ = mainloop_.tile_mask().visible_share(task.group, task.group.rows_of(task.queries));
    return latest_share_;
  }

  // Gives the group that this thread takes next, if that is known and each group is one task.
  [[nodiscard]] std::optional<GqaGroup> claimed_after(const ForwardTask& task) const {
    const bool is_whole = task.queries.size() == int64_t{call_.problem.q_len} * task.group.heads;
    return is_whole && scheduler_.holds_next() ? call_.group_after(task.group) : std::nullopt;
  }

  [[nodiscard]] Range keys_of(const GqaGroup& group, QueryRange queries) const {
    const Range visible = rules::keys_of_any_row(group.sequence.band, group.rows_of(queries));
    const Tensor& indices = call_[Operand::key_indices];
    return indices && !is_empty(visible) ? Range{0, indices.columns} : visible;
  }

  // Cuts the queries into the fewest blocks of at most `most`, as nearly equal as whole vectors of keys allow. Later
  // queries see more keys, and the longest tasks should start first. `visit` also gets the count of blocks to come.
  template <class Visit>
  void for_each_block(QueryRange queries, int most, const Visit& visit) const {
    if (queries.size() <= most) {
      if (queries.size() > 0) visit(queries, 0);
      return;
    }
    const int64_t even = divide_up(queries.size(), divide_up(queries.size(), most));
    const int64_t size = std::min<int64_t>(round_up(even, call_.routines.gemm.key_step), most);
    for (int64_t index = divide_up(queries.size(), size) - 1; index >= 0; --index) {
      const int64_t first = queries.lo + index * size;
      visit(QueryRange{first, std::min(first + size, queries.hi)}, index);
    }
  }

  // Each thread's last block is cut smaller, so that the threads finish together even if some are slower.
  template <class Visit>
  void for_each_task(const Visit& visit) const {
    call_.for_each_group([&](const GqaGroup& group) {
      const QueryRange all = group.queries_of({0, length_of(group.sequence.rows)});
      for_each_block(all, call_.block_q, [&](QueryRange block, int64_t later_blocks) {
        const int most = is_in_last_round(group, all, later_blocks) ? kQueriesWorthPacking : call_.block_q;
        for_each_block(block, most, [&](QueryRange queries, int64_t /*later_blocks*/) {
          visit(ForwardTask{group, queries, keys_of(group, queries)});
        });
      });
    });
  }

  // This takes the later groups to have as many queries as this one.
  [[nodiscard]] bool is_in_last_round(const GqaGroup& group, QueryRange all, int64_t later_blocks) const {
    const int threads = scheduler_.threads();
    const int64_t later_groups =
        int64_t{call_.problem.batch - group.sequence.batch_index} * call_.problem.kv_heads - group.kv_head - 1;
    return threads > 1 && later_groups < threads &&
           later_groups * divide_up(all.size(), call_.block_q) + later_blocks < threads;
  }

  [[nodiscard]] int split_count(const ForwardTask& task, double cost, double total_cost) const {
    if (task.queries.size() > split_kv_.most_rows()) return 1;
    return std::min(static_cast<int>(cost * SplitKv::kSplitsPerThread * scheduler_.threads() / total_cost),
                    length_of(task.keys) / std::max(SplitKv::kFewestKeys, call_.block_kv));
  }

  // The splits divide only the blocks from the first visible one to the last.
  void offer_splits(const ForwardTask& task, Range splits) {
    Range blocks = rules::tiles_touching(task.keys, call_.block_kv);
    const auto first_key = [&](int split) {
      const int64_t before = int64_t{split - splits.lo} * length_of(blocks) / length_of(splits);
      return (blocks.lo + static_cast<int>(before)) * call_.block_kv;
    };
    for (int split = splits.lo; split < splits.hi; ++split) {
      if (!scheduler_.claims(1)) continue;
      blocks = mainloop_.tile_mask().visible_blocks(task.group, task.group.rows_of(task.queries), blocks);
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
  double latest_share_ = 1;
};

}  // namespace

std::unique_ptr<core::Executable> prepare_forward(const Config& config) {
  return std::make_unique<Executable<ForwardWorker, SplitKv>>(config);
}

}  // namespace anyattn::cpu
