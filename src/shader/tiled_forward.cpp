#include "shader/tiled_forward.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "core/rounding.hpp"
#include "rules/visibility.h"
#include "shader/split_kv.hpp"

namespace anyattn::shader {
namespace {

using core::Axes;
using core::Feature;
using core::Operand;

constexpr int64_t kMostWaves = 4;           // This bounds the splits' workspace.
constexpr int64_t kLeastKeysToSplit = 256;  // Below this, a second dispatch costs the host what it saves the device.
// The combine takes this many microseconds, and this many more for each byte of partial results in each compute unit.
constexpr double kCombineTime = 3;
constexpr double kPartialByteTime = 1.2e-4;
constexpr double kByteTime = 3.6e-5;  // A compute unit takes this long to read a byte from memory.
// Where k and v have more than this many bytes, a step lasts at least as many microseconds as a load from memory.
constexpr double kCachedBytes = 16 << 20;
constexpr double kMemoryLatency = 1.1;

int64_t row_bytes(const core::TensorLayout& layout) { return layout.extent.column * size_of(layout.dtype); }

bool fits_a_binding(const core::TensorLayout& layout, const drivers::Capabilities& device) {
  int64_t elements = 1;
  for (const core::Axis axis : core::kAxes) elements += (layout.extent.*axis - 1) * std::abs(layout.stride.*axis);
  const int64_t padded = layout.element_count() / std::max<int64_t>(layout.extent.column, 1) * kVec8;
  return !layout || 1.0 * (std::max(elements, layout.element_count()) + padded) * size_of(layout.dtype) <=
                        0.5 * static_cast<double>(device.binding_bytes);
}

// A tile's rows of a mask or a bias cannot be cut among bindings.
bool is_too_tall(const Program& program, const core::Problem& problem, const drivers::Capabilities& device) {
  return std::ranges::any_of(std::array{Operand::mask, Operand::bias}, [&](Operand each) {
    core::TensorLayout tile = problem[each];
    tile.extent = {1, 1, std::min<int64_t>(tile.extent.row, program.block_m), tile.extent.column};
    return !fits_a_binding(tile, device);
  });
}

int64_t partial_vec4s(const core::Problem& problem) { return 1 + round_up(problem.value_dim, kVec8) / kVec4; }

// An Estimate is for one candidate, packed or not.
class Estimate {
 public:
  Estimate(const core::Problem& problem, const drivers::Capabilities& device, const ForwardCandidate& candidate,
           bool packs)
      : problem_(problem), device_(device), candidate_(candidate), units_(compute_units_of(device)) {
    const Program& program = *candidate.program;
    const int packed = packs ? problem.group_size() : 1;
    const int64_t sequences = std::max(problem.batch, 1);
    const int64_t queries = problem[Operand::cu_seqlens_q] ? divide_up(problem.q_len, sequences) : problem.q_len;
    tiles_ = 1.0 * sequences * problem.heads / packed * divide_up(queries * packed, program.block_m) *
             divide_up(problem.value_dim, program.block_d);
    // The band's width changes evenly from the first tile to the last.
    const int64_t tile_queries = std::min<int64_t>(divide_up(program.block_m, packed), problem.expected_q_len);
    keys_ = widest_ = problem.expected_kv_len;
    if (problem.window_left != rules::kUnbounded) {
      keys_ = std::min(keys_, int64_t{problem.window_left} + problem.expected_q_len);
      const int64_t right = problem.window_right == rules::kUnbounded ? keys_ : problem.window_right;
      widest_ = std::min(keys_, problem.window_left + right + tile_queries);
    }
    const int64_t narrowest = problem.window_right == rules::kUnbounded ? keys_ : keys_ - queries + tile_queries;
    mean_width_ = 0.5 * static_cast<double>(widest_ + std::clamp<int64_t>(narrowest, 0, widest_));
    // The tiles that share a KV head find its keys in the cache, after the first has read them.
    const double sharers = 1.0 * problem.group_size() / packed * divide_up(queries * packed, program.block_m);
    const int64_t key_bytes = row_bytes(problem[Operand::k]) + row_bytes(problem[Operand::v]);
    const double reading = kByteTime * program.block_n * static_cast<double>(key_bytes) / std::max(sharers, 1.0);
    step_time_ = std::max(candidate.step_time, reading);
    const bool is_cached = 1.0 * sequences * problem.kv_heads * mean_keys(problem) * key_bytes <= kCachedBytes;
    lone_time_ = std::max({candidate.lone_time, step_time_, is_cached ? 0 : kMemoryLatency});
  }

