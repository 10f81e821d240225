#include "cli/check_report.hpp"

#include <algorithm>
#include <vector>

#include "cli/flag.hpp"
#include "cli/text.hpp"

namespace anyattn::cli {

using testkit::Outcome;
using testkit::Status;

void CheckReport::Counts::add(Status status) {
  switch (status) {
    case Status::passed: ++passed; break;
    case Status::failed: ++failed; break;
    case Status::skipped: ++skipped; break;
    case Status::planned: ++planned; break;
  }
}

std::string CheckReport::Counts::text() const {
  return concat(passed, " passed, ", failed, " failed, ", skipped, " skipped",
                planned == 0 ? "" : concat(", ", planned, " only planned"));
}

Json::Object CheckReport::Counts::json() const {
  return {{"passed", passed}, {"failed", failed}, {"skipped", skipped}, {"planned", planned}};
}

void CheckReport::add(const Outcome& outcome) {
  counts_.add(outcome.status);
  if (outcome.status == Status::failed) {
    for (const std::string& fault : outcome.messages) console_.line(concat("FAIL ", describe(outcome), ": ", fault));
    failures_.emplace_back(Json::Object{{"case", outcome.spec->name},
                                        {"description", describe(*outcome.spec)},
                                        {"device", outcome.device},
                                        {"kernel", outcome.kernel},
                                        {"pass", name_of(outcome.pass)},
                                        {"block_q", outcome.block_q},
                                        {"block_kv", outcome.block_kv},
                                        {"faults", outcome.messages}});
  }
  if (outcome.kernel.empty() && outcome.status == Status::failed) return;
  KernelSummary& summary = kernels_[{outcome.device, outcome.kernel}];
  summary.counts.add(outcome.status);
  if (outcome.status == Status::skipped) ++summary.skip_reasons[outcome.messages.front()];
  if (outcome.worst_share == 0) return;
  Outcome& worst = summary.worst[{outcome.spec->dtype, outcome.pass}];
  if (outcome.worst_share > worst.worst_share) worst = outcome;
}

Json CheckReport::print_kernel(const std::string& device, const std::string& kernel, const KernelSummary& summary) {
  console_.line(concat(device, " ", kernel, ": ", summary.counts.text()));
  Json::Array worst_errors;
  for (const auto& [key, worst] : summary.worst) {
    console_.line(concat("  ", name_of(key.first), " ", name_of(key.second), ": worst error ",
                         worst.worst_share < 1000 ? fixed(worst.worst_share, 2) : scientific(worst.worst_share),
                         " of its allowance, in ", worst.worst_result, " of ", worst.spec->name));
    worst_errors.emplace_back(Json::Object{{"dtype", name_of(key.first)},
                                           {"pass", name_of(key.second)},
                                           {"share_of_allowance", worst.worst_share},
                                           {"result", worst.worst_result},
                                           {"case", worst.spec->name}});
  }

  // Reasons name each mix of missing options, so there can be hundreds.
  constexpr size_t kReasonsShown = 5;
  std::vector<std::pair<std::string, int64_t>> reasons(summary.skip_reasons.begin(), summary.skip_reasons.end());
  std::ranges::stable_sort(reasons, [](const auto& left, const auto& right) { return left.second > right.second; });
  Json::Array skips;
  for (const auto& [reason, count] : reasons) {
    if (skips.size() < kReasonsShown) console_.line(concat("  skipped ", count, ": ", reason));
    skips.emplace_back(Json::Object{{"reason", reason}, {"count", count}});
  }
  if (skips.size() > kReasonsShown) console_.line(concat("  --json lists all ", skips.size(), " reasons for skipping"));

  Json::Object result = summary.counts.json();
  result.insert(result.begin(), {{"device", device}, {"kernel", kernel}});
  result.insert(result.end(), {{"worst_errors", worst_errors}, {"skips", skips}});
  return result;
}

void CheckReport::print_summary(double seconds) {
  Json::Array kernels;
  for (const auto& [key, summary] : kernels_) kernels.push_back(print_kernel(key.first, key.second, summary));
  console_.line(concat("total: ", counts_.text(), ", in ", duration_text(seconds)));
  if (counts_.passed + counts_.failed == 0) console_.notice("nothing was checked");
  Json::Object result = counts_.json();
  result.insert(result.begin(), {"ok", succeeded()});
  result.insert(result.end(), {{"seconds", seconds}, {"kernels", kernels}, {"failures", failures_}});
  console_.document(result);
}

}  // namespace anyattn::cli
