#include "core/features.hpp"

#include <vector>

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
    case Feature::packed: return "packed batches";
    case Feature::mixed_dtypes: return "f32 q or out over 16-bit k and v";
    case Feature::value_dim: return "a head dim of v that differs from q's";
    case Feature::wide_heads: return "head dims above 256";
    case Feature::lse_gradient: return "d_lse";
    case Feature::deterministic: return "deterministic backward";
    case Feature::paged: return "page_table";
    case Feature::batch_invariant: return "batch_invariant";
  }
  return "an unknown feature";
}

}  // namespace

std::string Features::names() const {
  std::vector<std::string> all;
  for (uint8_t index = 0; (bits_ >> index) != 0; ++index) {
    if (has(static_cast<Feature>(index))) all.emplace_back(name_of(static_cast<Feature>(index)));
  }
  return listed(all, " or ");
}

}  // namespace anyattn::core
