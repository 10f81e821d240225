#include "cuda/host/cost.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

#include "core/rounding.hpp"
#include "core/tile_mask.hpp"
#include "cuda/host/binding.hpp"
#include "cuda/host/filling.hpp"
#include "cuda/host/staging.hpp"
#include "cuda/passes/passes.hpp"
#include "rules/visibility.h"

namespace anyattn::cuda {
namespace {

using core::Operand;

constexpr double kLaunchNanoseconds = 1700;
constexpr double kMemoryBytesPerNanosecond = 4600;  // The L2 cache serves some of it.

rules::Band typical_band(const core::Problem& problem) {
  const int rows = typical_length(problem, Side::queries);
  const int keys = typical_length(problem, Side::keys);
  return rules::make_band(rows, {0, keys}, problem.q_offset.value_or(keys - rows), problem.window_left,
                          problem.window_right);
}

double elements(const core::Problem& problem, Operand operand) {
  return static_cast<double>(problem[operand].element_count());
}

// A step of the main loop takes these times in a block that is alone on its multiprocessor, and in each of many.
struct Step {
  Step(double cost, const Latency& latency)
      : lone((cost * latency.slowdown) + latency.waits.per_step),
        crowded(std::max(cost, lone / latency.blocks_per_sm)) {}

  double lone, crowded;
};

// Adds to a time of computing what it costs beside it to move `traffic` times the bytes of forward's operands.
double with_memory_time(double nanoseconds, const core::Problem& problem, double traffic = 1) {
  const double queries = typical_length(problem, Side::queries);
  const double keys = typical_keys_in_use(problem);
  const double rows = problem.batch * ((queries * problem.heads) + (keys * problem.kv_heads));
  const double bytes = rows * (problem.head_dim + problem.value_dim) * size_of(problem.compute_type);
  const double moving = bytes * traffic / kMemoryBytesPerNanosecond;
  // The two never overlap wholly.
  constexpr double kExposed = 0.5;
  return std::max(nanoseconds, moving) + (kExposed * std::min(nanoseconds, moving));
}

// Gives the time of writing partial results of so many bytes, and of the kernel that combines them.
double combining_nanoseconds(int parts, double bytes) {
  return 580 + (20 * std::min(parts, 64)) + pass_nanoseconds(3 * bytes);
}

// A Load sums up the times of some work tiles, in nanoseconds.
struct Load {
  double work_tiles = 0;
  double total = 0;
  double longest = 0;  // This is its time alone on a multiprocessor.
  double shortest = std::numeric_limits<double>::max();
  int most_steps = 0;

  Load& operator+=(const Load& more) {
    work_tiles += more.work_tiles;
    total += more.total;
    longest = std::max(longest, more.longest);
    shortest = std::min(shortest, more.shortest);
    return *this;
  }
};

// This estimates one method on one problem.
class Estimator {
 public:
  Estimator(const Method& method, DqSum dq_sum, const core::Problem& problem, const Gpu& gpu)
      : method_(method),
        dq_sum_(dq_sum),
        problem_(problem),
        gpu_(gpu),
        band_(typical_band(problem)),
        step_(per_step(), method.latency) {}

  [[nodiscard]] Choice best() const {
    if (wants_work_list(problem_)) return listed();
    Cuts cuts{.packed_heads = choose_packed_heads(), .group_parts = choose_group_parts()};
    Choice best{&method_, cuts, dq_sum_, nanoseconds(cuts)};
    const auto try_cuts = [&] {
      constexpr double kWorthwhile = 0.97;
      if (const double time = nanoseconds(cuts); time < kWorthwhile * best.nanoseconds)
        best = {&method_, cuts, dq_sum_, time};
    };
    for (int parts = cuts.group_parts + 1; parts <= problem_.group_size() && leaves_room(parts - 1); ++parts) {
      cuts.group_parts = parts;
      if (problem_.group_size() % parts == 0 && partial_bytes(cuts) <= affordable_bytes(problem_)) try_cuts();
    }
    if (problem_.has(core::Feature::batch_invariant) || dq_sum_ == DqSum::ordered) return best;
    // Splits pay only where the work tiles are too few to fill the multiprocessors evenly. Those numbers of them are
    // tried that just fill some rounds.
    for (const Part& part : method_.parts) {
      const Load whole = load_of(part, {best.cuts.packed_heads, best.cuts.group_parts});
      cuts = best.cuts;
      int& splits = part.side == Side::queries ? cuts.key_splits : cuts.query_splits;
      for (const int rounds : {1, 2, 3, 4, 6, 8}) {
        const double fitting = rounds * gpu_.multiprocessors / std::max(whole.work_tiles, 1.0);
        const int tried = static_cast<int>(std::min<double>(fitting, whole.most_steps));
        if (tried <= splits) continue;
        splits = tried;
        if (partial_bytes(cuts) > affordable_bytes(problem_)) break;
        try_cuts();
      }
    }
    return best;
  }

