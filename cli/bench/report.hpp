#pragma once

#include <anyattn/device.hpp>
#include <optional>
#include <string>
#include <vector>

#include "cli/bench/accuracy.hpp"
#include "cli/bench/timing.hpp"
#include "cli/bench/work.hpp"
#include "cli/bench/workloads.hpp"
#include "cli/console.hpp"
#include "cli/failure.hpp"

namespace anyattn::cli {

// A subject is what one row of the results is about.
struct Subject {
  Workload workload;
  DType dtype;
  Pass pass;
};

struct Measurement {
  Work work{};
  Timing on_device;
  std::optional<Timing> with_transfers;
  std::optional<double> forward_seconds;  // Only the measurement of a backward pass has it.
  std::optional<Accuracy> accuracy;
};

// Prints each row as it comes, and the JSON document at the end.
class BenchReport {
 public:
  BenchReport(Console& console, const Device& device);
  ~BenchReport();  // It is defined where Json is a complete type.

  void add(const Subject& subject, const ReadyPass& pass, const Measurement& measurement);
  void add_skipped(const Subject& subject, const std::string& reason);
  Exit finish();

 private:
  [[nodiscard]] std::optional<double> share_of_peak(const Subject& subject, const Measurement& measurement);

  Console& console_;
  Device device_;
  Table table_;
  std::vector<Json> results_, skipped_;
  std::optional<double> peak_flops_, peak_bytes_per_second_;
  size_t wrong_rows_ = 0;
};

}  // namespace anyattn::cli
