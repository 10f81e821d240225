#include "cli/run/catalog.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <filesystem>
#include <map>
#include <set>
#include <span>
#include <system_error>
#include <utility>

#include "cli/failure.hpp"
#include "cli/files/formats.hpp"
#include "cli/files/paths.hpp"

namespace anyattn::cli {
namespace {

bool exists(const std::string& path) {
  std::error_code ignored;
  return std::filesystem::exists(path_of(path), ignored);
}

Archive parse_any(std::string_view file) {
  if (is_npy(file)) return {{"", [tensor = parse_npy(file)] { return tensor; }}};
  if (is_npz(file)) return parse_npz(file);
  if (is_safetensors(file)) return parse_safetensors(file);
  if (file.starts_with("version https://git-lfs")) refuse("it is a Git LFS pointer; get the file with git lfs pull");
  refuse("it is not a .npy, .npz or .safetensors file");
}

std::vector<std::string> members_of(const std::vector<Entry>& entries) {
  std::vector<std::string> names(entries.size());
  std::ranges::transform(entries, names.begin(), &Entry::member);
  return names;
}

// Returns the place of the colon in FILE:TENSOR, or npos. Both parts may hold colons of their own, as C: does.
size_t colon_after_file(const std::string& place) {
  if (exists(place)) return std::string::npos;
  size_t colon = place.find(':', text_of(path_of(place).root_name()).size());
  while (colon != std::string::npos && !exists(place.substr(0, colon))) colon = place.find(':', colon + 1);
  return colon;
}

}  // namespace

Catalog::Catalog(const std::vector<std::string>& arguments) {
  for (const std::string& argument : arguments) {
    const size_t equals = argument.find('=');
    if (equals == std::string::npos || exists(argument)) {
      add_whole(argument);
      continue;
    }
    const std::string given = argument.substr(0, equals);
    const ParsedName name = parse_name(given);
    if (name.role == nullptr || !name.prefix.empty()) {
      refuse("{}: there is no such file, and no tensor is named {} (see --help)", argument, given);
    }
    add_assigned(name, argument.substr(equals + 1));
  }
  remove_repeats();
}

std::vector<Entry> Catalog::open(const std::string& path) {
  if (std::ranges::count(paths_, path) == 0) paths_.push_back(path);
  const Archive archive = concerning(path, [&] { return parse_any(files_.emplace_back(path_of(path)).bytes()); });
  std::vector<Entry> entries;
  for (const auto& [name, read] : archive) entries.push_back({Entry::Kind::member, path, name, parse_name(name), read});
  return entries;
}

void Catalog::add_whole(const std::string& path) {
  std::vector<Entry> entries = open(path);
  const ParsedName file_name = parse_name(text_of(path_of(path).stem()));
  if (entries.size() == 1) {
    Entry& only = entries.front();
    if (only.member.empty() || (only.name.role == nullptr && file_name.role != nullptr)) {
      only.kind = Entry::Kind::loose;
      only.name = file_name;
    }
  } else if (members_of(entries) == std::vector<std::string>{"arr_0", "arr_1", "arr_2"}) {
    // numpy.savez(f, q, k, v) gives these names.
    for (Entry& entry : entries) entry.kind = Entry::Kind::loose;
  }
  entries_.insert(entries_.end(), entries.begin(), entries.end());
}

void Catalog::add_assigned(const ParsedName& name, const std::string& place) {
  const size_t colon = colon_after_file(place);
  const std::string path = place.substr(0, colon);
  std::vector<Entry> entries = open(path);
  const auto is_meant = [&](const Entry& entry) {
    if (colon != std::string::npos) return entry.member == place.substr(colon + 1);
    return entries.size() == 1 || (entry.name.role == name.role && entry.name.prefix.empty());
  };
  if (std::ranges::count_if(entries, is_meant) != 1) {
    if (entries.empty()) refuse("{}: it holds no tensor", path);
    if (entries.size() == 1 && entries.front().member.empty()) refuse("{}: a .npy file has no named tensors", place);
    refuse("{}: write {}={}:TENSOR, with one of {}", place, name.spelling, path, first_few(members_of(entries)));
  }
  for (Entry& entry : entries) {
    entry.kind = is_meant(entry) ? Entry::Kind::assigned : Entry::Kind::unasked;
    if (entry.kind == Entry::Kind::assigned) entry.name = name;
    entries_.push_back(entry);
  }
}

// A tensor that was assigned a role has no other by its name, and one that several arguments reach is listed once.
void Catalog::remove_repeats() {
  std::map<std::string, std::filesystem::path> real_paths;
  for (const std::string& path : paths_) real_paths[path] = std::filesystem::canonical(path_of(path));
  std::ranges::stable_sort(entries_, {}, &Entry::kind);
  std::set<std::pair<std::filesystem::path, std::string>> seen;
  std::vector<Entry> kept;
  for (Entry& entry : entries_) {
    const bool is_new = seen.emplace(real_paths[entry.path], entry.member).second;
    if (is_new || entry.kind == Entry::Kind::assigned || entry.kind == Entry::Kind::loose) {
      kept.push_back(std::move(entry));
    }
  }
  entries_ = std::move(kept);
}

std::string first_few(const std::vector<std::string>& names) {
  constexpr size_t kShown = 8;
  if (names.size() <= kShown) return fmt::format("{}", fmt::join(names, ", "));
  return fmt::format("{} and {} more", fmt::join(std::span(names).first(kShown), ", "), names.size() - kShown);
}

}  // namespace anyattn::cli