 private:
  // A work list evens the work out, at the price of its own kernel and of one that combines the splits.
  [[nodiscard]] Choice listed() const {
    const int packed_heads = choose_packed_heads();
    const auto tiles =
        static_cast<double>(query_tiles(problem_, method_.block_q, packed_heads) * slice_count(method_, problem_));
    const int steps = divide_up(typical_keys_in_use(problem_), method_.block_kv) * chunk_count(method_);
    const double time = tiles * (method_.costs.per_work + (step_.crowded * steps)) / gpu_.multiprocessors;
    const int blocks = gpu_.multiprocessors * method_.latency.blocks_per_sm;
    return {&method_,
            {.packed_heads = packed_heads,
             .listing = split_rule(method_, problem_, packed_heads, blocks, 3 * method_.block_kv)},
            dq_sum_,
            method_.latency.waits.start + with_memory_time(time, problem_) + (2 * kLaunchNanoseconds)};
  }

  // Packing saves tiles where the queries would leave much of one empty. The heads of a tile go through the keys
  // together, so nothing that changes the scores may tell them apart.
  [[nodiscard]] bool may_pack_heads() const {
    return method_.packs_heads && heads_share_tile_mask(problem_) &&
           !problem_.features.has_any({core::Feature::alibi, core::Feature::relative_bias, core::Feature::dropout});
  }

  [[nodiscard]] int choose_packed_heads() const {
    return may_pack_heads() ? best_packed_heads(problem_, method_.block_q) : 1;
  }

  // Under a causal mask, blocks that each go through a whole GQA group drift apart, and then share q, d_out and dQ's
  // accumulator only while all of those fit in the L2 cache. It pays to take the heads singly where one fills much of
  // it.
  [[nodiscard]] bool wants_single_heads() const {
    constexpr int64_t kCachedBytes = 8 << 20;
    const int64_t head_bytes = int64_t{problem_.expected_q_len} * problem_.head_dim *
                               ((2 * size_of(problem_.compute_type)) + size_of(core::DType::f32));
    const bool causal = problem_.window_right != rules::kUnbounded && problem_.window_left == rules::kUnbounded;
    return causal && has_accumulator(dq_sum_) && !problem_.has(core::Feature::varlen) &&
           problem_.expected_kv_len <= problem_.expected_q_len && head_bytes > kCachedBytes / 3 &&
           head_bytes <= 2 * kCachedBytes;
  }

  [[nodiscard]] int64_t key_tiles() const {
    return batch_count(problem_, Side::keys) * problem_.kv_heads * tile_count(problem_, Side::keys, method_.block_kv);
  }

  [[nodiscard]] bool has_groups_to_cut() const { return method_.parts.front().side == Side::keys && key_tiles() > 0; }

  [[nodiscard]] int64_t blocks_at_once() const {
    return int64_t{gpu_.multiprocessors} * std::max(128 / method_.block_kv, 1);
  }

  // Tells whether the GPU has room for more parts of a GQA group. The estimate then decides on them.
  [[nodiscard]] bool leaves_room(int group_parts) const {
    return has_groups_to_cut() && key_tiles() * group_parts < 2 * blocks_at_once();
  }

