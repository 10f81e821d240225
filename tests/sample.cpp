#include "tests/sample.hpp"

#include <gtest/gtest.h>

#include <iostream>

namespace anyattn::tests {

std::vector<testkit::Case> small_cases(size_t step) {
  constexpr double kMostProducts = 3e7;
  constexpr int kMostHeads = 64;  // Each head is at least one whole tile of work.
  std::vector<testkit::Case> sample;
  size_t count = 0;
  for (testkit::Case& spec : testkit::all_cases()) {
    const testkit::Sizes& sizes = spec.sizes;
    const double heads = 1.0 * sizes.batch * sizes.heads;
    const double products = heads * sizes.q_len * sizes.kv_len * (sizes.head_dim + sizes.value_dim);
    if (spec.large || heads > kMostHeads || products > kMostProducts) continue;
    if (count++ % step == 0) sample.push_back(std::move(spec));
  }
  return sample;
}

std::vector<testkit::Case> mask_cases() {
  // The first rows see the last keys, so that each walk also passes over a whole word.
  const auto mirrored = [](const testkit::Index& at) {
    const auto end = static_cast<int32_t>(2100 - at[2] / 150 * 150);
    return testkit::KeyRange{end - 150, end};
  };
  return {{.name = "mirrored-documents",
           .sizes = {1, 1, 2100},
           .dtype = DType::f16,
           .ranges = testkit::KeyRanges{testkit::kRows, 1, mirrored},
           .planted = true,
           .runs = 1},
          {.name = "every-mask",
           .sizes = {2, 2, 70, 135, 64, 1},
           .dtype = DType::f16,
           .mask = testkit::Mask{},
           .ranges = testkit::KeyRanges{},
           .block_mask = testkit::BlockMask{},
           .relative = testkit::RelativeBias{}}};
}

Tally conformance_of(const Device& device, const std::vector<testkit::Case>& cases, const std::string& kernel) {
  Tally tally;
  testkit::Settings settings;
  settings.devices = {device};
  settings.kernel = kernel;
  settings.on_outcome = [&](const testkit::Outcome& outcome) {
    if (outcome.status == testkit::Status::passed) ++tally.passed;
    if (outcome.status != testkit::Status::failed) return;
    for (const std::string& fault : outcome.messages) tally.faults.push_back(describe(outcome) + ": " + fault);
  };
  testkit::check_cases(cases, settings);
  return tally;
}

void expect_conformance(const Device& device, const std::vector<testkit::Case>& cases) {
  const Tally tally = conformance_of(device, cases);
  std::cout << cases.size() << " cases on " << device.name() << ": " << tally.passed << " runs passed\n";
  for (const std::string& fault : tally.faults) ADD_FAILURE() << fault;
  EXPECT_GT(tally.passed, 0);
}

}  // namespace anyattn::tests
