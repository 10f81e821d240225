// Checks every Nth small conformance case on the CPU, for emulators, which are too slow for the whole list. It needs no
// library that would have to be cross-compiled. Usage: conformance_sample N KERNEL...; the CPU must have just those.
#include <algorithm>
#include <iostream>
#include <string>
#include <vector>

#include "testkit/conformance.hpp"

int main(int count, char** arguments) {
  namespace testkit = anyattn::testkit;
  testkit::Settings settings;
  settings.devices = {anyattn::Device::open("cpu")};
  if (count < 3 || settings.devices[0].kernels() != std::vector<std::string>(arguments + 2, arguments + count)) {
    std::cerr << "Give N and then the CPU's kernels, of which the first is " << settings.devices[0].kernels()[0]
              << '\n';
    return 2;
  }

  std::vector<testkit::Case> cases = testkit::all_cases();
  std::erase_if(cases, [](const testkit::Case& spec) {
    const testkit::Sizes& sizes = spec.sizes;
    return 1.0 * sizes.batch * sizes.heads * sizes.q_len * sizes.kv_len * (sizes.head_dim + sizes.value_dim) > 4e6;
  });
  const int step = std::max(std::stoi(arguments[1]), 1);
  std::vector<testkit::Case> sample;
  for (size_t index = 0; index < cases.size(); index += step) sample.push_back(std::move(cases[index]));

  int passed = 0;
  int failed = 0;
  settings.on_outcome = [&](const testkit::Outcome& outcome) {
    if (outcome.status == testkit::Status::passed) ++passed;
    if (outcome.status != testkit::Status::failed) return;
    ++failed;
    for (const std::string& fault : outcome.messages) std::cout << describe(outcome) << ": " << fault << '\n';
  };
  testkit::check_cases(sample, settings);
  std::cout << sample.size() << " cases: " << passed << " runs passed, " << failed << " failed\n";
  return failed == 0 && passed > 0 ? 0 : 1;
}