  // A block sums dK and dV over a whole GQA group. With few KV heads that leaves too few blocks to fill the GPU, or to
  // even out a causal mask, so the groups are cut into parts.
  [[nodiscard]] int choose_group_parts() const {
    constexpr int kLongEnough = 256;  // This many query rows repay a part's extra traffic.
    const int group = problem_.group_size();
    if (!has_groups_to_cut()) return 1;
    const auto fits = [&](int parts) { return partial_bytes({.group_parts = parts}) <= affordable_bytes(problem_); };
    if (wants_single_heads() && fits(group)) return group;
    const int64_t blocks = key_tiles();
    const int64_t wanted = blocks_at_once() * (is_banded(problem_) ? 7 : 3) / 4;
    const auto repays = [&](int parts) { return int64_t{problem_.expected_q_len} * (group / parts) >= kLongEnough; };
    int parts = 1;
    for (int more = 2; more <= group && blocks * parts < wanted; ++more) {
      if (group % more == 0 && repays(more) && fits(more)) parts = more;
    }
    return parts;
  }

  // A general kernel's costs leave out dropout's hash and the biases.
  [[nodiscard]] double per_score() const {
    if (method_.variant < Variant::general) return 0;
    const ScoreCosts& costs = method_.per_score;
    const double others = (problem_.has(core::Feature::dropout) ? costs.dropout : 0) +
                          (problem_.has(core::Feature::relative_bias) ? costs.bias : 0);
    if (!problem_.has(core::Feature::bias)) return others;
    return others + (problem_.kv_len % 8 == 0 || stages_bias(problem_) ? costs.bias : costs.ragged_bias);
  }

  [[nodiscard]] double per_step() const {
    constexpr double kPerUnalignedElement = 0.136;
    const Costs& costs = method_.costs;
    const double columns = (method_.dim * chunk_count(method_)) + (method_.value_dim * slice_count(method_, problem_));
    const double absent = 1 - ((problem_.head_dim + problem_.value_dim) / columns);
    return (costs.per_step * (1 - (method_.skippable * absent))) + (per_score() * method_.block_q * method_.block_kv) +
           (has_unaligned_cache(problem_) ? kPerUnalignedElement * method_.block_kv * method_.dim : 0) +
           (dq_sum_ == DqSum::atomic ? costs.per_atomic_step : 0);
  }

  [[nodiscard]] int chunk_count(const Tiling& tiling) const {
    return tiling.variant == Variant::chunked ? divide_up(problem_.head_dim, tiling.dim) : 1;
  }

  [[nodiscard]] Load load_of(const Part& part, const Cuts& cuts) const {
    constexpr int kSamples = 5;
    const bool holds_queries = part.side == Side::queries;
    const int outer = holds_queries ? part.block_q / cuts.packed_heads : part.block_kv;
    const int inner = holds_queries ? part.block_kv : part.block_q;
    const int splits = holds_queries ? cuts.key_splits : cuts.query_splits;
    const int heads = holds_queries ? problem_.heads / cuts.packed_heads : problem_.kv_heads * cuts.group_parts;
    const int heads_in_turn = holds_queries ? 1 : problem_.group_size() / cuts.group_parts;
    const int64_t last_tile = divide_up(std::max(holds_queries ? band_.rows : band_.keys, 1), outer) - 1;
    // The costs allow for one step that needs masking, but the band's edge crosses several under a tall tile.
    const int more_masked_keys = holds_queries && is_banded(problem_) ? std::max(outer - inner, 0) : 0;
    const double per_work = method_.costs.per_work + (0.011 * part.block_q * more_masked_keys);
    Load load{.work_tiles = tiles_in_batch(part.side, outer) * heads * splits * slice_count(part, problem_)};
    for (int sample = 0; sample < kSamples; ++sample) {
      const int first =
          static_cast<int>(((2 * last_tile * sample) + kSamples - 1) / (int64_t{2} * (kSamples - 1))) * outer;
      const rules::Range tile{first, first + outer};
      const rules::Range touched = rules::tiles_touching(
          holds_queries ? rules::keys_of_any_row(band_, tile) : rules::rows_of_any_key(band_, tile), inner);
      const int steps = divide_up(touched.hi - touched.lo, splits);
      const double all_steps = 1.0 * steps * heads_in_turn * chunk_count(part);
      const double time = per_work + (step_.crowded * all_steps);
      load += {0, time * load.work_tiles / kSamples, per_work + (step_.lone * all_steps), time};
      load.most_steps = std::max(load.most_steps, steps);
    }
    return load;
  }

