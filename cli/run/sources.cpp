#include "cli/run/sources.hpp"

#include <algorithm>
#include <filesystem>
#include <span>
#include <system_error>

#include "cli/failure.hpp"
#include "cli/files/formats.hpp"
#include "cli/run/roles.hpp"

namespace anyattn::cli {
namespace {

const std::vector<std::string> kRequired = {"q", "k", "v"};

// Empty unless the argument is NAME=FILE. A file that exists under the whole argument wins.
std::string named_role(const std::string& argument) {
  std::error_code ignored;
  const size_t equals = argument.find('=');
  if (equals == std::string::npos || std::filesystem::exists(argument, ignored)) return "";
  std::string role = argument.substr(0, equals);
  if (!is_role(role)) refuse(argument, ": there is no such file, and no tensor is named ", role, " (see --help)");
  return role;
}

Archive parse_archive(std::string_view file) {
  if (is_npz(file)) return parse_npz(file);
  if (is_safetensors(file)) return parse_safetensors(file);
  if (file.starts_with("version https://git-lfs")) refuse("it is a Git LFS pointer; get the file with git lfs pull");
  refuse("it is not a .npy, .npz or .safetensors file");
}

std::string first_few(std::span<const std::string> names) {
  constexpr size_t kShown = 8;
  if (names.size() <= kShown) return joined(names);
  return concat(joined(names.first(kShown)), " and ", names.size() - kShown, " more");
}

}  // namespace

Sources::Sources(const std::vector<std::string>& arguments, Console& console) {
  for (const std::string& argument : arguments) {
    const std::string role = named_role(argument);
    const std::string& path = paths_.emplace_back(role.empty() ? argument : argument.substr(role.size() + 1));
    concerning(path, [&] { read_file(path, role); });
  }
  add_unnamed();
  for (const std::string& role : kRequired) {
    if (find(role) != nullptr) continue;
    refuse(joined(paths_), ": no tensor is named ", role, ignored_.empty() ? "" : "; the others are ",
           first_few(ignored_));
  }
  if (!ignored_.empty()) console.notice("ignoring the tensors named " + first_few(ignored_));
}

const Sources::Source* Sources::find(std::string_view role) const {
  const auto found = found_.find(role);
  return found == found_.end() ? nullptr : &found->second;
}

void Sources::read_file(const std::string& path, const std::string& role) {
  const std::string_view file = files_.emplace_back(path).bytes();
  if (!role.empty()) {
    add(role, path, parse_npy(file));
  } else if (is_npy(file)) {
    unnamed_.push_back({path, parse_npy(file)});
  } else {
    for (const auto& [name, read] : parse_archive(file)) {
      if (is_role(name)) {
        add(name, path, concerning("tensor " + name, read));
      } else {
        ignored_.push_back(name);
      }
    }
  }
}

void Sources::add(const std::string& role, const std::string& path, const StoredTensor& tensor) {
  const auto [place, is_new] = found_.try_emplace(role, Source{concat(path, ": tensor ", role), tensor});
  if (!is_new) refuse(role, " is given twice; the other is ", place->second.origin);
}

void Sources::add_unnamed() {
  std::vector<std::string> stems;
  stems.reserve(unnamed_.size());
  for (const Source& source : unnamed_) stems.push_back(std::filesystem::path(source.origin).stem());
  if (stems != kRequired && std::ranges::is_permutation(stems, kRequired)) {  // as *.npy would list them
    refuse("the files are in the order ", joined(stems), ", but are read as q, k, v; reorder them, or write NAME=FILE");
  }
  for (size_t index = 0; index < unnamed_.size(); ++index) {
    const Source& source = unnamed_[index];
    concerning(source.origin, [&] {
      if (index >= kRequired.size()) refuse("a .npy file after q, k and v needs a name, as in mask=", source.origin);
      add(kRequired[index], source.origin, source.tensor);
    });
  }
}

}  // namespace anyattn::cli
