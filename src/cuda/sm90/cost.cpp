#include "cuda/sm90/cost.hpp"

#include <algorithm>
#include <limits>

#include "cuda/host/binding.hpp"
#include "cuda/sm90/instances.hpp"
#include "rules/visibility.h"

namespace anyattn::cuda::sm90 {
namespace {

constexpr double kLaunchNanoseconds = 2000;
constexpr double kMemoryBytesPerNanosecond = 3000;

rules::Band expected_band(const core::Problem& problem) {
  const int rows = problem.expected_q_len;
  const int keys = problem.expected_kv_len;
  return rules::make_band(rows, keys, problem.q_offset.value_or(keys - rows), problem.window_left,
                          problem.window_right);
}

int kept_by(const Part& part) { return part.side == Side::queries ? part.block_q : part.block_kv; }

int64_t works_of(const Part& part, const core::Problem& problem) {
  return plane_entries(problem, part.side) * problem.heads * tile_count(problem, part.side, kept_by(part));
}

// A part ends no sooner than its longest work, than an even share of all work, or than whole rounds of the shortest.
double nanoseconds(const Part& part, const core::Problem& problem, const Gpu& gpu) {
  constexpr int kSamples = 5;
  const bool keeps_queries = part.side == Side::queries;
  const int kept = kept_by(part);
  const int streamed = keeps_queries ? part.block_kv : part.block_q;
  const rules::Band band = expected_band(problem);
  const int64_t last_tile = ceil_div(keeps_queries ? band.rows : band.keys, kept) - 1;
  double mean = 0;
  double longest = 0;
  double shortest = std::numeric_limits<double>::max();
  for (int sample = 0; sample < kSamples; ++sample) {
    const int first =
        static_cast<int>(((2 * last_tile * sample) + kSamples - 1) / (int64_t{2} * (kSamples - 1))) * kept;
    const rules::Range tile{first, first + kept};
    const rules::Range steps = rules::tiles_touching(
        keeps_queries ? rules::keys_of_any_row(band, tile) : rules::rows_of_any_key(band, tile), streamed);
    const double time = part.costs.per_work + (static_cast<double>(steps.hi - steps.lo) * part.costs.per_step);
    mean += time / kSamples;
    longest = std::max(longest, time);
    shortest = std::min(shortest, time);
  }
  const int64_t works = works_of(part, problem);
  return std::max({longest, mean * static_cast<double>(works) / gpu.multiprocessors,
                   shortest * static_cast<double>(ceil_div(works, gpu.multiprocessors))});
}

double nanoseconds(const Method& method, const core::Problem& problem, const Gpu& gpu) {
  int64_t works = 0;
  for (const Part& part : method.parts) works += works_of(part, problem);
  double total = 0;
  for (const Part& part : method.parts) {
    const double own = nanoseconds(part, problem, gpu);
    total = works <= gpu.multiprocessors ? std::max(total, own) : total + own;
  }
  if (!method.adds_dq) return total;
  // The f32 sums are zeroed before and read after, and dq is written in a pass of its own.
  constexpr double kBytesPerElement = 4 + 4 + 2;
  return total + kLaunchNanoseconds +
         (static_cast<double>(problem[core::Operand::q].element_count()) * kBytesPerElement /
          kMemoryBytesPerNanosecond);
}

}  // namespace

size_t cheapest(std::span<const Instance* const> methods, const core::Problem& problem, const Gpu& gpu) {
  size_t best = 0;
  double least = std::numeric_limits<double>::max();
  for (size_t index = 0; index < methods.size(); ++index) {
    const auto& method = static_cast<const Method&>(*methods[index]);
    if (method.dim != methods[0]->dim || method.variant != methods[0]->variant) continue;
    if (const double time = nanoseconds(method, problem, gpu); time < least) {
      best = index;
      least = time;
    }
  }
  return best;
}

}  // namespace anyattn::cuda::sm90
