// Backward divides the blocks of keys among the threads in one of three ways. Each sums a row's dQ in the order of its
// blocks, so the result never depends on timing.
#include <algorithm>
#include <cmath>
#include <memory>
#include <optional>

#include "core/rounding.hpp"
#include "cpu/backward_mainloop.hpp"
#include "cpu/bias_gradient.hpp"
#include "cpu/executable.hpp"
#include "cpu/fused_bias_gradient.hpp"

namespace anyattn::cpu {
namespace {

// Of the five GEMMs, a sweep for dQ alone needs three, one for dK and dV four, and one for dS two.
constexpr double kDqSweepCost = 0.6;
constexpr double kDkvSweepCost = 0.8;
constexpr double kDsSweepCost = 0.4;
constexpr int kDqSweepQueries = 384;

bool has_queries(const core::Problem& problem) { return problem.batch > 0 && problem.heads > 0 && problem.q_len > 0; }

struct SharedWorkspace {
  SharedWorkspace(const Call& call, Arena& arena)
      : heads(call.problem.heads),
        dq_accumulator(call[Operand::dq]),
        fused_dbias(call, arena),
        diagonal_sums(call, arena) {
    const core::Problem& problem = call.problem;
    if (!has_queries(problem)) return;
    const auto f32_like = [&](Operand operand) {
      const core::TensorLayout layout = core::dense_layout(DType::f32, problem[operand].extent);
      return Tensor(layout, arena.array<std::byte>(layout.element_count() * sizeof(float)));
    };
    if (problem.may_have_coarse_lse()) {
      row_factors = f32_like(Operand::lse);
      row_count = problem[Operand::lse].element_count();
    }
    if (problem.kv_len <= call.block_kv) return;
    if (dq_accumulator.dtype != DType::f32 || dq_accumulator.stride.column != 1) dq_accumulator = f32_like(Operand::dq);
    if (call.threads == 1) return;
    const int64_t whole_blocks = problem[Operand::k].extent.batch * (problem.kv_len / call.block_kv);
    progress_count = problem.kv_heads * (whole_blocks + problem.batch);
    progress = arena.array<Progress>(progress_count);
  }

  void reset() const {
    std::uninitialized_default_construct_n(progress, progress_count);
    std::fill_n(row_factors.at<float>(0), row_count, 0);
    fused_dbias.reset();
    for (int head = 0; diagonal_sums && head < heads; ++head) diagonal_sums.reset(head);
  }

  void finish() const {
    for (int head = 0; diagonal_sums && head < heads; ++head) diagonal_sums.finish(head);
  }

  int heads;
  Tensor dq_accumulator;  // This is dq itself if that can hold its own sums, or if no row has two blocks to sum.
  FusedBiasGradient fused_dbias;
  SequenceDiagonalSums diagonal_sums;
  Tensor row_factors;
  int64_t row_count = 0;
  Progress* progress = nullptr;
  int64_t progress_count = 0;
};

QueryRange queries_seeing(const GqaGroup& group, Range keys) {
  return group.queries_of(rules::rows_of_any_key(group.sequence.band, keys));
}

class BackwardWorker {
 public:
  BackwardWorker(const Call& call, Scheduler& scheduler, const SharedWorkspace& shared, Arena& scratch)
      : call_(call),
        scheduler_(scheduler),
        mainloop_(call, shared.dq_accumulator, shared.row_factors, scratch),
        bias_gradient_(call, mainloop_, scratch),
        fused_dbias_(shared.fused_dbias),
        diagonal_sums_(shared.diagonal_sums),
        wavefronts_(scratch.array<Wavefront>(call.threads)),
        next_progress_(shared.progress) {}

  void run() {
    if (!has_queries(call_.problem)) {
      offer_zero_gradients();
      return;
    }
    if (scheduler_.is_static()) mainloop_.statistics().find_all_factors();
    offer_sink_gradients();
    if (diagonal_sums_ && !scheduler_.is_dynamic()) offer_diagonal_sweeps();
    // A static schedule cannot count finished chunks, since nothing runs before its shares to reset the counts.
    if (scheduler_.is_dynamic() && fused_dbias_.chunks() > 0) {
      offer_chunks();
      return;
    }
    bias_gradient_.run(scheduler_);

    const int threads = scheduler_.threads();
    double remaining = 0;
    call_.for_each_group([&](const GqaGroup& group) { remaining += cost_of(group); });
    const double even_load = remaining / threads;
    call_.for_each_group([&](const GqaGroup& group) {
      const double cost = cost_of(group);
      if (scheduler_.is_dynamic() && threads > 1 && block_count(group) > 1 && remaining < cost * threads) {
        add_wavefront(group);
      } else if (!scheduler_.is_dynamic() &&
                 std::ceil(even_load / cost) * cost > (kDqSweepCost + kDkvSweepCost) * even_load) {
        offer_separate_sweeps(group);
      } else if (scheduler_.claims(cost)) {
        run_group(group, scheduler_.holds_next() ? call_.group_after(group) : std::nullopt);
      }
      remaining -= cost;
    });
    offer_wavefronts();
  }

