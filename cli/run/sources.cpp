#include "cli/run/sources.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <utility>

#include "cli/failure.hpp"
#include "cli/files/paths.hpp"
#include "cli/run/layers.hpp"
#include "cli/run/meaning.hpp"

namespace anyattn::cli {
namespace {

// Returns whether reading the files in order agrees with their names. It does for q.npy k.npy k.npy, where v is k
// again.
bool is_in_order(const std::vector<const Role*>& named, const std::vector<const Role*>& missing) {
  return std::ranges::all_of(named, [&](const Role* role) {
    const auto place = static_cast<size_t>(std::ranges::find(missing, role) - missing.begin());
    return role == nullptr || (place < named.size() && named[place] == role);
  });
}

// Gives the one file without a telling name the role that is left. Returns false if the names do not settle every role.
bool complete_by_names(std::vector<const Role*>& named, std::vector<const Role*> missing) {
  for (const Role* role : named) {
    if (role != nullptr && std::erase(missing, role) == 0) return false;
  }
  if (std::ranges::count(named, nullptr) > 1) return false;
  if (const auto unnamed = std::ranges::find(named, nullptr); unnamed != named.end()) *unnamed = missing.front();
  return true;
}

}  // namespace

Sources::Sources(InputFlags flags, const Options& options, Console& console)
    : flags_(std::move(flags)), catalog_(flags_.arguments) {
  for (const Entry* entry : entries(Entry::Kind::assigned)) add(*entry->name.role, *entry);
  const std::vector<const Entry*> loose = add_loose_extras();
  const std::vector<const Entry*> unused = add_members(loose.size());
  add_loose(loose);
  for (const Entry* entry : entries(Entry::Kind::unasked)) ignored_.push_back(entry->member);
  if (const std::vector<const Role*> missing = missing_roles(); !missing.empty()) {
    const std::string_view name = missing.front()->name();
    refuse("{}: no tensor is named {}{}", fmt::join(paths(), ", "), name,
           ignored_.empty() ? "" : fmt::format("; write {}=FILE:TENSOR with one of {}", name, first_few(ignored_)));
  }
  for (const Entry* entry : unused) concerning(entry->origin(), [&] { require_safe_to_ignore(*entry, options); });
  reuse_cu_seqlens_for_keys();
  give_notices(console);
}

const Sources::Source* Sources::find(Operand operand) const {
  const auto found = found_.find(operand);
  return found == found_.end() ? nullptr : &found->second;
}

std::vector<const Entry*> Sources::entries(Entry::Kind kind) const {
  std::vector<const Entry*> chosen;
  for (const Entry& entry : catalog_.entries()) {
    if (entry.kind == kind) chosen.push_back(&entry);
  }
  return chosen;
}

std::vector<const Role*> Sources::missing_roles() const {
  std::vector<const Role*> missing;
  for (const Role& role : kRequiredRoles) {
    if (find(role.operand) == nullptr) missing.push_back(&role);
  }
  return missing;
}

StoredTensor Sources::read(const Entry& entry) const {
  StoredTensor tensor = entry.read();
  if (tensor.element == Element{Element::Kind::opaque, 2}) {
    if (flags_.dtype != DType::bf16) {
      refuse(
          "its dtype is V2, which is how NumPy saves bfloat16 and other types that it does not know; if it is "
          "bfloat16, pass --dtype bf16");
    }
    tensor.element = element_of(DType::bf16);
  }
  return tensor;
}

void Sources::add(const Role& named, const Entry& entry) {
  const StoredTensor tensor = concerning(entry.origin(), [&] { return read(entry); });
  const Role* role = &named;
  if (named.operand == Operand::mask) {
    role = concerning(entry.origin(), [&] { return &mask_or_bias(tensor, entry.name.spelling); });
  }
  if (named.operand == Operand::bias && entry.kind != Entry::Kind::assigned && !entry.name.prefix.empty()) {
    concerning(entry.origin(), [&] { require_additive(tensor); });
  }
  const auto [place, is_new] = found_.try_emplace(role->operand, Source{entry, tensor});
  if (is_new) return;
  refuse("{} and {}: {} is given twice{}{}", entry.origin(), place->second.entry.origin(), role->name(),
         role->operand == Operand::bias ? " (a mask that is added to the scores is a bias)" : "",
         entry.kind == Entry::Kind::member ? "; leave one out with --ignore" : "");
}

// Takes the files that are named after other roles than q, k and v, and returns the rest. Such a name may have a prefix
// only if q, k or v has it too: layer0_mask.npy is a mask, but padding_mask.npy may be the opposite of one.
std::vector<const Entry*> Sources::add_loose_extras() {
  std::vector<const Entry*> rest;
  for (const Entry* entry : entries(Entry::Kind::loose)) {
    const ParsedName& name = entry->name;
    const auto shares_prefix = [&](const Entry& other) {
      return is_required(other.name.role) && other.name.prefix == name.prefix;
    };
    if (name.role != nullptr && !is_required(name.role) &&
        (name.prefix.empty() || std::ranges::any_of(catalog_.entries(), shares_prefix))) {
      add(*name.role, *entry);
    } else {
      rest.push_back(entry);
    }
  }
  return rest;
}

// Returns the tensors that have no role, although they may belong to the chosen layer.
std::vector<const Entry*> Sources::add_members(size_t loose_count) {
  const auto is_left_out = [&](const Entry* entry) { return std::ranges::count(flags_.ignore, entry->member) > 0; };
  const std::vector<const Entry*> members = entries(Entry::Kind::member);
  std::vector<const Entry*> offered = members;
  std::erase_if(offered, is_left_out);
  const bool needs_layer = missing_roles().size() > loose_count || !flags_.prefix.empty();
  if (!needs_layer) offered.clear();
  const Layer layer(offered, flags_.prefix);

  std::vector<const Entry*> unused;
  for (const Entry* entry : members) {
    if (!is_left_out(entry) && layer.uses(*entry)) {
      add(*entry->name.role, *entry);
      continue;
    }
    ignored_.push_back(entry->member);
    if (!is_left_out(entry) && !layer.is_of_another(*entry)) unused.push_back(entry);
  }
  return unused;
}

void Sources::add_loose(const std::vector<const Entry*>& loose) {
  std::vector<std::string> paths(loose.size());
  std::ranges::transform(loose, paths.begin(), &Entry::path);
  std::vector<const Role*> roles = roles_of_files(paths);
  const std::vector<const Role*> missing = missing_roles();
  if (loose.size() > missing.size()) {
    const auto unnamed = std::ranges::find(roles, nullptr);
    const bool stands_out = std::ranges::count(roles, nullptr) == 1;
    const std::string& path = stands_out ? paths[unnamed - roles.begin()] : paths.back();
    refuse("{}: a file beyond q, k and v needs a name, as in mask={}", path, path);
  }
  const bool is_guess = std::ranges::count(roles, nullptr) > 1;
  if (is_in_order(roles, missing) && !(is_guess && letters_contradict(paths, missing))) {
    roles = missing;
  } else if (!complete_by_names(roles, missing)) {
    refuse("{}: the names and the order of these files disagree on which is q, k and v; write NAME=FILE",
           fmt::join(paths, ", "));
  }
  for (size_t index = 0; index < loose.size(); ++index) add(*roles[index], *loose[index]);
}

// Self-attention has one cu_seqlens for both the queries and the keys.
void Sources::reuse_cu_seqlens_for_keys() {
  const Source* offsets = find(Operand::cu_seqlens_q);
  if (offsets != nullptr && offsets->entry.name.spelling == "cu_seqlens" &&
      find(Operand::k)->tensor.shape.size() == 3) {
    found_.try_emplace(Operand::cu_seqlens_k, *offsets);
  }
}

void Sources::give_notices(Console& console) const {
  std::vector<std::string> readings;
  for (const Role& role : kRoles) {
    const Source* source = find(role.operand);
    if (source == nullptr) continue;
    const Entry& entry = source->entry;
    const std::string& label = entry.member.empty() ? entry.path : entry.member;
    const bool is_spelled_out =
        entry.kind == Entry::Kind::assigned
            ? entry.name.spelling == role.name()
            : label == role.name() || path_of(label).filename() == fmt::format("{}.npy", role.name());
    if (is_spelled_out) continue;
    readings.push_back(
        fmt::format("{} as {}{}", label, role.name(), role.operand == Operand::mask ? " (true is visible)" : ""));
  }
  if (!readings.empty()) console.notice(fmt::format("reading {}", fmt::join(readings, ", ")));
  if (!ignored_.empty()) console.notice("ignoring the tensors named " + first_few(ignored_));
}

}  // namespace anyattn::cli
