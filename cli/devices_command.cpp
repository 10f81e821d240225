#include <fmt/format.h>
#include <fmt/ranges.h>

#include <anyattn/device.hpp>
#include <nlohmann/json.hpp>

#include "cli/commands.hpp"

namespace anyattn::cli {

Exit devices_command(Console& console) {
  Json devices = Json::array();
  Json unavailable = Json::array();
  for (const Backend& backend : backends()) {
    for (const std::string& name : backend.devices) {
      const Device device = Device::open(name);
      console.line(fmt::format("{}: {}", name, device.description()));
      console.line(fmt::format("  kernels: {}", fmt::join(device.kernels(), ", ")));
      devices.push_back({{"name", name}, {"description", device.description()}, {"kernels", device.kernels()}});
    }
    if (backend.devices.empty()) {
      console.line(fmt::format("{}: unavailable: {}", backend.name, backend.unavailable_reason));
      unavailable.push_back({{"backend", backend.name}, {"reason", backend.unavailable_reason}});
    }
  }
  console.document({{"version", version()}, {"devices", devices}, {"unavailable", unavailable}});
  return Exit::success;
}

}  // namespace anyattn::cli
