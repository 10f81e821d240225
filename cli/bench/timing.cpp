#include "cli/bench/timing.hpp"

#include <algorithm>
#include <functional>
#include <optional>
#include <vector>

#include "cli/stopwatch.hpp"

namespace anyattn::cli {
namespace {

Timing sampled(double budget, const std::function<double()>& sample) {
  std::vector<double> seconds;
  for (const Stopwatch spent; seconds.empty() || spent.seconds() < budget;) seconds.push_back(sample());
  std::ranges::sort(seconds);
  const size_t count = seconds.size();
  return {.median = (seconds[(count - 1) / 2] + seconds[count / 2]) / 2,
          .fastest = seconds.front(),
          .slowest = seconds.back(),
          .samples = count};
}

// A burst holds enough runs to dwarf the cost of starting and stopping.
int repeats_in_a_burst(double seconds_of_one) {
  constexpr double kBurstSeconds = 5e-3;
  constexpr double kMostRepeats = 200;
  return static_cast<int>(std::clamp(kBurstSeconds / seconds_of_one, 1.0, kMostRepeats));
}

// `mean_of(repeats)` runs that many times.
Timing sampled_in_bursts(double budget, const std::function<double(int)>& mean_of) {
  double estimate = mean_of(1);  // This run warms up, and may have loaded code.
  if (estimate < budget) estimate = mean_of(1);
  const int repeats = repeats_in_a_burst(estimate);
  return sampled(budget, [&] { return mean_of(repeats); });
}

// Plan::time repeats one set of operands, so this queues the runs itself and reads the host's clock.
double mean_over_rotation(const Device& device, const ReadyPass& pass, const std::vector<Operands>& rotation,
                          int rounds) {
  const Stopwatch stopwatch;
  for (int round = 0; round < rounds; ++round) {
    for (const Operands& operands : rotation) pass.run(operands);
  }
  device.synchronize();
  return stopwatch.seconds() / static_cast<double>(rounds * rotation.size());
}

// A graphics driver slows the GPU's clock while it idles, as it does during a compilation, and is slow to raise it. So
// this keeps it busy for as long as it has idled, up to a limit.
void wake(const Device& device, const ReadyPass& pass, const Operands& operands, const std::optional<Stopwatch>& idle) {
  constexpr double kMostSeconds = 1;
  if (device.name() == "cpu" || device.name().starts_with("cuda") || device.description().ends_with("software")) return;
  const double seconds = idle ? std::min(idle->seconds(), kMostSeconds) : kMostSeconds;
  int repeats = 1;
  for (const Stopwatch spent; spent.seconds() < seconds;) repeats = repeats_in_a_burst(pass.time(operands, repeats));
}

struct Mirror {
  Buffer device;
  std::vector<std::byte> host;
};

std::vector<Mirror> mirrors_of(const std::vector<Tensor>& tensors) {
  std::vector<Mirror> mirrors;
  mirrors.reserve(tensors.size());
  for (const Tensor& tensor : tensors) mirrors.push_back({tensor.buffer(), tensor.to_bytes()});
  return mirrors;
}

}  // namespace

Timing time_on_device(const Device& device, const ReadyPass& pass, const Fixture& fixture, double budget) {
  const std::vector<Operands> rotation = fixture.rotation();
  thread_local std::optional<Stopwatch> idle;  // It has run since the last timing.
  if (budget > 0) wake(device, pass, rotation.back(), idle);
  const Timing timing = sampled_in_bursts(budget, [&](int repeats) {
    if (rotation.size() == 1 || pass.pass() == Pass::backward) return pass.time(rotation.back(), repeats);
    return mean_over_rotation(device, pass, rotation, 1 + repeats / static_cast<int>(rotation.size()));
  });
  if (budget > 0) idle.emplace();
  return timing;
}

Timing time_with_transfers(const ReadyPass& pass, const Fixture& fixture, double budget) {
  const Operands operands = fixture.operands();
  const std::vector<Mirror> inputs = mirrors_of(fixture.inputs(pass.pass()));
  std::vector<Mirror> outputs = mirrors_of(fixture.outputs(pass.pass()));
  return sampled(budget, [&] {
    const Stopwatch stopwatch;
    for (const auto& [device, host] : inputs) device.upload(host.data(), host.size());
    pass.run(operands);
    for (auto& [device, host] : outputs) device.download(host.data(), host.size());
    return stopwatch.seconds();
  });
}

}  // namespace anyattn::cli