  [[nodiscard]] int64_t most_splits() const {
    if (problem_.has(Feature::batch_invariant) || keys_ < kLeastKeysToSplit) return 1;
    const double filling = kMostWaves * units_ * candidate_.resident / std::max(tiles_, 1.0);
    const double fitting = 0.5 * static_cast<double>(device_.binding_bytes) / std::max(bytes_of_a_split(), 1.0);
    const auto longest = static_cast<double>(std::min(divide_up(keys_, candidate_.program->block_n), kMostSplits));
    return static_cast<int64_t>(std::max(std::min({filling, fitting, longest}), 1.0));
  }

  // Gives the next count that is worth trying, or 0. It is the most with which no compute unit gets a further group.
  [[nodiscard]] int64_t splits_after(int64_t splits) const {
    const int64_t most = most_splits();
    if (splits >= most) return 0;
    const double per_split = std::max(tiles_, 1.0) / units_;
    const double busiest = std::ceil(static_cast<double>(splits + 1) * per_split);
    return std::clamp(static_cast<int64_t>(busiest / per_split), splits + 1, most);
  }

  // A sequence that is far longer than the others must not hold them up, if the call has little else to do.
  [[nodiscard]] int64_t splits_for_uneven_keys() const {
    const bool is_step = problem_.may_have_uneven_keys() && problem_.expected_q_len <= kMostDecodeQueries;
    return is_step ? std::min(divide_up(keys_, kLongestSplit), most_splits()) : 1;
  }

  [[nodiscard]] double time(int64_t splits) const {
    const int block_n = candidate_.program->block_n;
    const int64_t split_keys = round_up(divide_up(keys_, splits), block_n);
    const double longest = divide_up(std::min(split_keys, widest_), block_n);
    const double evenness = mean_width_ / static_cast<double>(std::max<int64_t>(widest_, 1));
    const double mean = longest * evenness;
    // Groups of equal length go in waves, whereas short ones fill the gaps between long ones.
    const double groups = tiles_ * static_cast<double>(splits) / units_;
    const double busiest = std::ceil(groups);
    const double waves = std::ceil(groups / candidate_.resident);
    const bool is_even = evenness > 0.75 && device_.compute_units != 0;  // Waves on guessed units would mislead.
    const double busy =
        (is_even ? busiest : groups) * (mean * step_time_ + candidate_.extra_steps * candidate_.step_time);
    const double waiting =
        (is_even ? waves : 1) * (longest * lone_time_ + candidate_.extra_steps * candidate_.lone_time);
    const double combine = kCombineTime + kPartialByteTime * bytes_of_a_split() * static_cast<double>(splits) / units_;
    return std::max(busy, waiting) + (splits > 1 ? combine : 0);
  }

 private:
  [[nodiscard]] double bytes_of_a_split() const {
    const Axes& extent = problem_[Operand::out].extent;
    return 1.0 * extent.batch * extent.head * extent.row * partial_vec4s(problem_) * kVec4 * kWordBytes;
  }

