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

constexpr std::string_view kServingJson =
#include "serving.json.inc"
    ;

// In a list of lengths, the last serves the remaining sequences.
void read_serving_options(const nlohmann::json& options, Workload& workload) {
  const auto lengths = [&](const char* name) {
    std::vector<int32_t> listed = options.value(name, std::vector<int32_t>());
    if (!listed.empty()) listed.resize(workload.sizes.batch, listed.back());
    return listed;
  };
  workload.q_lengths = lengths("q_lengths");
  workload.kv_lengths = lengths("kv_lengths");
  if (options.contains("page_size")) workload.page_size = options.at("page_size").get<int32_t>();
  if (options.contains("top_k")) workload.top_k = options.at("top_k").get<int32_t>();
  workload.formats.k = workload.formats.v = quantised_encoding(options.value("format", ""));
  if (options.value("fp8", false)) workload.formats = {DType::e4m3, DType::e4m3, DType::e4m3};
  workload.is_latent = options.value("latent", false);
  workload.is_bshd = options.value("layout", "") == "bshd";
  workload.is_batch_invariant = options.value("batch_invariant", false);
}

void add_workloads(std::string_view text, std::vector<Workload>& workloads) {
  nlohmann::json suites = nlohmann::json::parse(text);
  const std::vector<std::string> fields = suites.at("fields");
  suites.erase("fields");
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
      read_serving_options(options, workloads.back());
    }
  }
}

std::vector<Workload> standard_workloads() {
  std::vector<Workload> workloads;
  for (const std::string_view text : {kWorkloadsJson, kServingJson}) add_workloads(text, workloads);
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
