#include "cli/check_report.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "cli/text.hpp"

namespace anyattn::cli {

using testkit::Outcome;
using testkit::Status;

void print_cases(const std::vector<testkit::Case>& cases, Console& console) {
  Json listed = Json::array();
  for (const testkit::Case& spec : cases) {
    console.line(fmt::format("{} ({})", spec.name, describe(spec)));
    listed.push_back({{"name", spec.name}, {"description", describe(spec)}, {"large", spec.large}});
  }
  console.document({{"cases", listed}});
}

void CheckReport::Counts::add(Status status) {
  switch (status) {
    case Status::passed: ++passed; break;
    case Status::failed: ++failed; break;
    case Status::skipped: ++skipped; break;
    case Status::planned: ++planned; break;
  }
}

std::string CheckReport::Counts::text() const {
  return fmt::format("{} passed, {} failed, {} skipped{}", passed, failed, skipped,
                     planned == 0 ? "" : fmt::format(", {} only planned", planned));
}

Json CheckReport::Counts::json() const {
  return {{"passed", passed}, {"failed", failed}, {"skipped", skipped}, {"planned", planned}};
}

void CheckReport::add(const Outcome& outcome) {
  counts_.add(outcome.status);
  if (outcome.status == Status::failed) {
    for (const std::string& fault : outcome.messages)
      console_.line(fmt::format("FAIL {}: {}", describe(outcome), fault));
    failures_.push_back(outcome);
  }
  if (outcome.kernel.empty() && outcome.status == Status::failed) return;
  KernelSummary& summary = kernels_[{outcome.device, outcome.kernel}];
  summary.counts.add(outcome.status);
  if (outcome.status == Status::skipped) ++summary.skip_reasons[outcome.messages.front()];
  if (outcome.worst_ratio == 0) return;
  Outcome& worst = summary.worst[{outcome.spec->dtype, outcome.pass}];
  if (outcome.worst_ratio > worst.worst_ratio) worst = outcome;
}

Json CheckReport::print_kernel(const std::string& device, const std::string& kernel, const KernelSummary& summary) {
  console_.line(fmt::format("{} {}: {}", device, kernel, summary.counts.text()));
  Json worst_errors = Json::array();
  for (const auto& [key, worst] : summary.worst) {
    const std::string ratio =
        worst.worst_ratio < 1000 ? fmt::format("{:.2f}", worst.worst_ratio) : fmt::format("{:.1e}", worst.worst_ratio);
    console_.line(fmt::format("  {} {}: worst error {} of its allowance, in {} of {}", name_of(key.first),
                              name_of(key.second), ratio, worst.worst_result, worst.spec->name));
    worst_errors.push_back({{"dtype", name_of(key.first)},
                            {"pass", name_of(key.second)},
                            {"share_of_allowance", worst.worst_ratio},
                            {"result", worst.worst_result},
                            {"case", worst.spec->name}});
  }

  // Reasons name each mix of missing options, so there can be hundreds.
  constexpr size_t kReasonsShown = 5;
  std::vector<std::pair<std::string, int64_t>> reasons(summary.skip_reasons.begin(), summary.skip_reasons.end());
  std::ranges::stable_sort(reasons, [](const auto& left, const auto& right) { return left.second > right.second; });
  Json skips = Json::array();
  for (const auto& [reason, count] : reasons) {
    if (skips.size() < kReasonsShown) console_.line(fmt::format("  skipped {}: {}", count, reason));
    skips.push_back({{"reason", reason}, {"count", count}});
  }
  if (skips.size() > kReasonsShown)
    console_.line(fmt::format("  --json lists all {} reasons for skipping", skips.size()));

  Json result = {{"device", device}, {"kernel", kernel}};
  result.update(summary.counts.json());
  result.update({{"worst_errors", worst_errors}, {"skips", skips}});
  return result;
}

void CheckReport::print_summary(double seconds) {
  Json kernels = Json::array();
  for (const auto& [key, summary] : kernels_) kernels.push_back(print_kernel(key.first, key.second, summary));
  console_.line(fmt::format("total: {}, in {}", counts_.text(), duration_text(seconds)));
  if (counts_.passed + counts_.failed == 0) console_.notice("nothing was checked");
  Json failures = Json::array();
  for (const Outcome& outcome : failures_) {
    failures.push_back({{"case", outcome.spec->name},
                        {"description", describe(*outcome.spec)},
                        {"device", outcome.device},
                        {"kernel", outcome.kernel},
                        {"pass", name_of(outcome.pass)},
                        {"block_q", outcome.block_q},
                        {"block_kv", outcome.block_kv},
                        {"faults", outcome.messages}});
  }
  Json result = {{"ok", succeeded()}};
  result.update(counts_.json());
  result.update({{"seconds", seconds}, {"kernels", kernels}, {"failures", failures}});
  console_.document(result);
}

}  // namespace anyattn::cli