  const core::Problem& problem_;
  const drivers::Capabilities& device_;
  const ForwardCandidate& candidate_;
  double units_;
  double tiles_;
  int64_t keys_;    // These are the keys that some row sees, which the splits divide.
  int64_t widest_;  // A tile sees at most this many.
  double mean_width_;
  double step_time_;
  double lone_time_;
};

}  // namespace

// The rows of a packed tile take the scores' modifiers and masks of its first head, and cannot be cut among bindings.
bool may_pack(const core::Problem& problem, const drivers::Capabilities& device) {
  using enum Operand;
  const auto is_shared = [&](Operand each) { return problem[each].stride.head == 0; };
  const auto fits = [&](Operand each) { return fits_a_binding(problem[each], device); };
  return problem.group_size() > 1 && int64_t{problem.q_len} * problem.group_size() < rules::kPositionLimit &&
         !problem.features.has_any(
             {Feature::batch_invariant, Feature::alibi, Feature::dropout, Feature::relative_bias}) &&
         std::ranges::all_of(std::array{mask, bias, key_ranges, block_mask}, is_shared) &&
         std::ranges::all_of(std::array{q, out, mask, bias}, fits);
}

ForwardChoice fastest_forward(const core::Problem& problem, const drivers::Capabilities& device,
                              std::span<const ForwardCandidate> candidates) {
  constexpr double kWorthwhile = 0.97;  // Of choices that are nearly as fast, the earliest is the simplest.
  ForwardChoice best{candidates.front().program};
  double least = std::numeric_limits<double>::infinity();
  for (const ForwardCandidate& candidate : candidates) {
    for (const bool packs : {false, true}) {
      if (packs && !may_pack(problem, device)) continue;
      // Where a shorter tile holds all the rows, a taller one only wastes work.
      const int64_t rows = int64_t{problem.expected_q_len} * (packs ? problem.group_size() : 1);
      const auto is_tighter = [&](const ForwardCandidate& other) {
        return other.program->block_m < candidate.program->block_m &&
               (rows <= other.program->block_m || is_too_tall(*candidate.program, problem, device));
      };
      if (std::ranges::any_of(candidates, is_tighter)) continue;
      const Estimate estimate(problem, device, candidate, packs);
      for (int64_t splits = 1; splits != 0; splits = estimate.splits_after(splits)) {
        const double time = estimate.time(splits);
        if (time >= kWorthwhile * least) continue;
        least = time;
        best = {candidate.program, packs, static_cast<int>(splits),
                static_cast<int>(std::max(splits, estimate.splits_for_uneven_keys()))};
      }
    }
  }
  return best;
}

Schedule plan_tiled_forward(const core::Problem& problem, const drivers::Capabilities& device,
                            const ProgramTraits& traits, const ForwardChoice& choice) {
  const Program& program = *choice.program;
  Planner planner(problem, device, traits);
  const Tensor lse = planner.result(Operand::lse, Tiled::rows);
  const Tensor out = planner.result(Operand::out, Tiled::rows);
  Job job = planner.forward_job(program, lse, out, choice.packs ? problem.group_size() : 1);
  if (!choice.packs) planner.add_order(job, Tiled::rows, program);
  if (choice.most_splits == 1) {
    planner.add(job);
    return planner.finish(program);
  }
  job.params.decode = {.filling_splits = choice.filling_splits,
                       .most_splits = choice.most_splits,
                       .longest_split = static_cast<int>(kLongestSplit),
                       .partial_vec4s = static_cast<int>(1 + out.layout.extent.column / kVec4),
                       .combine_lanes = combine_lanes(choice.most_splits),
                       .column_runs = static_cast<int>(job.grid.column),
                       .split_unit = program.block_n};
  const Tensor partials = take_partials(planner, job.params.decode, out.layout.extent);
  job.pipeline.constants[kSplits] = traits.is_portable ? 0 : 1;  // The portable programs ask as they run.
  job.grid.column *= choice.most_splits;
  job.work_per_item /= choice.most_splits;
  job.uses[BIND_LSE] = {};
  job.uses[BIND_RESULT].tensor = partials;
  planner.add(job);
  planner.add(combine_job(problem, planner, job.params.decode, partials, lse, out));
  return planner.finish(program);
}

}  // namespace anyattn::shader
