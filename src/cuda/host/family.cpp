#include "cuda/host/family.hpp"

#include <algorithm>
#include <set>
#include <utility>

#include "core/block_sizes.hpp"
#include "cuda/host/unused_keys.hpp"

namespace anyattn::cuda {
namespace {

bool knows_options(Variant variant, const core::Problem& problem) {
  using enum core::Feature;
  const bool has_lone_position = problem.has_plain_scores_before_positions() && !problem.has(dropout) &&
                                 problem.has(alibi) != problem.has(relative_bias);
  switch (variant) {
    case Variant::plain: return problem.is_plain();
    case Variant::masked: return problem.has_plain_scores() && !problem.has(dropout);
    case Variant::alibi: return has_lone_position && problem.has(alibi);
    case Variant::relative: return has_lone_position && problem.has(relative_bias);
    case Variant::dropout: return problem.has_plain_scores();
    case Variant::general:
    case Variant::chunked: break;
  }
  return true;
}

bool covers(const Instance& instance, const core::Problem& problem, const Gpu& gpu) {
  const bool wide_enough = (instance.dim >= problem.head_dim || instance.variant == Variant::chunked) &&
                           (instance.value_dim >= problem.value_dim || instance.sliced);
  const bool reads_kv =
      instance.reads_any_format || (instance.kv_format == problem.k_format && instance.kv_format == problem.v_format);
  return wide_enough && reads_kv && knows_options(instance.variant, problem) && gpu.can_run(instance);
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
  FamilyKernel(const Family& family, const Gpu& gpu, const FamilyKernel* next)
      : family_(family), gpu_(gpu), next_(next) {}

  [[nodiscard]] const char* name() const override { return family_.name; }
  [[nodiscard]] core::Support support() const override { return family_.support; }

  [[nodiscard]] std::string objection(const core::Problem& problem) const override {
    if (const auto shorter = without_unused_keys(problem)) return objection(*shorter);
    if (gpu_.architecture == kTuring && problem.compute_type != core::DType::f16)
      return fmt::format("needs tensor cores for {}, which this GPU lacks; use f16", name_of(problem.compute_type));
    if (std::string reason = family_.limit != nullptr ? family_.limit(problem) : ""; !reason.empty()) return reason;
    Candidates candidates = family_.candidates(problem);
    return narrow(candidates, problem);
  }

  [[nodiscard]] bool defers(const core::Problem& problem) const override {
    if (const auto shorter = without_unused_keys(problem)) return defers(*shorter);
    if (family_.has_rivals == nullptr || !family_.has_rivals(problem)) return false;
    const double own = nanoseconds(problem);
    for (const FamilyKernel* later = next_; later != nullptr; later = later->next_) {
      if (core::unsupported_part(later->support(), problem).empty() && later->objection(problem).empty() &&
          (family_.nanoseconds == nullptr || later->nanoseconds(problem) < own))
        return true;
    }
    return false;
  }

  [[nodiscard]] std::unique_ptr<core::Executable> prepare(const core::Problem& problem) const override {
    const CurrentGpu current(gpu_);
    auto shorter = without_unused_keys(problem);
    if (!shorter) return family_.prepare(covering(problem), problem, gpu_);
    std::unique_ptr<Executable> executable = family_.prepare(covering(*shorter), *shorter, gpu_);
    executable->serve(problem, std::move(shorter));
    return executable;
  }

 private:
  [[nodiscard]] Candidates covering(const core::Problem& problem) const {
    Candidates candidates = family_.candidates(problem);
    narrow(candidates, problem);
    return candidates;
  }

  [[nodiscard]] double nanoseconds(const core::Problem& problem) const {
    if (family_.nanoseconds == nullptr) return kNoEstimate;
    return family_.nanoseconds(covering(problem), problem, gpu_);
  }

  // Keeps the candidates that cover the problem and have its forced block sizes. If none is left, it says why.
  std::string narrow(Candidates& candidates, const core::Problem& problem) const {
    std::erase_if(candidates, [&](const Instance* instance) { return !covers(*instance, problem, gpu_); });
    if (candidates.empty()) return "has no instance for these head dims and options";
    const std::string reason = keep_block(candidates, "block_q", &Tiling::block_q, problem.block_q);
    return reason.empty() ? keep_block(candidates, "block_kv", &Tiling::block_kv, problem.block_kv) : reason;
  }

  Family family_;
  Gpu gpu_;
  const FamilyKernel* next_;
};

}  // namespace

std::vector<std::unique_ptr<core::Kernel>> make_kernels(const Gpu& gpu) {
  std::vector<std::unique_ptr<core::Kernel>> kernels;
  const FamilyKernel* next = nullptr;
  const auto put_first = [&](const Family& family) {
    auto kernel = std::make_unique<FamilyKernel>(family, gpu, next);
    next = kernel.get();
    kernels.insert(kernels.begin(), std::move(kernel));
  };
  put_first(gather::family());
  put_first(sm80::family());
  if (gpu.has_wgmma) put_first(sm90::family());
  if (gpu.architecture != kTuring) put_first(decode::family());
  put_first(cache::family());
  if (gpu.has_wgmma) {
    put_first(mla::family());
    put_first(fp8::family());
  }
  return kernels;
}

}  // namespace anyattn::cuda
