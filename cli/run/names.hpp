// Finds what the name of a tensor or a file says about its role.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "cli/run/roles.hpp"

namespace anyattn::cli {

using Words = std::vector<std::string>;

// Returns the words in lower case and without punctuation. "Layer0.attnMask" has the words layer, 0, attn and mask.
Words words_of(std::string_view name);

// A name has a role if it ends in that role's name or a synonym, which only numbers may follow.
struct ParsedName {
  const Role* role = nullptr;
  std::string spelling;  // This is the name or synonym that matched, such as "attn_mask".
  Words prefix;          // These other words tell one layer's tensors from another's.
};

ParsedName parse_name(std::string_view name);

// Returns which of q, k and v each file's name stands for, or null. Only what sets the names apart counts, so that the
// v of "query_v2.npy" means nothing beside "key_v2.npy".
std::vector<const Role*> roles_of_files(std::span<const std::string> paths);

// Returns whether two of the roles have their letter more often in another file's name than in their own, as when
// "rotk.npy" is to be q and "rotq.npy" k. That is too little to give roles by, but enough to doubt the order. `paths`
// is not empty.
bool letters_contradict(std::span<const std::string> paths, std::span<const Role* const> roles);

}  // namespace anyattn::cli
