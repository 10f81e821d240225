// The cost model chooses a method, and how to cut the problem for it, by estimating how long each choice would take.
#pragma once

#include <algorithm>
#include <span>

#include "core/problem.hpp"
#include "cuda/host/runtime.hpp"
#include "cuda/method.hpp"

namespace anyattn::cuda {

struct Choice {
  const Method* method;
  Cuts cuts;
  DqSum dq_sum;
  double nanoseconds;
};

// Tells whether the main kernel adds dbias to an f32 accumulator.
bool adds_dbias(const Method& method, const core::Problem& problem);

// Gives the time of a method with the best of its cuts.
Choice estimate(const Method& method, DqSum dq_sum, const core::Problem& problem, const Gpu& gpu);

// The candidates are Methods, and choice_of(method) estimates one. Those over twice as wide as the narrowest are not
// worth the host's time.
template <class ChoiceOf>
Choice cheapest(std::span<const Instance* const> candidates, const ChoiceOf& choice_of) {
  int narrowest = core::kMaxHeadDim;
  for (const Instance* candidate : candidates) {
    if (candidate->variant != Variant::chunked) narrowest = std::min(narrowest, candidate->dim);
  }
  Choice best{};
  for (const Instance* candidate : candidates) {
    if (candidate->dim > 2 * narrowest) continue;
    const Choice choice = choice_of(*static_cast<const Method*>(candidate));
    if (best.method == nullptr || choice.nanoseconds < best.nanoseconds) best = choice;
  }
  return best;
}

// In an EvenLoad of forward, each block takes one work tile, and they all take the same number of steps.
struct EvenLoad {
  double blocks;
  int steps;
  int splits;
  bool is_listed;  // Another kernel first finds the splits from the lengths on the device.
};

// These are the Costs of a kernel whose family works them out for each problem.
struct BlockCosts {
  double per_step, per_work;
  Latency latency;
};

// Gives the time of such a load, with that of listing and combining its splits.
double even_nanoseconds(const EvenLoad& load, const BlockCosts& costs, const core::Problem& problem, const Gpu& gpu);

// Gives the time of one more kernel, which reads and writes so many bytes.
double pass_nanoseconds(double bytes);

// Gives the lengths of a typical sequence, as far as the host can know them.
int typical_length(const core::Problem& problem, Side side);

// Counts the keys of a typical sequence that some query sees.
int typical_keys_in_use(const core::Problem& problem);

}  // namespace anyattn::cuda
