// Backward: how the key blocks are divided among threads. Each row's dq is summed in the order of its key blocks
// whichever way that is done, so the result never depends on timing.
#include <algorithm>
#include <cmath>
#include <memory>

#include "core/rounding.hpp"
#include "cpu/bias_gradient.hpp"
#include "cpu/key_block.hpp"
#include "cpu/pass.hpp"
#include "rules/score.h"

namespace anyattn::cpu {
namespace {

// Shares of five products: sweeps of their own need three for dq and four for dk and dv.
constexpr double kDqSweepCost = 0.6;
constexpr double kDkvSweepCost = 0.8;
constexpr int kDqSweepQueries = 384;

// The part of the workspace that threads share.
struct Common {
  Common(const Setup& setup, Arena& arena) {
    const core::Problem& problem = setup.problem;
    if (problem.may_have_coarse_lse()) {
      const core::TensorLayout factors = core::dense_layout(DType::f32, problem[Operand::lse].extent);
      row_count = factors.element_count();
      row_factors = {factors, arena.array<std::byte>(row_count * sizeof(float))};
    }
    if (problem.kv_len <= setup.block_kv) return;
    const core::TensorLayout& dq = problem[Operand::dq];
    if (dq.dtype != DType::f32 || dq.stride.column != 1) {
      const core::Axes& extent = dq.extent;
      core::TensorLayout sums{.dtype = DType::f32, .extent = extent};
      sums.stride = {extent.batch == 1 ? 0 : extent.head * extent.row * extent.column, extent.row * extent.column,
                     extent.column, 1};
      dq_sums = {sums, arena.array<std::byte>(sums.element_count() * sizeof(float))};
    }
    if (setup.threads == 1) return;
    const int64_t whole_blocks = problem[Operand::k].extent.batch * (problem.kv_len / setup.block_kv);
    progress_count = problem.kv_heads * (whole_blocks + problem.batch);
    progress = arena.array<Progress>(progress_count);
  }

  void reset() const {
    std::uninitialized_default_construct_n(progress, progress_count);
    std::fill_n(row_factors.at<float>(0), row_count, 0);
  }

  Tensor row_factors;  // for StripGradients
  int64_t row_count = 0;
  Tensor dq_sums;  // absent where dq can hold its own sums
  Progress* progress = nullptr;
  int64_t progress_count = 0;
};

QueryRange queries_seeing(const HeadGroup& group, Range keys) {
  return group.queries_of(rules::rows_of_any_key(group.sequence.band, keys));
}

double cost_of(const HeadGroup& group) {
  const QueryRange all = group.queries_of({0, length_of(group.sequence.rows)});
  return group.pairs(all) + static_cast<double>(all.size()) + length_of(group.sequence.keys) + 1;
}

class BackwardWorker {
 public:
  BackwardWorker(const Setup& setup, Arena& own)
      : setup_(setup),
        strips_(setup, own),
        block_(setup, strips_, own),
        bias_gradient_(setup, strips_, own),
        relays_(own.array<Relay>(setup.threads)) {}

  void run(const Call& call, Share& share, const Common& common) {
    dq_sums_ = common.dq_sums ? common.dq_sums : call[Operand::dq];
    next_progress_ = common.progress;
    strips_.begin_run(common.row_factors);
    if (!share.may_wait() && !share.is_survey()) strips_.find_row_factors(call);
    bias_gradient_.run(call, share);
    sum_sink_gradients(call, share);

    double total = 0;
    call.for_each_group([&](const HeadGroup& group) { total += cost_of(group); });
    double remaining = total;
    call.for_each_group([&](const HeadGroup& group) {
      const double cost = cost_of(group);
      const bool divisible = share.threads() > 1 && block_count(group) > 1;
      const double fair = total / share.threads();
      if (divisible && share.may_wait() && remaining < cost * share.threads()) {
        enter_relay(call, share, group);
      } else if (!share.may_wait() && std::ceil(fair / cost) * cost > (kDqSweepCost + kDkvSweepCost) * fair) {
        offer_separate_sweeps(call, share, group);
      } else if (share.takes(cost)) {
        zero_unused(call, group);
        for (int block = 0; block < block_count(group); ++block) block_.run(call, dq_sums_, group, task(group, block));
      }
      remaining -= cost;
    });
    offer_relays(call, share);
  }

 private:
  struct Relay {
    HeadGroup group;
    Progress* progress;  // of each block
  };

  [[nodiscard]] int block_count(const HeadGroup& group) const {
    return divide_up(group.sequence.band.keys, setup_.block_kv);
  }

  [[nodiscard]] KeyTask task(const HeadGroup& group, int block) const {
    const Range keys = block_of(block, setup_.block_kv, group.sequence.band.keys);
    return {keys, queries_seeing(group, keys)};
  }

