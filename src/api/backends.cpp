// Holds the one list of back ends, and the entry points that find devices in it.
#include <array>
#include <atomic>
#include <mutex>
#include <new>
#include <ranges>
#include <string>
#include <string_view>
#include <vector>

#include "api/boundary.hpp"
#include "api/self_test.hpp"
#include "cpu/backend.hpp"
#include "cuda/backend.hpp"
#include "drivers/fork.hpp"
#include "drivers/usable.hpp"
#include "shader/backend.hpp"

namespace anyattn::api {
namespace {

// Says whether a back end runs on one of src/drivers, which a forked child cannot use.
enum class Runs : uint8_t { by_itself, on_a_driver };

// A back end starts when it is first asked for, so that a CPU user never loads a GPU driver.
class Backend {
 public:
  Backend(const char* name, core::Devices (*list)(), Runs runs) : name_(name), list_(list), runs_(runs) {}

  [[nodiscard]] const char* name() const { return name_; }

  // A start that runs out of memory is tried again; any other failure is final.
  const core::Devices& devices() {
    if (is_lost_to_a_fork()) return no_devices_;
    if (has_started_) return devices_;
    if (runs_ == Runs::on_a_driver) drivers::require_unforked();
    const std::scoped_lock lock(mutex_);
    try {
      if (!has_started_) devices_ = list_();
    } catch (const std::bad_alloc&) {
      throw;
    } catch (const std::exception& error) {
      unavailable_reason_ = error.what();
    }
    if (runs_ == Runs::on_a_driver && !devices_.empty()) drivers::keep_exit_handlers_from_forked_children();
    has_started_ = true;
    return devices_;
  }

  const char* unavailable_reason() {
    if (is_lost_to_a_fork()) return drivers::kForkAdvice;
    return devices().empty() ? unavailable_reason_.c_str() : nullptr;
  }

 private:
  // One that the parent found to be unavailable keeps its own reason.
  [[nodiscard]] bool is_lost_to_a_fork() const {
    return runs_ == Runs::on_a_driver && drivers::is_forked_child && !(has_started_ && devices_.empty());
  }

  const char* name_;
  core::Devices (*list_)();
  Runs runs_;
  std::mutex mutex_;
  std::atomic<bool> has_started_ = false;
  core::Devices devices_;
  core::Devices no_devices_;
  std::string unavailable_reason_;
};

core::Devices cuda_devices() {
#ifdef ANYATTN_WITH_CUDA
  return cuda::devices();
#else
  throw Error(ANYATTN_DEVICE_UNAVAILABLE,
              "this build has no CUDA back end, which needs the CUDA toolkit, and a GPU or ANYATTN_CUDA_ARCHITECTURES");
#endif
}

core::Devices vulkan_devices() {
#ifdef ANYATTN_WITH_SHADERS
  return shader::devices("vulkan", drivers::vulkan_adapters(), self_test_fault);
#else
  throw Error(ANYATTN_DEVICE_UNAVAILABLE, "this build has no shaders, which need slangc");
#endif
}

core::Devices webgpu_devices() {
#ifdef ANYATTN_WITH_WEBGPU
  return shader::devices("webgpu", drivers::webgpu_adapters(), self_test_fault);
#else
  throw Error(ANYATTN_DEVICE_UNAVAILABLE, "this build has no WebGPU back end, which needs slangc and wgpu-native");
#endif
}

// Only the devices that pass the self-test are listed.
core::Devices metal_devices() {
#ifdef ANYATTN_WITH_METAL
  const core::Devices all = shader::devices("metal", drivers::metal_adapters(), self_test_fault);
  return drivers::usable(all, shader::tested, "Metal has no devices");
#else
  throw Error(ANYATTN_DEVICE_UNAVAILABLE, "this build has no Metal back end, which needs macOS and slangc");
#endif
}

// The fastest comes last. The list is never destroyed, so that calls made while the process exits still work.
std::array<Backend, 5>& backends() {
  static auto* const all = new std::array<Backend, 5>{{{"cpu", cpu::devices, Runs::by_itself},
                                                       {"webgpu", webgpu_devices, Runs::on_a_driver},
                                                       {"vulkan", vulkan_devices, Runs::on_a_driver},
                                                       {"metal", metal_devices, Runs::on_a_driver},
                                                       {"cuda", cuda_devices, Runs::by_itself}}};
  return *all;
}

std::shared_ptr<core::Device> find_device(std::string_view name) {
  std::vector<std::string> known;
  for (Backend& backend : std::views::reverse(backends())) {
    known.emplace_back(backend.name());
    if (name == "best") {
      for (const auto& device : backend.devices()) {
        if (!device->is_software && device->takes_every_dtype) return device;
      }
    }
    if (name.substr(0, name.find(':')) != backend.name()) continue;
    if (const char* reason = backend.unavailable_reason()) {
      throw Error(ANYATTN_DEVICE_UNAVAILABLE, fmt::format("device \"{}\" is unavailable: {}", name, reason));
    }
    if (name == backend.name()) return backend.devices().front();
    std::vector<std::string> present;
    for (const auto& device : backend.devices()) {
      if (device->name == name) return device;
      present.push_back(device->name);
    }
    throw Error(ANYATTN_DEVICE_UNAVAILABLE,
                fmt::format("there is no device \"{}\", only {}", name, core::listed(present)));
  }
  known.emplace_back("best");
  throw Error(ANYATTN_DEVICE_UNAVAILABLE,
              fmt::format("there is no device \"{}\"; try {}", name, core::listed(known, " or ")));
}

}  // namespace
}  // namespace anyattn::api

using anyattn::api::backends;
using anyattn::api::guarded;
using anyattn::api::required;

size_t anyattn_backend_count() {
  size_t count = 0;
  guarded([&] { count = backends().size(); });
  return count;
}

const char* anyattn_backend_name(size_t backend) {
  return backend < anyattn_backend_count() ? backends()[backend].name() : nullptr;
}

const char* anyattn_backend_unavailable_reason(size_t backend) {
  if (backend >= anyattn_backend_count()) return "there is no such back end";
  const char* reason = "the host is out of memory";
  guarded([&] { reason = backends()[backend].unavailable_reason(); });
  return reason;
}

size_t anyattn_backend_device_count(size_t backend) {
  size_t count = 0;
  if (backend < anyattn_backend_count()) guarded([&] { count = backends()[backend].devices().size(); });
  return count;
}

const char* anyattn_backend_device_name(size_t backend, size_t index) {
  return index < anyattn_backend_device_count(backend) ? backends()[backend].devices()[index]->name.c_str() : nullptr;
}

anyattn_status anyattn_device_open(const char* name, anyattn_device** device) {
  return guarded([&] {
    anyattn_device*& result = required(device, "device");
    result = new anyattn_device{anyattn::api::find_device(&required(name, "name"))};
  });
}

anyattn_status anyattn_set_num_threads(int32_t threads) {
  return guarded([&] { anyattn::cpu::set_num_threads(threads); });
}

int32_t anyattn_num_threads() { return anyattn::cpu::num_threads(); }
