// The families of kernels all choose among their instances in this way.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "core/backend.hpp"
#include "cuda/host/runtime.hpp"
#include "cuda/instance.hpp"

namespace anyattn::cuda {

// Gives make(T{}) for the compute type's element T. It is made once, and outlives every plan.
template <class Make>
const auto& made_once_for(core::DType compute_type, const Make& make) {
  return *with_element(compute_type, [&](auto element) {
    static const auto* const made = new auto(make(element));
    return made;
  });
}

template <class Made, class Kind>
std::unique_ptr<core::Executable> make_executable(const core::Problem& problem, const Gpu& gpu, const Kind& instance) {
  return std::make_unique<Made>(problem, gpu, instance);
}

class Family : public core::Kernel {
 public:
  explicit Family(const Gpu& gpu) : gpu_(gpu) {}

  [[nodiscard]] std::string objection(const core::Problem& problem) const final;
  [[nodiscard]] std::unique_ptr<core::Executable> prepare(const core::Problem& problem) const final;

 protected:
  using Candidates = std::vector<const Instance*>;

  template <class Kind>
  [[nodiscard]] Candidates covering_among(const std::vector<Kind>& instances, const core::Problem& problem) const {
    Candidates found;
    for (const Instance& instance : instances) {
      if (covers(instance, problem)) found.push_back(&instance);
    }
    return found;
  }

  // This lists the features that the back end knows, so that a new one is refused until it is added there.
  static core::Features every_feature_but(core::Features lacking);

  [[nodiscard]] const Gpu& gpu() const { return gpu_; }

 private:
  // Says why the problem is beyond the family, block sizes aside. The answer is empty if it is not.
  [[nodiscard]] virtual std::string limit(const core::Problem& problem) const = 0;

  // Lists the instances that can run a problem within limit(), preferred first. ANYATTN_CUDA_ONLY may leave none.
  [[nodiscard]] virtual Candidates covering(const core::Problem& problem) const = 0;

  // The candidates have any block sizes that the problem forces, and the GPU is current.
  [[nodiscard]] virtual std::unique_ptr<core::Executable> prepare_from(const Candidates& candidates,
                                                                       const core::Problem& problem) const = 0;

  [[nodiscard]] bool covers(const Instance& instance, const core::Problem& problem) const;

  Gpu gpu_;
};

}  // namespace anyattn::cuda