 private:
  // In a wavefront, a group's blocks run at once on several threads, each a strip behind the one before it.
  struct Wavefront {
    GqaGroup group;
    Progress* progress;  // Each block has one.
  };

  [[nodiscard]] int block_count(const GqaGroup& group) const {
    return divide_up(group.sequence.band.keys, call_.block_kv);
  }

  // Claims even out the threads, unless the groups are few and their masks differ.
  [[nodiscard]] double visible_share(const GqaGroup& group, Range rows) const {
    constexpr int64_t kFewGroupsPerThread = 8;
    const core::Axes& stride = call_.tile_flags.stride;
    const core::Problem& problem = call_.problem;
    const bool may_be_uneven = (stride.batch != 0 || stride.head != 0 || problem.has(Feature::varlen)) &&
                               int64_t{problem.batch} * problem.kv_heads < kFewGroupsPerThread * scheduler_.threads();
    const bool matters = scheduler_.threads() > 1 && (may_be_uneven || !scheduler_.is_dynamic());
    return matters ? mainloop_.tile_mask().visible_share(group, rows) : 1;
  }

  [[nodiscard]] double cost_of(const GqaGroup& group) const {
    const Range rows{0, length_of(group.sequence.rows)};
    const QueryRange all = group.queries_of(rows);
    return group.pairs(all) * visible_share(group, rows) + static_cast<double>(all.size()) +
           length_of(group.sequence.keys) + 1;
  }

  [[nodiscard]] BackwardTask task_of(const GqaGroup& group, int block) const {
    const Range keys = block_of(block, call_.block_kv, group.sequence.band.keys);
    const bool sums_diagonals = diagonal_sums_ && scheduler_.is_dynamic();
    return {.block = keys,
            .queries = queries_seeing(group, keys),
            .diagonal_sums = sums_diagonals ? &diagonal_sums_ : nullptr};
  }

  // `next` is the group that this thread takes afterwards, if that is known.
  void run_group(const GqaGroup& group, const std::optional<GqaGroup>& next, const Tensor* dbias = nullptr) {
    zero_unused(group);
    for (int block = 0; block < block_count(group); ++block) {
      BackwardTask task = task_of(group, block);
      task.dbias = dbias;
      if (const bool is_last = block + 1 == block_count(group); !is_last || next) {
        task.next_group = is_last ? &*next : &group;
        task.next_block = task_of(*task.next_group, is_last ? 0 : block + 1).block;
      }
      mainloop_.run(group, task);
    }
  }

  void offer_chunks() {
    for (int part = 0; part < fused_dbias_.key_parts(); ++part) {
      for (int chunk = 0; chunk < fused_dbias_.chunks(); ++chunk) {
        for (int head = 0; head < call_.problem.kv_heads; ++head) {
          if (scheduler_.claims(1)) run_chunk(chunk, head, part);
        }
      }
    }
  }

  void run_chunk(int chunk, int head, int part) {
    const int parts = fused_dbias_.key_parts();
    const Tensor sums = fused_dbias_.begin(chunk, head, part);
    const Range sequences = fused_dbias_.sequences_of(chunk);
    for (int index = sequences.lo; index < sequences.hi; ++index) {
      const GqaGroup group = call_.group_of(call_.sequence_at(index), head);
      if (parts == 1) {
        run_group(group, call_.group_at(index + 1, head), &sums);
      } else {
        run_block({group, next_progress_ + (int64_t{index} * call_.problem.kv_heads + head) * parts}, part, &sums);
      }
    }
    fused_dbias_.finish(head);
  }

  void run_block(const Wavefront& wavefront, int block, const Tensor* dbias = nullptr) {
    const auto& [group, progress] = wavefront;
    if (block < block_count(group)) {
      BackwardTask task = task_of(group, block);
      task.earlier = std::span(progress, block);
      task.progress = progress + block;
      task.dbias = dbias;
      mainloop_.run(group, task);
    }
    if (block == 0) zero_unused(group);
  }

  void add_wavefront(const GqaGroup& group) {
    if (wavefront_count_ == call_.threads) offer_wavefronts();
    wavefronts_[wavefront_count_++] = {group, next_progress_};
    next_progress_ += block_count(group);
  }

  // Going through all wavefronts block by block makes them seldom wait, and starts the longest causal blocks first.
  void offer_wavefronts() {
    for (int block = 0; wavefront_count_ > 0; ++block) {
      for (const Wavefront& wavefront : std::span(wavefronts_, wavefront_count_)) {
        if (scheduler_.claims(1)) run_block(wavefront, block);
      }
      const auto is_finished = [&](const Wavefront& wavefront) { return block + 1 == block_count(wavefront.group); };
      wavefront_count_ = std::remove_if(wavefronts_, wavefronts_ + wavefront_count_, is_finished) - wavefronts_;
    }
  }

