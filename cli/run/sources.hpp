#pragma once

#include <anyattn/options.hpp>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "cli/common_flags.hpp"
#include "cli/console.hpp"
#include "cli/run/catalog.hpp"

namespace anyattn::cli {

// These flags say which tensors are read, and how.
struct InputFlags {
  std::vector<std::string> arguments;
  std::string prefix;
  std::vector<std::string> ignore;
  Formats formats;
  std::optional<DType> dtype;
};

// Holds the tensors in the files that the user named, each in its role. q, k and v are always there.
class Sources {
 public:
  struct Source {
    Entry entry;
    StoredTensor tensor;
  };

  // Gives notice of each role that was not spelled out, and of the tensors that it ignores.
  Sources(InputFlags flags, const Options& options, Console& console);

  // Returns null when no tensor has that role.
  [[nodiscard]] const Source* find(Operand operand) const;

  [[nodiscard]] const std::vector<std::string>& paths() const { return catalog_.paths(); }
  [[nodiscard]] const std::vector<std::string>& ignored() const { return ignored_; }

 private:
  [[nodiscard]] std::vector<const Entry*> entries(Entry::Kind kind) const;
  [[nodiscard]] std::vector<const Role*> missing_roles() const;
  [[nodiscard]] StoredTensor read(const Entry& entry) const;
  void add(const Role& named, const Entry& entry);
  std::vector<const Entry*> add_loose_extras();
  std::vector<const Entry*> add_members(size_t loose_count);
  void add_loose(const std::vector<const Entry*>& loose);
  void reuse_cu_seqlens_for_keys();
  void give_notices(Console& console) const;

  InputFlags flags_;
  Catalog catalog_;
  std::map<Operand, Source> found_;
  std::vector<std::string> ignored_;
};

}  // namespace anyattn::cli
