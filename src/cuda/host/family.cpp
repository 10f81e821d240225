#include "cuda/host/family.hpp"

#include <algorithm>
#include <set>

#include "core/block_sizes.hpp"

namespace anyattn::cuda {
namespace {

Variant variant_needed(const core::Problem& problem) { return problem.is_plain() ? Variant::plain : Variant::general; }

std::string keep_block(std::vector<const Instance*>& instances, const char* name, int Tiling::* size, int forced) {
  if (forced == 0) return {};
  std::set<int> offered;
  for (const Instance* instance : instances) offered.insert(instance->*size);
  std::erase_if(instances, [&](const Instance* instance) { return instance->*size != forced; });
  return core::objection_to_block(name, forced, std::vector(offered.begin(), offered.end()));
}

// Drops the instances with other block sizes than the problem forces. If that leaves none, it says which sizes there
// were.
std::string keep_forced_blocks(std::vector<const Instance*>& instances, const core::Problem& problem) {
  const std::string objection = keep_block(instances, "block_q", &Tiling::block_q, problem.block_q);
  return objection.empty() ? keep_block(instances, "block_kv", &Tiling::block_kv, problem.block_kv) : objection;
}

}  // namespace

std::string Family::objection(const core::Problem& problem) const {
  if (std::string reason = limit(problem); !reason.empty()) return reason;
  Candidates candidates = covering(problem);
  if (candidates.empty()) return "has no instance for this problem in this build";
  return keep_forced_blocks(candidates, problem);
}

std::unique_ptr<core::Executable> Family::prepare(const core::Problem& problem) const {
  Candidates candidates = covering(problem);
  keep_forced_blocks(candidates, problem);
  const CurrentGpu current(gpu_);
  return prepare_from(candidates, problem);
}

core::Features Family::every_feature_but(core::Features lacking) {
  using enum core::Feature;
  constexpr core::Features kKnown{mask,       bias,         bias_gradient, softcap,      alibi,
                                  sinks,      dropout,      varlen,        mixed_dtypes, value_dim,
                                  wide_heads, lse_gradient, deterministic, paged,        batch_invariant};
  return kKnown.without(lacking);
}

bool Family::covers(const Instance& instance, const core::Problem& problem) const {
  const bool wide_enough =
      instance.dim >= std::max(problem.head_dim, problem.value_dim) || instance.variant == Variant::chunked;
  const bool reads_kv = instance.kv_format == problem.k_format && instance.kv_format == problem.v_format;
  return wide_enough && reads_kv && instance.variant >= variant_needed(problem) &&
         instance.shared_bytes <= gpu_.shared_bytes;
}

}  // namespace anyattn::cuda
