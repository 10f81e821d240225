// Lists every tensor in the files that the user named, before any has a role.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "cli/files/disk.hpp"
#include "cli/files/stored_tensor.hpp"
#include "cli/run/names.hpp"

namespace anyattn::cli {

struct Entry {
  enum class Kind : uint8_t {
    assigned,  // It was given as NAME=FILE or NAME=FILE:TENSOR.
    loose,     // It has no name of its own, as in a .npy file.
    member,    // It has a name in an archive.
    unasked,   // It lies in an archive from which only other tensors were asked for.
  };

  Kind kind;
  std::string path;
  std::string member;  // This is its name in the archive, and is empty for a .npy file.
  ParsedName name;     // It is parsed from NAME if assigned, from the file's name if loose, and else from `member`.
  std::function<StoredTensor()> read;

  // Names the tensor in a message, as "q.npy" or "in.npz: tensor q".
  [[nodiscard]] std::string origin() const { return member.empty() ? path : path + ": tensor " + member; }
};

class Catalog {
 public:
  // Each argument is FILE, NAME=FILE or NAME=FILE:TENSOR.
  explicit Catalog(const std::vector<std::string>& arguments);

  [[nodiscard]] const std::vector<Entry>& entries() const { return entries_; }
  [[nodiscard]] const std::vector<std::string>& paths() const { return paths_; }

 private:
  std::vector<Entry> open(const std::string& path);
  void add_whole(const std::string& path);
  void add_assigned(const ParsedName& name, const std::string& place);
  void remove_repeats();

  std::vector<std::string> paths_;
  std::vector<InputFile> files_;
  std::vector<Entry> entries_;
};

// Returns a list such as "a, b, c and 20 more".
std::string first_few(const std::vector<std::string>& names);

}  // namespace anyattn::cli
