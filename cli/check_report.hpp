// Prints what `anyattn check` says about its cases and their outcomes.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "cli/console.hpp"
#include "testkit/conformance.hpp"

namespace anyattn::cli {

void print_cases(const std::vector<testkit::Case>& cases, Console& console);

class CheckReport {
 public:
  explicit CheckReport(Console& console) : console_(console) {}

  // Counts the outcome, and prints its faults at once.
  void add(const testkit::Outcome& outcome);
  void print_summary(double seconds);

  // Returns whether something passed, and nothing failed.
  [[nodiscard]] bool succeeded() const { return counts_.passed > 0 && counts_.failed == 0; }

 private:
  struct Counts {
    int64_t passed = 0, failed = 0, skipped = 0, planned = 0;

    void add(testkit::Status status);
    [[nodiscard]] std::string text() const;
    [[nodiscard]] Json json() const;
  };

  struct KernelSummary {
    Counts counts;
    std::map<std::pair<DType, Pass>, testkit::Outcome> worst;
    std::map<std::string, int64_t> skip_reasons;
  };

  Json print_kernel(const std::string& device, const std::string& kernel, const KernelSummary& summary);

  Console& console_;
  Counts counts_;
  std::map<std::pair<std::string, std::string>, KernelSummary> kernels_;  // A key is a device and a kernel.
  std::vector<testkit::Outcome> failures_;
};

}  // namespace anyattn::cli