  void enter_relay(const Call& call, Share& share, const HeadGroup& group) {
    if (relay_count_ == setup_.threads) offer_relays(call, share);
    relays_[relay_count_++] = {group, next_progress_};
    next_progress_ += block_count(group);
  }

  // A group's blocks can run at once, each a strip behind the one before it. Going through all groups block by block
  // makes them seldom wait, and starts the longest causal blocks first.
  void offer_relays(const Call& call, Share& share) {
    for (int block = 0; relay_count_ > 0; ++block) {
      for (const auto& [group, progress] : std::span(relays_, relay_count_)) {
        if (!share.takes(1)) continue;
        KeyTask leg = task(group, block);
        leg.previous = block == 0 ? nullptr : progress + block - 1;
        leg.own = progress + block;
        block_.run(call, dq_sums_, group, leg);
        if (block == 0) zero_unused(call, group);
      }
      const auto is_finished = [&](const Relay& relay) { return block + 1 == block_count(relay.group); };
      relay_count_ = std::remove_if(relays_, relays_ + relay_count_, is_finished) - relays_;
    }
  }

  // For threads that cannot wait for each other: the scores are rebuilt twice.
  void offer_separate_sweeps(const Call& call, Share& share, const HeadGroup& group) {
    if (share.takes(1)) zero_unused(call, group);
    for (int block = 0; block < block_count(group); ++block) {
      KeyTask part = task(group, block);
      part.wants_dq = false;
      const double pairs = static_cast<double>(part.queries.size()) * length_of(part.keys);
      if (share.takes(kDkvSweepCost * pairs + 1)) block_.run(call, dq_sums_, group, part);
    }
    const QueryRange all = queries_seeing(group, {0, group.sequence.band.keys});
    for (int64_t first = all.lo; first < all.hi; first += kDqSweepQueries) {
      const QueryRange queries{first, std::min(first + kDqSweepQueries, all.hi)};
      if (!share.takes(kDqSweepCost * group.pairs(queries) + 1)) continue;
      for (int block = 0; block < block_count(group); ++block) {
        KeyTask part = task(group, block);
        part.queries = {std::max(part.queries.lo, queries.lo), std::min(part.queries.hi, queries.hi)};
        part.wants_dkv = false;
        block_.run(call, dq_sums_, group, part);
      }
    }
  }

  // The rows that see no key, and the keys past the length.
  static void zero_unused(const Call& call, const HeadGroup& group) {
    const Sequence& sequence = group.sequence;
    const Range live = rules::rows_of_any_key(sequence.band, {0, sequence.band.keys});
    for (const Range rows : {Range{0, live.lo}, Range{live.hi, length_of(sequence.rows)}}) {
      if (is_empty(rows)) continue;
      for (int head = group.first_head; head < group.first_head + group.heads; ++head) {
        fill_with_zeros(call[Operand::dq].rows(sequence.entry, head, sequence.rows.lo + rows.lo, length_of(rows)));
      }
    }
    const Range keys{sequence.band.keys, length_of(sequence.keys)};
    if (is_empty(keys)) return;
    fill_with_zeros(group.key_rows(call[Operand::dk], keys));
    fill_with_zeros(group.key_rows(call[Operand::dv], keys));
  }

  void sum_sink_gradients(const Call& call, Share& share) {
    if (!call[Operand::dsinks]) return;
    for (int head = 0; head < setup_.problem.heads; ++head) {
      if (share.takes(setup_.problem.q_len + 1)) *call[Operand::dsinks].at<float>(0, head) = sink_gradient(call, head);
    }
  }

  // A sink is a key whose value is zero.
  [[nodiscard]] float sink_gradient(const Call& call, int head) {
    if (*call[Operand::sinks].at<float>(0, head) == kHidden) return 0;
    double sum = 0;
    call.for_each_sequence([&](const Sequence& sequence) {
      const HeadGroup group = call.head(sequence, head);
      for (int row = 0; row < sequence.band.rows; ++row) {
        const Query query{head, row};
        const float probability = strips_.sink_probability(call, group, query);
        sum += rules::score_gradient(probability, 0, strips_.delta_of(call, group, query));
      }
      if (sequence.is_gap || !call[Operand::d_lse]) return;
      // The lse of a row past the length is the sink itself.
      for (int row = sequence.band.rows; row < length_of(sequence.rows); ++row) {
        sum += *group.floats(call[Operand::d_lse], {head, row});
      }
    });
    return static_cast<float>(sum);
  }

  const Setup& setup_;
  StripGradients strips_;
  KeyBlock block_;
  BiasGradient bias_gradient_;
  Relay* relays_;
  ptrdiff_t relay_count_ = 0;
  Tensor dq_sums_;
  Progress* next_progress_ = nullptr;
};

}  // namespace

std::unique_ptr<Pass> prepare_backward(const Setup& setup) {
  return std::make_unique<PassOf<BackwardWorker, Common>>(setup);
}

}  // namespace anyattn::cpu