  // Threads that cannot wait for each other compute dS twice: once for dK and dV, and once for dQ.
  void offer_separate_sweeps(const GqaGroup& group) {
    if (scheduler_.claims(1)) zero_unused(group);
    const double share = visible_share(group, {0, group.sequence.band.rows});
    for (int block = 0; block < block_count(group); ++block) {
      BackwardTask task = task_of(group, block);
      task.computes_dq = false;
      const double pairs = static_cast<double>(task.queries.size()) * length_of(task.block);
      if (scheduler_.claims(kDkvSweepCost * share * pairs + 1)) mainloop_.run(group, task);
    }
    const QueryRange all = queries_seeing(group, {0, group.sequence.band.keys});
    for (int64_t first = all.lo; first < all.hi; first += kDqSweepQueries) {
      const QueryRange queries{first, std::min(first + kDqSweepQueries, all.hi)};
      const double pairs = group.pairs(queries) * visible_share(group, group.rows_of(queries));
      if (!scheduler_.claims(kDqSweepCost * pairs + 1)) continue;
      for (int block = 0; block < block_count(group); ++block) {
        BackwardTask task = task_of(group, block);
        task.queries = {std::max(task.queries.lo, queries.lo), std::min(task.queries.hi, queries.hi)};
        task.computes_dkv = false;
        mainloop_.run(group, task);
      }
    }
  }

  // Nothing runs before or after a static schedule's shares, so there one thread sums all of a head's d_relative_bias.
  void offer_diagonal_sweeps() {
    for (int head = 0; head < call_.problem.heads; ++head) {
      double cost = 1;
      call_.for_each_sequence([&](const Sequence& sequence) { cost += cost_of(call_.single_head(sequence, head)); });
      if (!scheduler_.claims(kDsSweepCost * cost)) continue;
      diagonal_sums_.reset(head);
      call_.for_each_sequence([&](const Sequence& sequence) {
        const GqaGroup group = call_.single_head(sequence, head);
        for (int block = 0; block < block_count(group); ++block) {
          BackwardTask task = task_of(group, block);
          task.computes_dq = task.computes_dkv = false;
          task.diagonal_sums = &diagonal_sums_;
          mainloop_.run(group, task);
        }
      });
      diagonal_sums_.finish(head);
    }
  }

  void offer_sink_gradients() {
    const Tensor& dsinks = call_[Operand::dsinks];
    for (int head = 0; dsinks && head < call_.problem.heads; ++head) {
      if (!scheduler_.claims(call_.problem.q_len + 1)) continue;
      *dsinks.at<float>(0, head) = mainloop_.statistics().sink_gradient(head);
    }
  }

  // Zeroes the gradients of the rows that see no key, and of the keys past the length.
  void zero_unused(const GqaGroup& group) const {
    const Sequence& sequence = group.sequence;
    const Range live = rules::rows_of_any_key(sequence.band, {0, sequence.band.keys});
    for (const Range rows : {Range{0, live.lo}, Range{live.hi, length_of(sequence.rows)}}) {
      if (is_empty(rows)) continue;
      for (int head = group.first_head; head < group.first_head + group.heads; ++head) {
        fill_with_zeros(group.query_rows(call_[Operand::dq], head, rows));
      }
    }
    const Range keys{sequence.band.keys, length_of(sequence.keys)};
    if (is_empty(keys)) return;
    fill_with_zeros(group.key_rows(call_[Operand::dk], keys));
    fill_with_zeros(group.key_rows(call_[Operand::dv], keys));
  }

  // Without queries every gradient is zero. This walks only the outputs that have elements, because the batch and the
  // heads of an empty tensor may be far too many to walk.
  void offer_zero_gradients() const {
    for (const core::OperandTraits& traits : core::kOperands) {
      const Tensor& gradient = call_[traits.operand];
      const core::Axes& extent = call_.problem[traits.operand].extent;
      if (traits.in_backward != core::Access::written || !gradient || extent.row == 0 || extent.column == 0) continue;
      for (int64_t matrix = 0; matrix < extent.batch * extent.head; ++matrix) {
        if (!scheduler_.claims(1)) continue;
        fill_with_zeros(gradient.rows(matrix / extent.head, matrix % extent.head, 0, static_cast<int>(extent.row)));
      }
    }
  }

  const Call& call_;
  Scheduler& scheduler_;
  BackwardMainloop mainloop_;
  BiasGradient bias_gradient_;
  FusedBiasGradient fused_dbias_;
  SequenceDiagonalSums diagonal_sums_;
  Wavefront* wavefronts_;
  ptrdiff_t wavefront_count_ = 0;
  Progress* next_progress_;
};

}  // namespace

std::unique_ptr<core::Executable> prepare_backward(const Config& config) {
  return std::make_unique<Executable<BackwardWorker, SharedWorkspace>>(config);
}

}  // namespace anyattn::cpu