  // The sequences of a varlen batch leave half a tile empty on average.
  [[nodiscard]] double tiles_in_batch(Side side, int size) const {
    const int length = side == Side::queries ? problem_.q_len : problem_.kv_len;
    if (!is_varlen(problem_, side)) return static_cast<double>(problem_.batch) * divide_up(length, size);
    return std::max(1.0 * problem_.batch, (1.0 * length / size) + (0.5 * problem_.batch));
  }

  // A load ends no sooner than its longest tile, than an even division of all work, or than whole rounds of the
  // shortest.
  [[nodiscard]] double nanoseconds(const Load& load) const {
    // Where all the blocks at work read the same keys, they queue at a few slices of the L2 cache.
    constexpr double kQueuing = 1.8;
    const bool queues = load.work_tiles > 4.0 * gpu_.multiprocessors * problem_.batch * problem_.kv_heads;
    return std::max({load.longest, load.total / gpu_.multiprocessors,
                     load.shortest * std::ceil(load.work_tiles / gpu_.multiprocessors),
                     queues ? kQueuing * load.work_tiles : 0});
  }

  // Counts the bytes of the f32 partial results, which are written, and read again to be combined.
  [[nodiscard]] double partial_bytes(const Cuts& cuts) const {
    const auto times = [](int parts) { return parts == 1 ? 0 : parts; };
    return sizeof(float) *
           ((times(cuts.key_splits) * elements(problem_, for_pass(problem_, Operand::out, Operand::dq))) +
            (times(cuts.query_splits * cuts.group_parts) *
             (elements(problem_, Operand::dk) + elements(problem_, Operand::dv))));
  }

  // dQ's f32 accumulator is zeroed before and read after, and dq is written in a pass of its own. One that outgrows the
  // L2 cache is also read in between.
  [[nodiscard]] double accumulator_nanoseconds() const {
    constexpr double kCachedElements = 6e6;
    const double count = elements(problem_, Operand::dq);
    return pass_nanoseconds(count * (4 + 4 + 2 + (count > kCachedElements ? 4 : 0)));
  }

  // dbias comes from the main kernel's atomics, or from a kernel that rebuilds the scores in tiles of 64 by 64.
  [[nodiscard]] double dbias_nanoseconds() const {
    const double heads = 1.0 * problem_.batch * problem_.heads / gpu_.multiprocessors;
    if (adds_dbias(method_, problem_))
      return 200 + pass_nanoseconds(elements(problem_, Operand::dbias) * 8) + (0.32 * heads * band_.rows * band_.keys);
    const double tiles = heads * divide_up(band_.rows, 64) * divide_up(band_.keys, 64);
    return 2700 + ((problem_.compute_type == core::DType::f32 ? 35 : 21) * (problem_.head_dim + 64) * (2 + tiles));
  }

  [[nodiscard]] double nanoseconds(const Cuts& cuts) const {
    // Where a part's blocks all end together, the next part finds no multiprocessor free before then.
    Load pooled;
    double in_turn = 0;
    for (const Part& part : method_.parts) {
      const Load load = load_of(part, cuts);
      in_turn += nanoseconds(load);
      pooled += load;
    }
    double time = is_banded(problem_) || pooled.work_tiles <= gpu_.multiprocessors ? nanoseconds(pooled) : in_turn;
    // The tiles of keys add to the same rows of dQ, one after another.
    constexpr double kPerAtomic = 20;
    if (dq_sum_ == DqSum::atomic) time = std::max(time, kPerAtomic * divide_up(band_.keys, method_.block_kv));
    if (dq_sum_ == DqSum::ordered) {
      // Each tile of keys follows the next by a step and a half.
      const double chain = 1.5 * divide_up(band_.keys, method_.block_kv) * method_.costs.per_step;
      time = std::max(time, chain + pooled.shortest);
    }
    // Each further part of backward reads the operands again, mostly from the L2 cache.
    const double traffic = for_pass(problem_, 1.0, 3.4 + (0.16 * static_cast<double>(method_.parts.size() - 1)));
    time = method_.latency.waits.start + with_memory_time(time, problem_, traffic);
    if (has_accumulator(dq_sum_)) time += accumulator_nanoseconds();
    if (const double bytes = partial_bytes(cuts); bytes > 0)
      time += combining_nanoseconds(std::max(cuts.key_splits, cuts.query_splits * cuts.group_parts), bytes);
    if (problem_[Operand::dbias]) time += dbias_nanoseconds();
    return time;
  }

