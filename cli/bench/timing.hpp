#pragma once

#include <anyattn/device.hpp>
#include <cstddef>

#include "cli/bench/fixture.hpp"
#include "cli/ready_pass.hpp"

namespace anyattn::cli {

// The times are in seconds per run.
struct Timing {
  double median = 0, fastest = 0, slowest = 0;
  size_t samples = 0;
};

// Each takes samples for `budget` seconds, and at least one.
Timing time_on_device(const Device& device, const ReadyPass& pass, const Fixture& fixture, double budget);

// Copies the inputs from ordinary host memory, runs, and copies the outputs back.
Timing time_with_transfers(const ReadyPass& pass, const Fixture& fixture, double budget);

}  // namespace anyattn::cli
