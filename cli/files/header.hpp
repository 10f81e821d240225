// Reads the headers of tensor files as JSON. Each function trusts nothing in them, and throws a Refusal.
#pragma once

#include <anyattn/view.hpp>
#include <nlohmann/json_fwd.hpp>
#include <string_view>

namespace anyattn::cli {

// Refuses text that is malformed, or that would take far more memory than any real header.
nlohmann::json parse_header(std::string_view text);

// Returns the list of extents or offsets that the header has under `key`.
Shape sizes_in(const nlohmann::json& header, const char* key);

}  // namespace anyattn::cli
