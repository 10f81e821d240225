#include "testkit/harness/block_sizes.hpp"

#include <fmt/format.h>

#include <anyattn/plan.hpp>
#include <set>
#include <sstream>
#include <string>
#include <utility>

namespace anyattn::testkit {
namespace {

constexpr int32_t kImplausibleSize = 99991;

std::string refusal_of(const Device& device, Pass pass, const Options& options, const Operands& operands) {
  try {
    const Plan plan(device, pass, options, operands);
  } catch (const Error& error) {
    return error.what();
  }
  return "no refusal";
}

// Reads the sizes from a refusal that ends as "... of 99991; it has 16, 32 and 64" does.
std::vector<int32_t> listed_sizes(const std::string& refusal) {
  const std::string lead = fmt::format("{}; it has ", kImplausibleSize);
  const size_t found = refusal.find(lead);
  std::istringstream words(found == std::string::npos ? "" : refusal.substr(found + lead.size()));
  std::vector<int32_t> sizes;
  for (std::string word; words >> word;) {
    if (int32_t size = 0; std::istringstream(word) >> size) sizes.push_back(size);
  }
  if (sizes.empty()) throw Error(ANYATTN_INTERNAL_ERROR, "a block size must be refused with a list, not: " + refusal);
  return sizes;
}

}  // namespace

std::vector<Options> with_every_block_size(const Device& device, Pass pass, const Options& options,
                                           const Operands& operands) {
  std::vector<Options> variants;
  std::set<std::pair<int, int>> seen;
  const auto add = [&](const Options& variant) {
    const Plan plan(device, pass, variant, operands);
    if (seen.emplace(plan.block_q(), plan.block_kv()).second) variants.push_back(variant);
  };
  add(options);
  for (const auto block : {&Options::block_q, &Options::block_kv}) {
    if (options.*block != 0) continue;
    Options variant = options;
    variant.*block = kImplausibleSize;
    for (const int32_t size : listed_sizes(refusal_of(device, pass, variant, operands))) {
      variant.*block = size;
      add(variant);
    }
  }
  return variants;
}

}  // namespace anyattn::testkit
