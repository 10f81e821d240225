// Runs the case list on every device and kernel. `anyattn check` runs the same, and can pick cases.
#include "testkit/conformance.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <map>

namespace anyattn::testkit {
namespace {

void expect_conformance(const std::string& backend_name) {
  const std::vector<Backend> all = backends();
  const auto backend = std::ranges::find(all, backend_name, &Backend::name);
  ASSERT_NE(backend, all.end());
  if (backend->devices.empty()) GTEST_SKIP() << backend->unavailable_reason;

  Settings settings;
  for (const std::string& name : backend->devices) settings.devices.push_back(Device::open(name));
  std::map<std::string, int> passes;
  settings.on_outcome = [&](const Outcome& outcome) {
    if (outcome.status == Status::passed) ++passes[outcome.device + outcome.kernel];
    if (outcome.status != Status::failed) return;
    for (const std::string& fault : outcome.messages) ADD_FAILURE() << describe(outcome) << ": " << fault;
  };
  check_cases(all_cases(), settings);
  for (const Device& device : settings.devices) {
    for (const std::string& kernel : device.kernels()) {
      EXPECT_GT(passes[device.name() + kernel], 0) << "no case passed on " << kernel;
    }
  }
}

TEST(Conformance, cpu) { expect_conformance("cpu"); }
TEST(Conformance, cuda) { expect_conformance("cuda"); }

}  // namespace
}  // namespace anyattn::testkit
