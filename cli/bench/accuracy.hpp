#pragma once

#include <anyattn/options.hpp>

#include "cli/bench/fixture.hpp"

namespace anyattn::cli {

struct Accuracy {
  double largest_error = 0;
  double worst_ratio = 0;  // This is the largest ratio of an element's error to its allowance.
  int64_t checked = 0;
  int64_t wrong = 0;
};

// Compares what the pass left in the fixture with the f64 reference, on rows of one KV head and its query heads.
Accuracy sampled_accuracy(Pass pass, const Fixture& fixture, const Workload& workload, const Options& options);

}  // namespace anyattn::cli
