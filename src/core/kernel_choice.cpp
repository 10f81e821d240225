#include <string>
#include <string_view>
#include <vector>

#include "core/backend.hpp"
#include "core/error.hpp"

namespace anyattn::core {
namespace {

const char* name_of(Feature feature) {
  switch (feature) {
    case Feature::mask: return "mask";
    case Feature::bias: return "bias";
    case Feature::bias_gradient: return "dbias";
    case Feature::softcap: return "softcap";
    case Feature::alibi: return "alibi_slopes";
    case Feature::sinks: return "sinks";
    case Feature::dropout: return "dropout";
    case Feature::varlen: return "varlen batches";
    case Feature::mixed_dtypes: return "q or out of another type than k and v";
    case Feature::value_dim: return "a head dim of v that differs from q's";
    case Feature::wide_heads: return "head dims above 256";
    case Feature::lse_gradient: return "d_lse";
    case Feature::deterministic: return "deterministic backward";
    case Feature::paged: return "page_table";
    case Feature::batch_invariant: return "batch_invariant";
    case Feature::mixed_formats: return "k and v in different formats";
    case Feature::mixed_bias: return "a 16-bit bias of another type than the products";
    case Feature::scales: return "scales of e4m3 operands";
    case Feature::key_indices: return "key_indices";
    case Feature::key_ranges: return "key_ranges";
    case Feature::block_mask: return "block_mask";
    case Feature::relative_bias: return "relative_bias";
    case Feature::relative_bias_gradient: return "d_relative_bias";
  }
  return "an unknown feature";
}

}  // namespace

std::string unsupported_part(const Support& support, const Problem& problem) {
  if (!support.passes.has(problem.pass)) {
    return problem.pass == Pass::forward ? "has no forward pass" : "has no backward pass";
  }
  for (const Format format : {problem.k_format, problem.v_format}) {
    if (!support.formats.has(format)) return fmt::format("does not support {} k and v", traits_of(format).name);
  }
  std::vector<std::string> names;
  Features missing = problem.features.without(support.features);
  for (uint8_t index = 0; !missing.empty(); ++index) {
    const auto feature = static_cast<Feature>(index);
    if (missing.has(feature)) names.emplace_back(name_of(feature));
    missing = missing.without({feature});
  }
  return names.empty() ? "" : "does not support " + listed(names, " or ");
}

const Kernel& choose_kernel(const Device& device, const Problem& problem, const char* forced) {
  const std::string_view wanted = forced == nullptr ? "" : forced;
  std::vector<std::string> reasons;
  anyattn_status status = ANYATTN_UNSUPPORTED;
  for (const auto& kernel : device.kernels) {
    if (!wanted.empty() && wanted != kernel->name()) continue;
    std::string objection = unsupported_part(kernel->support(), problem);
    if (objection.empty() && wanted.empty() && kernel->is_outdone(problem)) continue;
    if (objection.empty()) objection = kernel->objection(problem);
    if (objection.empty()) {
      if (wanted.empty() && kernel->defers(problem)) continue;
      return *kernel;
    }
    if (kernel->is_faulty()) status = ANYATTN_DEVICE_ERROR;
    reasons.push_back(fmt::format("kernel {} {}", kernel->name(), objection));
  }
  if (!reasons.empty()) throw Error(status, fmt::format("on {}, {}", device.name, listed(reasons, ", and ")));

  std::vector<std::string> names;
  names.reserve(device.kernels.size());
  for (const auto& kernel : device.kernels) names.emplace_back(kernel->name());
  refuse("kernel is \"{}\", but {} has only {}", wanted, device.name, listed(names));
}

}  // namespace anyattn::core
