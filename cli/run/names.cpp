#include "cli/run/names.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cctype>
#include <iterator>
#include <map>
#include <set>
#include <sstream>

#include "cli/files/paths.hpp"
#include "cli/text.hpp"

namespace anyattn::cli {
namespace {

enum class Letter : uint8_t { punctuation, digit, lower, upper };

Letter kind_of(unsigned char letter) {
  if (std::isdigit(letter) != 0) return Letter::digit;
  if (std::isupper(letter) != 0) return Letter::upper;
  return std::islower(letter) != 0 || letter >= 0x80 ? Letter::lower : Letter::punctuation;
}

const Role* role_spelled(const std::string& spelling) {
  static const auto roles = [] {
    std::map<std::string, const Role*> all;
    for (const Role& role : kRoles) {
      std::istringstream spellings(fmt::format("{} {}", role.name(), role.synonyms));
      for (std::string each; spellings >> each;) all[each] = &role;
    }
    return all;
  }();
  const auto found = roles.find(spelling);
  return found == roles.end() ? nullptr : found->second;
}

// Returns the one of q, k and v that the words mention, or null if they mention none or several.
const Role* mentioned_role(const Words& words) {
  std::set<const Role*> roles;
  for (const std::string& word : words) {
    if (const Role* role = role_spelled(word); is_required(role)) roles.insert(role);
  }
  return roles.size() == 1 ? *roles.begin() : nullptr;
}

std::vector<const Role*> roles_by_words(std::span<const std::string> names) {
  std::vector<Words> sorted;
  for (const std::string& name : names) std::ranges::sort(sorted.emplace_back(words_of(name)));
  Words shared = sorted.front();
  for (const Words& words : sorted) {
    Words in_both;
    std::ranges::set_intersection(shared, words, std::back_inserter(in_both));
    shared = in_both;
  }
  std::vector<const Role*> roles;
  for (const Words& words : sorted) {
    Words own;
    std::ranges::set_difference(words, shared, std::back_inserter(own));
    roles.push_back(mentioned_role(own));
  }
  return roles;
}

Words stems_of(std::span<const std::string> paths) {
  Words stems;
  for (const std::string& path : paths) stems.push_back(text_of(path_of(path).stem()));
  return stems;
}

// Returns the names in lower case, from the first letter in which they differ. The folders count if nothing else
// differs.
Words distinct_endings(std::span<const std::string> paths) {
  Words names = stems_of(paths);
  if (std::ranges::count(names, names.front()) == std::ssize(names)) names.assign(paths.begin(), paths.end());
  std::ranges::transform(names, names.begin(), lowercase);
  const auto [first, last] = std::ranges::minmax(names);
  const auto shared = static_cast<size_t>(std::ranges::mismatch(first, last).in1 - first.begin());
  for (std::string& name : names) name.erase(0, shared);
  return names;
}

// Finds the roles of names that run words together, such as "inputkey" or "qrot". The result is empty unless each has a
// role of its own, which agrees with any that `by_words` gives it.
std::vector<const Role*> roles_by_initials(const Words& names, const std::vector<const Role*>& by_words) {
  std::vector<const Role*> roles;
  for (const std::string& name : names) {
    const Role* role = role_spelled(name.substr(0, 1));
    const Role* spelled = by_words[roles.size()];
    if (role == nullptr || std::ranges::count(roles, role) > 0 || (spelled != nullptr && spelled != role)) return {};
    roles.push_back(role);
  }
  return roles;
}

}  // namespace

Words words_of(std::string_view name) {
  Words words;
  Letter previous = Letter::punctuation;
  for (const char letter : name) {
    const Letter kind = kind_of(letter);
    const bool continues = kind == previous || (previous == Letter::upper && kind == Letter::lower);
    previous = kind;
    if (kind == Letter::punctuation) continue;
    if (!continues) words.emplace_back();
    words.back() += letter;
  }
  std::ranges::transform(words, words.begin(), lowercase);
  return words;
}

ParsedName parse_name(std::string_view name) {
  constexpr size_t kMostWords = 4;  // No role's name or synonym has more words.
  Words words = words_of(name);
  size_t end = words.size();
  while (end > 0 && kind_of(words[end - 1].front()) == Letter::digit) --end;
  for (size_t begin = end - std::min(end, kMostWords); begin < end; ++begin) {
    const std::string spelling = fmt::format("{}", fmt::join(std::span(words).subspan(begin, end - begin), "_"));
    if (const Role* role = role_spelled(spelling)) {
      words.erase(std::next(words.begin(), begin), std::next(words.begin(), end));
      return {role, spelling, words};
    }
  }
  return {};
}

std::vector<const Role*> roles_of_files(std::span<const std::string> paths) {
  if (paths.empty()) return {};
  std::vector<const Role*> roles = roles_by_words(stems_of(paths));
  if (std::ranges::none_of(roles, is_required)) roles = roles_by_words(paths);  // The folders may tell, as in q/0.npy.
  if (auto by_initials = roles_by_initials(distinct_endings(paths), roles); !by_initials.empty()) return by_initials;
  return roles;
}

bool letters_contradict(std::span<const std::string> paths, std::span<const Role* const> roles) {
  const Words names = distinct_endings(paths);
  int misplaced = 0;
  for (size_t index = 0; index < names.size(); ++index) {
    const auto letters = [&](const std::string& name) {
      return std::ranges::count(name, roles[index]->name().front());
    };
    if (letters(std::ranges::max(names, {}, letters)) > letters(names[index])) ++misplaced;
  }
  return misplaced > 1;
}

}  // namespace anyattn::cli
