#pragma once

#include <anyattn/options.hpp>

#include "cli/bench/workloads.hpp"

namespace anyattn::cli {

// This is what a pass has to do at the least. Hidden pairs, and keys that no query sees, do not count.
struct Work {
  double flops;
  double bytes;
};

Work work_of(Pass pass, const Workload& workload, DType dtype, const Options& options);

}  // namespace anyattn::cli
