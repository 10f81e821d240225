#include "cli/bench/workloads.hpp"

#include <algorithm>
#include <iterator>
#include <string_view>

#include "cli/failure.hpp"
#include "cli/json.hpp"

namespace anyattn::cli {
namespace {

constexpr std::string_view kWorkloadsJson =
#include "workloads.json.inc"
    ;

Workload from_row(const std::string& suite, const Json::Array& fields, const Json::Array& row) {
  Json::Object members;
  for (size_t index = 0; index < fields.size(); ++index) {
    members.emplace_back(std::get<std::string>(fields[index].value()), row.at(index));
  }
  const Json named(std::move(members));
  const auto size = [&](const char* field) { return static_cast<int64_t>(std::get<uint64_t>(named[field].value())); };
  return {.name = std::get<std::string>(named["name"].value()),
          .suite = suite,
          .sizes = {.batch = size("batch"),
                    .heads = size("heads"),
                    .kv_heads = size("kv_heads"),
                    .q_len = size("q_len"),
                    .kv_len = size("kv_len"),
                    .head_dim = size("head_dim"),
                    .value_dim = size("head_dim")},
          .causal = std::get<bool>(named["causal"].value())};
}

std::vector<Workload> standard_workloads() {
  const Json file = Json::parse(kWorkloadsJson);
  const auto& fields = std::get<Json::Array>(file["fields"].value());
  std::vector<Workload> workloads;
  for (const auto& [suite, rows] : std::get<Json::Object>(file.value())) {
    if (suite == "fields") continue;
    for (const Json& row : std::get<Json::Array>(rows.value())) {
      workloads.push_back(from_row(suite, fields, std::get<Json::Array>(row.value())));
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
    if (std::ranges::none_of(all, matches)) refuse("no workload is named ", name, "; there are ", workload_names());
    std::ranges::copy_if(all, std::back_inserter(chosen), matches);
  }
  return chosen;
}

std::string workload_names() {
  std::string names;
  std::string suite;
  for (const Workload& workload : standard_workloads()) {
    names += workload.suite == suite ? ", " : concat(suite.empty() ? "" : "; ", workload.suite, ": ");
    names += workload.name;
    suite = workload.suite;
  }
  return names;
}

}  // namespace anyattn::cli
