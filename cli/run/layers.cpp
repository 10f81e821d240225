#include "cli/run/layers.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <map>
#include <set>

#include "cli/failure.hpp"

namespace anyattn::cli {
namespace {

size_t shared_start(const Words& left, const Words& right) {
  return std::ranges::mismatch(left, right).in1 - left.begin();
}

}  // namespace

Layer::Layer(const std::vector<const Entry*>& members, const std::string& wanted) {
  std::map<Words, std::set<const Role*>> layers;
  for (const Entry* member : members) {
    if (is_required(member->name.role)) layers[member->name.prefix].insert(member->name.role);
  }

  // The candidates are the layers that match `wanted` and hold the most of q, k and v.
  const Words wanted_words = words_of(wanted);
  std::vector<Words> candidates;
  size_t most = 0;
  for (const auto& [prefix, roles] : layers) {
    if (!wanted_words.empty() && std::ranges::search(prefix, wanted_words).empty()) continue;
    if (roles.size() > most) candidates.clear();
    most = std::max(most, roles.size());
    if (roles.size() == most) candidates.push_back(prefix);
  }
  if (candidates.empty() && !wanted.empty()) refuse("--prefix is {}, but no q, k or v has that in its name", wanted);
  if (std::ranges::count(candidates, wanted_words) > 0) candidates = {wanted_words};
  if (candidates.size() > 1) {
    std::vector<std::string> names;
    names.reserve(candidates.size());
    for (const Words& prefix : candidates) names.push_back(fmt::format("{}", fmt::join(prefix, ".")));
    refuse("there are several sets of q, k and v; choose one with --prefix: {}", first_few(names));
  }
  if (!candidates.empty()) prefix_ = candidates.front();
  for (const auto& [prefix, roles] : layers) {
    if (prefix != prefix_ && roles.size() == kRequiredRoles.size()) others_.push_back(prefix);
  }
}

bool Layer::uses(const Entry& member) const {
  const auto& [role, spelling, prefix] = member.name;
  if (role == nullptr) return false;
  return is_required(role) ? prefix == prefix_ : shared_start(prefix, prefix_) == prefix.size();
}

bool Layer::is_of_another(const Entry& member) const {
  const Words words = member.name.role != nullptr ? member.name.prefix : words_of(member.member);
  const size_t with_this = shared_start(words, prefix_);
  return std::ranges::any_of(others_, [&](const Words& other) { return shared_start(words, other) > with_this; });
}

}  // namespace anyattn::cli
