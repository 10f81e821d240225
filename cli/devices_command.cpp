#include <anyattn/device.hpp>

#include "cli/command.hpp"

namespace anyattn::cli {
namespace {

class DevicesCommand final : public Command {
 public:
  std::vector<FlagGroup> flags() override { return {}; }

  Exit run(Console& console) override {
    Json::Array devices;
    Json::Array unavailable;
    for (const Backend& backend : backends()) {
      for (const std::string& name : backend.devices) {
        const Device device = Device::open(name);
        console.line(concat(name, ": ", device.description()));
        console.line(concat("  kernels: ", joined(device.kernels())));
        devices.emplace_back(
            Json::Object{{"name", name}, {"description", device.description()}, {"kernels", device.kernels()}});
      }
      if (backend.devices.empty()) {
        console.line(concat(backend.name, ": unavailable: ", backend.unavailable_reason));
        unavailable.emplace_back(Json::Object{{"backend", backend.name}, {"reason", backend.unavailable_reason}});
      }
    }
    console.document(Json::Object{{"version", version()}, {"devices", devices}, {"unavailable", unavailable}});
    return Exit::success;
  }
};

}  // namespace

std::unique_ptr<Command> devices_command() { return std::make_unique<DevicesCommand>(); }

}  // namespace anyattn::cli
