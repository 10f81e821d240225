#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "cli/console.hpp"
#include "cli/files/disk.hpp"
#include "cli/files/stored_tensor.hpp"

namespace anyattn::cli {

// The tensors in the files that the user named, each under the name of its role. q, k and v are always there.
class Sources {
 public:
  struct Source {
    std::string origin;  // for messages: "in.npz: tensor q"
    StoredTensor tensor;
  };

  // Each argument is an archive, a .npy (the next of q, k and v), or NAME=FILE.npy.
  Sources(const std::vector<std::string>& arguments, Console& console);

  // Null when absent.
  [[nodiscard]] const Source* find(std::string_view role) const;

  [[nodiscard]] const std::vector<std::string>& paths() const { return paths_; }

 private:
  void read_file(const std::string& path, const std::string& role);
  void add(const std::string& role, const std::string& path, const StoredTensor& tensor);
  void add_unnamed();

  std::vector<std::string> paths_;
  std::vector<InputFile> files_;
  std::map<std::string, Source, std::less<>> found_;
  std::vector<Source> unnamed_;
  std::vector<std::string> ignored_;
};

}  // namespace anyattn::cli
