#pragma once

#include <anyattn/device.hpp>
#include <anyattn/options.hpp>
#include <anyattn/plan.hpp>
#include <span>

#include "cli/bench/workloads.hpp"

namespace anyattn::cli {

struct PlannedRow {
  Workload workload;
  DType dtype;
  Pass pass;
  Options options;
};

// Has a Vulkan GPU compile the rows' pipelines on all cores, which one after another take seconds each. It leaves out
// the rows that have a cache, lists of keys or a sparse mask, and those that the library refuses.
void precompile(const Device& device, std::span<const PlannedRow> rows);

}  // namespace anyattn::cli
