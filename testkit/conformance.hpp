// Runs cases on every kernel of some devices. docs/conformance.md says what is checked.
#pragma once

#include <anyattn/device.hpp>
#include <anyattn/options.hpp>
#include <anyattn/plan.hpp>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "testkit/case.hpp"

namespace anyattn::testkit {

enum class Status : uint8_t { passed, failed, skipped, planned };

// An outcome is the result of one pass of one case, on one kernel with one pair of block sizes.
struct Outcome {
  const Case* spec = nullptr;
  std::string device;
  std::string kernel;  // It is "merge" or "append_kv" for those calls, and empty where no kernel takes the case.
  Pass pass = Pass::forward;
  int block_q = 0;
  int block_kv = 0;

  Status status = Status::passed;
  std::vector<std::string> messages;  // These are the faults, or the reason for a skip.
  double worst_ratio = 0;             // This is the largest ratio of an error to its allowance.
  std::string worst_result;
  double largest_error = 0;

  void fail(std::string fault) {
    status = Status::failed;
    messages.push_back(std::move(fault));
  }

  void skip(std::string reason) {
    status = Status::skipped;
    messages = {std::move(reason)};
  }
};

// Returns "name (sizes and options) device kernel pass blocks".
std::string describe(const Outcome& outcome);

struct Settings {
  std::vector<Device> devices;
  std::string kernel;             // If it is empty, each kernel runs in turn.
  std::optional<Device> against;  // Its results replace the reference's values, with twice the allowance.
  bool full = false;              // The large cases run too.

  // These two are called from any thread, but one call at a time.
  std::function<void(const Outcome&)> on_start;  // It is called just before the device runs.
  std::function<void(const Outcome&)> on_outcome;

  // Stands in for Plan::run, so that a test can plant a fault.
  std::function<void(const Outcome&, const Options&, const Operands&)> substitute;

  void launch(const Plan& plan, const Outcome& outcome, const Options& options, const Operands& operands,
              const Launch& where) const {
    if (substitute) {
      substitute(outcome, options, operands);
    } else {
      plan.run(operands, where);
    }
  }
};

// Throws the library's refusal of an attention case that breaks one of its rules.
void require_valid(const Case& spec);

// Cases are prepared and judged in parallel, so outcomes come only roughly in order. A device runs one at a time, and
// none after an error from which it does not recover.
void check_cases(std::span<const Case> cases, const Settings& settings);

}  // namespace anyattn::testkit
