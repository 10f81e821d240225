// The command keeps names in UTF-8. On Windows a path would take a plain string to be in the system's code page.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>

namespace anyattn::cli {

inline std::filesystem::path path_of(std::string_view text) { return std::u8string(text.begin(), text.end()); }

inline std::string text_of(const std::filesystem::path& path) {
  const std::u8string text = path.u8string();
  return {text.begin(), text.end()};
}

}  // namespace anyattn::cli
