#include "tests/metal/mock/compiler.hpp"

#include <dlfcn.h>
#include <unistd.h>

#include <atomic>
#include <cstdlib>
#include <fstream>
#include <regex>
#include <sstream>
#include <stdexcept>

#include "tests/metal/mock/objc.hpp"
#include "tests/metal/msl/runtime.h"

namespace anyattn::mock {
namespace {

namespace fs = std::filesystem;

const fs::path kStandIn = ANYATTN_MSL_STAND_IN;
const fs::path kCache = ANYATTN_MSL_CACHE;
constexpr const char* kFlags =
    " -std=c++20 -O1 -march=native -ffp-contract=off -fno-strict-aliasing -fwrapv -fdeclspec -fvisibility=hidden"
    " -fno-exceptions -fPIC -shared -w";

const std::regex kAttribute(R"(\[\[([^\]]+)\]\])");
const std::regex kKernel(R"(\[\[kernel\]\] void (\w+)\((.*)\))");
const std::regex kSharedVariable(R"(^(\s+)threadgroup ([^=]*) (\w+);$)");
const std::regex kConstant(R"(^constant uint (\w+) \[\[(function_constant\(\d+\))\]\])");

thread_local const Constants* loading_constants = nullptr;

std::string contents_of(const fs::path& path) { return (std::ostringstream() << std::ifstream(path).rdbuf()).str(); }

std::string for_shell(const fs::path& path) {
  return "'" + std::regex_replace(path.string(), std::regex("'"), "'\\''") + "'";
}

// Several processes may share the cache.
fs::path unique_path() {
  static std::atomic<int> count = 0;
  return kCache / ("new-" + std::to_string(getpid()) + "-" + std::to_string(count++));
}

// Each parameter's attribute, such as buffer(3), becomes the expression that the stand-in gives it by.
std::string caller_of(const std::string& name, const std::string& parameters) {
  std::string arguments;
  for (std::sregex_iterator each(parameters.begin(), parameters.end(), kAttribute), end; each != end; ++each) {
    const std::string attribute = (*each)[1];
    arguments +=
        (arguments.empty() ? "attribute::" : ", attribute::") + attribute + (attribute.ends_with(')') ? "" : "()");
  }
  return R"(extern "C" [[gnu::visibility("default")]] void run_kernel() { )" + name + "(" + arguments + "); }\n";
}

// Rewrites the few constructs that no header can give a meaning to.
std::string as_cpp(const std::string& msl, std::string& entry_point) {
  std::string cpp;
  std::string caller;
  std::istringstream lines(msl);
  for (std::string line; std::getline(lines, line); cpp += line + '\n') {
    if (std::smatch match; line.starts_with("[[kernel]]") && std::regex_search(line, match, kKernel)) {
      entry_point = match[1];
      caller = caller_of(match[1], match[2]);
    } else if (line.find("threadgroup ") != std::string::npos) {
      line = std::regex_replace(line, kSharedVariable, "$1auto& $3 = threadgroup_variable<$2>();");
    } else if (line.starts_with("constant ")) {
      line = std::regex_replace(line, kConstant, "const uint $1 = anyattn::msl::$2");
    }
  }
  return cpp + caller;
}

}  // namespace

Compiled compile(const std::string& msl) {
  Compiled compiled;
  const std::string cpp = as_cpp(msl, compiled.entry_point);
  const std::string command =
      for_shell(ANYATTN_MSL_COMPILER) + kFlags + " -I" + for_shell(kStandIn) + " -I" + for_shell(kCache / "include");
  size_t hash = std::hash<std::string>()(command + cpp);
  for (const fs::path& header : fs::directory_iterator(kStandIn)) hash += std::hash<std::string>()(contents_of(header));
  compiled.library = kCache / (std::to_string(hash) + ".so");
  if (fs::exists(compiled.library)) return compiled;

  const std::string stem = unique_path();
  std::ofstream(stem + ".cpp") << cpp;
  const std::string files = for_shell(stem + ".cpp") + " -o " + for_shell(stem) + " 2>" + for_shell(stem + ".log");
  // NOLINTNEXTLINE(bugprone-command-processor): Every word is ours.
  if (std::system(("env -u LD_PRELOAD " + command + " " + files).c_str()) != 0) {
    throw std::runtime_error(contents_of(stem + ".log"));
  }
  fs::rename(stem, compiled.library);
  fs::remove(stem + ".cpp");
  fs::remove(stem + ".log");
  return compiled;
}

// Constants are global variables, so each set of them needs its own copy of the library.
Kernel load(const Compiled& compiled, const Constants& constants) {
  const fs::path copy = unique_path();
  fs::copy_file(compiled.library, copy, fs::copy_options::overwrite_existing);
  loading_constants = &constants;
  void* handle = dlopen(copy.c_str(), RTLD_NOW | RTLD_LOCAL);
  fs::remove(copy);
  if (handle == nullptr) violate(dlerror());
  return reinterpret_cast<Kernel>(dlsym(handle, "run_kernel"));
}

}  // namespace anyattn::mock

uint32_t anyattn::msl::function_constant(uint32_t index) {
  mock::require(mock::loading_constants->contains(index), "a function constant was left at its default");
  return mock::loading_constants->at(index);
}
