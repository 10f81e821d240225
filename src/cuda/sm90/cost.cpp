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

// A kernel ends no sooner than its longest work, than an even share of all work, or than whole rounds of the shortest.
double nanoseconds(const Kernel& kernel, const core::Problem& problem, const Gpu& gpu) {
  constexpr int kSamples = 5;
  const bool keeps_queries = kernel.side == Side::queries;
  const int kept = keeps_queries ? kernel.block_q : kernel.block_kv;
  const int streamed = keeps_queries ? kernel.block_kv : kernel.block_q;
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
    const double time = kernel.costs.per_work + (static_cast<double>(steps.hi - steps.lo) * kernel.costs.per_step);
    mean += time / kSamples;
    longest = std::max(longest, time);
    shortest = std::min(shortest, time);
  }
  const int64_t works = plane_entries(problem, kernel.side) * problem.heads * tile_count(problem, kernel.side, kept);
  return kLaunchNanoseconds + std::max({longest, mean * static_cast<double>(works) / gpu.multiprocessors,
                                        shortest * static_cast<double>(ceil_div(works, gpu.multiprocessors))});
}

double nanoseconds(const Method& method, const core::Problem& problem, const Gpu& gpu) {
  double total = 0;
  for (const Kernel& kernel : method.kernels) total += nanoseconds(kernel, problem, gpu);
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
