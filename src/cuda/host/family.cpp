#include "cuda/host/family.hpp"

#include <algorithm>
#include <set>

#include "core/block_sizes.hpp"

namespace anyattn::cuda {
namespace {

bool covers(const Instance& instance, const core::Problem& problem, const Gpu& gpu) {
  const bool wide_enough =
      instance.dim >= std::max(problem.head_dim, problem.value_dim) || instance.variant == Variant::chunked;
  const bool reads_kv = instance.kv_format == problem.k_format && instance.kv_format == problem.v_format;
  const bool knows_options = instance.variant != Variant::plain || problem.is_plain();
  return wide_enough && reads_kv && knows_options && instance.shared_bytes <= gpu.shared_bytes;
}

// Drops the instances whose block has another size than the forced one. If that leaves none, it names their sizes.
std::string keep_block(Candidates& instances, const char* name, int Tiling::* size, int forced) {
  if (forced == 0) return {};
  std::set<int> offered;
  for (const Instance* instance : instances) offered.insert(instance->*size);
  std::erase_if(instances, [&](const Instance* instance) { return instance->*size != forced; });
  return core::objection_to_block(name, forced, std::vector(offered.begin(), offered.end()));
}

class FamilyKernel final : public core::Kernel {
 public:
  FamilyKernel(const Family& family, const Gpu& gpu) : family_(family), gpu_(gpu) {}

  [[nodiscard]] const char* name() const override { return family_.name; }
  [[nodiscard]] core::Support support() const override { return family_.support; }

  [[nodiscard]] std::string objection(const core::Problem& problem) const override {
    if (std::string reason = family_.limit != nullptr ? family_.limit(problem) : ""; !reason.empty()) return reason;
    Candidates candidates = family_.candidates(problem);
    return narrow(candidates, problem);
  }

  [[nodiscard]] std::unique_ptr<core::Executable> prepare(const core::Problem& problem) const override {
    Candidates candidates = family_.candidates(problem);
    narrow(candidates, problem);
    const CurrentGpu current(gpu_);
    return family_.prepare(candidates, problem, gpu_);
  }

 private:
  // Keeps the candidates that cover the problem and have its forced block sizes. If none is left, it says why.
  std::string narrow(Candidates& candidates, const core::Problem& problem) const {
    std::erase_if(candidates, [&](const Instance* instance) { return !covers(*instance, problem, gpu_); });
    // A build with ANYATTN_CUDA_ONLY has few instances.
    if (candidates.empty()) return "has no instance for this problem in this build";
    const std::string reason = keep_block(candidates, "block_q", &Tiling::block_q, problem.block_q);
    return reason.empty() ? keep_block(candidates, "block_kv", &Tiling::block_kv, problem.block_kv) : reason;
  }

  Family family_;
  Gpu gpu_;
};

}  // namespace

std::unique_ptr<core::Kernel> make_kernel(const Family& family, const Gpu& gpu) {
  return std::make_unique<FamilyKernel>(family, gpu);
}

}  // namespace anyattn::cuda