  const Method& method_;
  DqSum dq_sum_;
  const core::Problem& problem_;
  const Gpu& gpu_;
  rules::Band band_;
  Step step_;
};

}  // namespace

// Without a hint, the expected length of a varlen batch is that of all its sequences together.
int typical_length(const core::Problem& problem, Side side) {
  const int expected = side == Side::queries ? problem.expected_q_len : problem.expected_kv_len;
  if (!is_varlen(problem, side)) return expected;
  const int64_t total = side == Side::queries ? problem.q_len : problem.kv_len;
  return static_cast<int>(std::min<int64_t>(expected, divide_up(3 * total, 2 * std::max<int64_t>(problem.batch, 1))));
}

int typical_keys_in_use(const core::Problem& problem) {
  const rules::Band band = typical_band(problem);
  const rules::Range keys = rules::keys_of_any_row(band, {0, band.rows});
  return std::max(keys.hi - keys.lo, 0);
}

double pass_nanoseconds(double bytes) { return kLaunchNanoseconds + (bytes / kMemoryBytesPerNanosecond); }

double even_nanoseconds(const EvenLoad& load, const BlockCosts& costs, const core::Problem& problem, const Gpu& gpu) {
  const Step step(costs.per_step, costs.latency);
  // Under a band, the average tile meets only some of the keys.
  const rules::Band band = typical_band(problem);
  const rules::Range middle = rules::keys_of_row(band, band.rows / 2);
  const double seen = 1.0 * std::max(middle.hi - middle.lo, 1) / std::max(typical_keys_in_use(problem), 1);
  const double mean_work = costs.per_work + (step.crowded * std::ceil(load.steps * seen));
  const double time =
      std::max(costs.per_work + (step.lone * load.steps), mean_work * std::ceil(load.blocks / gpu.multiprocessors));
  const double partial_bytes = load.splits > 1 ? sizeof(float) * elements(problem, Operand::out) * load.splits : 0;
  return costs.latency.waits.start + with_memory_time(time, problem) + (load.is_listed ? kLaunchNanoseconds : 0) +
         (load.splits > 1 || load.is_listed ? combining_nanoseconds(load.splits, partial_bytes) : 0);
}

// The main kernel cannot do so under a softcap, whose derivative its dS includes, or where it may skip a bad sequence.
bool adds_dbias(const Method& method, const core::Problem& problem) {
  constexpr double kCachedBytes = 16 << 20;
  constexpr int kWideBytes = 256;  // Rebuilding the scores of such heads costs more than any accumulator's traffic.
  const core::TensorLayout& dbias = problem[Operand::dbias];
  const bool is_wide = problem.head_dim * size_of(problem.compute_type) >= kWideBytes;
  const double bytes = static_cast<double>(dbias.extent.batch * dbias.extent.head * dbias.extent.row) *
                       padded_dim(problem.kv_len, problem.compute_type) * sizeof(float);
  const double most_bytes =
      is_wide ? std::min<double>(affordable_bytes(problem), Zeroing::kMostElements) : kCachedBytes;
  return method.can_add_dbias && dbias && dbias.extent.row == problem.q_len && dbias.extent.column == problem.kv_len &&
         bytes > 0 && bytes <= most_bytes && !may_have_bad_sequences(problem) &&
         !problem.features.has_any({core::Feature::softcap, core::Feature::deterministic});
}

Choice estimate(const Method& method, DqSum dq_sum, const core::Problem& problem, const Gpu& gpu) {
  return Estimator(method, dq_sum, problem, gpu).best();
}

}  // namespace anyattn::cuda
