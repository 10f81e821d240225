// What `anyattn check` says about its outcomes.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <utility>

#include "cli/console.hpp"
#include "testkit/conformance.hpp"

namespace anyattn::cli {

class CheckReport {
 public:
  explicit CheckReport(Console& console) : console_(console) {}

  // Prints its faults at once.
  void add(const testkit::Outcome& outcome);
  void print_summary(double seconds);

  // Something passed, and nothing failed.
  [[nodiscard]] bool succeeded() const { return counts_.passed > 0 && counts_.failed == 0; }

 private:
  struct Counts {
    int64_t passed = 0, failed = 0, skipped = 0, planned = 0;

    void add(testkit::Status status);
    [[nodiscard]] std::string text() const;
    [[nodiscard]] Json::Object json() const;
  };

  struct KernelSummary {
    Counts counts;
    std::map<std::pair<DType, Pass>, testkit::Outcome> worst;
    std::map<std::string, int64_t> skip_reasons;
  };

  Json print_kernel(const std::string& device, const std::string& kernel, const KernelSummary& summary);

  Console& console_;
  Counts counts_;
  std::map<std::pair<std::string, std::string>, KernelSummary> kernels_;  // by device and kernel
  Json::Array failures_;
};

}  // namespace anyattn::cli
