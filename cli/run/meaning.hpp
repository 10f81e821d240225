// Judges the tensors whose names leave their meaning open.
#pragma once

#include <anyattn/options.hpp>
#include <string_view>

#include "cli/run/catalog.hpp"

namespace anyattn::cli {

// Other libraries give the name mask both to flags and to numbers that are added to the scores. This returns the role
// mask or the role bias, and refuses values that could be either.
const Role& mask_or_bias(const StoredTensor& tensor, std::string_view spelling);

// Refuses a bias that holds flags, which would hide nothing.
void require_additive(const StoredTensor& bias);

// Refuses a tensor without a role if its name suggests that it would change the result.
void require_safe_to_ignore(const Entry& member, const Options& options);

}  // namespace anyattn::cli
