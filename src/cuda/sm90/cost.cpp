#include "cuda/sm90/cost.hpp"

#include <algorithm>
#include <limits>

#include "core/rounding.hpp"
#include "cuda/host/binding.hpp"
#include "rules/visibility.h"

namespace anyattn::cuda::sm90 {
namespace {

constexpr double kLaunchNanoseconds = 2000;
constexpr double kMemoryBytesPerNanosecond = 3000;

rules::Band expected_band(const core::Problem& problem) {
  const int rows = problem.expected_q_len;
  const int keys = problem.expected_kv_len;
  return rules::make_band(rows, {0, keys}, problem.q_offset.value_or(keys - rows), problem.window_left,
                          problem.window_right);
}

// A Load sums up the times of some work tiles, in nanoseconds.
struct Load {
  int64_t work_tiles = 0;
  double total = 0;
  double longest = 0;
  double shortest = std::numeric_limits<double>::max();
};

Load with_part(Load load, const Part& part, const core::Problem& problem) {
  constexpr int kSamples = 5;
  const bool holds_queries = part.side == Side::queries;
  const int outer = holds_queries ? part.block_q : part.block_kv;
  const int inner = holds_queries ? part.block_kv : part.block_q;
  const rules::Band band = expected_band(problem);
  const int64_t last_tile = divide_up(holds_queries ? band.rows : band.keys, outer) - 1;
  const int64_t work_tiles = batch_count(problem, part.side) * problem.heads * tile_count(problem, part.side, outer);
  load.work_tiles += work_tiles;
  for (int sample = 0; sample < kSamples; ++sample) {
    const int first =
        static_cast<int>(((2 * last_tile * sample) + kSamples - 1) / (int64_t{2} * (kSamples - 1))) * outer;
    const rules::Range tile{first, first + outer};
    const rules::Range steps = rules::tiles_touching(
        holds_queries ? rules::keys_of_any_row(band, tile) : rules::rows_of_any_key(band, tile), inner);
    const double time = part.costs.per_work + (static_cast<double>(steps.hi - steps.lo) * part.costs.per_step);
    load.total += time * static_cast<double>(work_tiles) / kSamples;
    load.longest = std::max(load.longest, time);
    load.shortest = std::min(load.shortest, time);
  }
  return load;
}

// A load ends no sooner than its longest tile, than an even division of all work, or than whole rounds of the shortest.
double nanoseconds(const Load& load, const Gpu& gpu) {
  return std::max({load.longest, load.total / gpu.multiprocessors,
                   load.shortest * static_cast<double>(divide_up(load.work_tiles, gpu.multiprocessors))});
}

// Where a part's blocks all end together, the next part finds no multiprocessor free before then.
double nanoseconds(const Method& method, const core::Problem& problem, const Gpu& gpu) {
  Load pooled;
  double in_turn = 0;
  for (const Part& part : method.parts) {
    in_turn += nanoseconds(with_part({}, part, problem), gpu);
    pooled = with_part(pooled, part, problem);
  }
  const double total =
      is_banded(problem) || pooled.work_tiles <= gpu.multiprocessors ? nanoseconds(pooled, gpu) : in_turn;
  if (!method.accumulates_dq) return total;
  // The f32 accumulator is zeroed before and read after, and dq is written in a pass of its own.
  constexpr double kBytesPerElement = 4 + 4 + 2;
  return total + kLaunchNanoseconds +
         (static_cast<double>(problem[core::Operand::q].element_count()) * kBytesPerElement /
          kMemoryBytesPerNanosecond);
}

}  // namespace

const Method& cheapest(const Candidates& methods, const core::Problem& problem, const Gpu& gpu) {
  const auto* best = static_cast<const Method*>(methods.front());
  double least = std::numeric_limits<double>::max();
  for (const Instance* candidate : methods) {
    const auto* method = static_cast<const Method*>(candidate);
    if (method->dim != best->dim || method->variant != best->variant) continue;
    if (const double time = nanoseconds(*method, problem, gpu); time < least) {
      best = method;
      least = time;
    }
  }
  return *best;
}

}  // namespace anyattn::cuda::sm90
