// This compiles MSL for the host, as C++ over the stand-in for metal_stdlib.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>

namespace anyattn::mock {

using Constants = std::map<size_t, uint32_t>;
using Kernel = void (*)();

struct Compiled {
  std::string entry_point;
  std::filesystem::path library;
};

// Throws the compiler's complaints as a std::runtime_error. Results are kept in the build folder.
Compiled compile(const std::string& msl);

Kernel load(const Compiled& compiled, const Constants& constants);

}  // namespace anyattn::mock
