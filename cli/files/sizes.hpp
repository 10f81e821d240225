#pragma once

#include <anyattn/view.hpp>
#include <cstdint>
#include <string_view>
#include <utility>

#include "cli/failure.hpp"
#include "cli/json.hpp"

namespace anyattn::cli {

// A header's list of extents or offsets.
inline Shape sizes_in(const Json& header, std::string_view key) {
  const auto* items = header[key].get_if<Json::Array>();
  if (items == nullptr) refuse("the header has no list named ", key);
  Shape sizes;
  for (const Json& item : *items) {
    const auto* size = item.get_if<uint64_t>();
    if (size == nullptr || !std::in_range<int64_t>(*size)) refuse(key, " holds ", item.dump(), ", which is not a size");
    sizes.push_back(static_cast<int64_t>(*size));
  }
  return sizes;
}

}  // namespace anyattn::cli
