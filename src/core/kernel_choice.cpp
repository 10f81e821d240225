#include "core/kernel_choice.hpp"

#include <string>
#include <string_view>
#include <vector>

#include "core/error.hpp"

namespace anyattn::core {

const Kernel& choose_kernel(const Device& device, const Problem& problem, const char* forced) {
  const std::string_view wanted = forced == nullptr ? "" : forced;
  std::vector<std::string> reasons;
  anyattn_status status = ANYATTN_UNSUPPORTED;
  for (const auto& kernel : device.kernels) {
    if (!wanted.empty() && wanted != kernel->name()) continue;
    const Features missing = problem.features.without(kernel->features());
    const std::string objection = missing.empty() ? kernel->objection(problem) : "does not support " + missing.names();
    if (objection.empty()) return *kernel;
    if (kernel->is_faulty()) status = ANYATTN_DEVICE_ERROR;
    reasons.push_back(text("kernel ", kernel->name(), " ", objection));
  }
  if (!reasons.empty()) throw Error(status, text("on ", device.name, ", ", listed(reasons, ", and ")));

  std::vector<std::string> names;
  names.reserve(device.kernels.size());
  for (const auto& kernel : device.kernels) names.emplace_back(kernel->name());
  refuse("kernel is \"", wanted, "\", but ", device.name, " has only ", listed(names));
}

}  // namespace anyattn::core
