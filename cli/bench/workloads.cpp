#include "cli/bench/workloads.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <iterator>
#include <nlohmann/json.hpp>
#include <string_view>

#include "cli/failure.hpp"

namespace anyattn::cli {
namespace {

constexpr std::string_view kWorkloadsJson =
#include "workloads.json.inc"
    ;

std::vector<Workload> standard_workloads() {
  nlohmann::json suites = nlohmann::json::parse(kWorkloadsJson);
  const std::vector<std::string> fields = suites.at("fields");
  suites.erase("fields");
  std::vector<Workload> workloads;
  for (const auto& suite : suites.items()) {
    for (const nlohmann::json& row : suite.value()) {
      const auto field = [&](const char* name) { return row.at(std::ranges::find(fields, name) - fields.begin()); };
      const nlohmann::json options = field("options");
      workloads.push_back({.name = field("name"),
                           .suite = suite.key(),
                           .sizes = {.batch = field("batch"),
                                     .heads = field("heads"),
                                     .kv_heads = field("kv_heads"),
                                     .q_len = field("q_len"),
                                     .kv_len = field("kv_len"),
                                     .head_dim = field("head_dim"),
                                     .value_dim = options.value("dv", field("head_dim").get<int64_t>())},
                           .causal = options.value("causal", false),
                           .has_padding = options.value("padding", false),
                           .has_bias = options.value("bias", false),
                           .is_forward_only = options.value("pass", "") == "forward",
                           .dropout = options.value("dropout", 0.0)});
    }
  }
  return workloads;
}

}  // namespace

std::vector<Workload> named_workloads(const std::vector<std::string>& names) {
  const std::vector<Workload> all = standard_workloads();
  std::vector<Workload> chosen;
  for (const std::string& name : names) {
    const auto matches = [&](const Workload& workload) { return workload.name == name || workload.suite == name; };
    if (std::ranges::none_of(all, matches)) refuse("no workload is named {}; there are {}", name, workload_names());
    std::ranges::copy_if(all, std::back_inserter(chosen), matches);
  }
  return chosen;
}

std::string workload_names() {
  std::string names;
  std::string suite;
  for (const Workload& workload : standard_workloads()) {
    names += workload.suite == suite ? ", " : fmt::format("{}{}: ", suite.empty() ? "" : "; ", workload.suite);
    names += workload.name;
    suite = workload.suite;
  }
  return names;
}

}  // namespace anyattn::cli
