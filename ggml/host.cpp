#include "host.hpp"

#include <dlfcn.h>

#include <algorithm>
#include <sstream>
#include <stdexcept>
#include <string>
#include <string_view>

namespace anyattn::ggml {
namespace {

using Version = std::array<int, 3>;

struct Releases {
  Version oldest, newest;
  int32_t api_version;
};

// ggml changes its layouts without changing its API version, so abi.hpp must be checked against each new release.
constexpr std::array<Releases, 2> kKnown = {{{{0, 9, 5}, {0, 25, 3}, 2}, {{1, 0, 0}, {1, 0, 0}, 3}}};

std::string text_of(const Version& version) {
  return std::to_string(version[0]) + '.' + std::to_string(version[1]) + '.' + std::to_string(version[2]);
}

// Throws unless the release is known.
int32_t api_version_of(const std::string& text) {
  Version version{};
  char dot = 0;
  std::istringstream stream(text);
  const bool is_read = static_cast<bool>(stream >> version[0] >> dot >> version[1] >> dot >> version[2]);
  std::string known;
  for (const auto& [oldest, newest, api_version] : kKnown) {
    if (is_read && version >= oldest && version <= newest) return api_version;
    known += (known.empty() ? "" : " and ") + text_of(oldest) + (newest == oldest ? "" : " to " + text_of(newest));
  }
  throw std::runtime_error("this is ggml " + text + ", but the plug-in knows only " + known);
}

// A program such as Python loads ggml without making its functions global.
void* find(const char* name) {
  for (const char* const file : {"libggml.so.1", "libggml.so.0"}) {
    if (void* const library = dlopen(file, RTLD_LAZY | RTLD_NOLOAD)) return dlsym(library, name);
  }
  return dlsym(RTLD_DEFAULT, name);
}

template <class Function>
void bind(Function*& function, const char* name) {
  function = reinterpret_cast<Function*>(find(name));
  if (function == nullptr) {
    throw std::runtime_error(std::string("the program does not export ") + name +
                             ", so its ggml is too old or is not a shared library");
  }
}

}  // namespace

Host::Host()
    : has_2d_copies(find("ggml_backend_tensor_set_2d_async") != nullptr),
      has_compute_flag(find("ggml_build_forward_select") != nullptr) {
  const char* (*version)() = nullptr;
  bind(version, "ggml_version");
  api_version = api_version_of(version());
  bind(operation_name, "ggml_op_name");
  bind(type_name, "ggml_type_name");
  bind(node_count, "ggml_graph_n_nodes");
  bind(node, "ggml_graph_node");
  bind(cpu_buffer_type, "ggml_backend_cpu_buffer_type");
  bind(wrap_host_memory, "ggml_backend_cpu_buffer_from_ptr");
  bind(is_host_memory, "ggml_backend_buft_is_host");
  bind(device_of_type, "ggml_backend_dev_by_type");
  bind(log, "ggml_log_internal");
}

const Host& Host::get() {
  static const Host host;
  return host;
}

bool Host::is_attention(const Tensor& tensor) const {
  return std::string_view(operation_name(tensor.operation)) == "FLASH_ATTN_EXT";
}

bool Host::needs_no_work(const Tensor& tensor) const {
  constexpr std::array<std::string_view, 5> kNames = {"NONE", "RESHAPE", "VIEW", "PERMUTE", "TRANSPOSE"};
  return std::ranges::count(kNames, operation_name(tensor.operation)) > 0;
}

bool Host::is_to_be_computed(const Tensor& tensor) const {
  return !has_compute_flag || (tensor.flags & kComputeFlag) != 0;
}

// The address of any function of the CPU device leads to its library, and a search from there to that one's OpenMP.
OpenMpParallel Host::openmp() const {
  const Device* const cpu = device_of_type(DeviceType::cpu);
  Dl_info place{};
  if (cpu == nullptr || dladdr(reinterpret_cast<void*>(cpu->name), &place) == 0) return nullptr;
  void* const library = dlopen(place.dli_fname, RTLD_LAZY | RTLD_NOLOAD);  // It stays open, to keep OpenMP loaded.
  return library == nullptr ? nullptr : reinterpret_cast<OpenMpParallel>(dlsym(library, "GOMP_parallel"));
}

}  // namespace anyattn::ggml
