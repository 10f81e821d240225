// A Family describes a set of compiled instances and how to launch them. All choose an instance in the same way.
#pragma once

#include <limits>
#include <memory>
#include <string>
#include <vector>

#include "core/backend.hpp"
#include "cuda/host/executable.hpp"
#include "cuda/host/runtime.hpp"
#include "cuda/instance.hpp"

namespace anyattn::cuda {

using Candidates = std::vector<const Instance*>;

inline constexpr int kFewQueries = 16;  // A step of plain or speculative decoding has at most so many.

// A family that gives this as its time takes nothing from an earlier one.
inline constexpr double kNoEstimate = std::numeric_limits<double>::infinity();

struct Family {
  const char* name;
  core::Support support;

  // Says why the problem is beyond the family, block sizes aside, or gives nothing. It is null if there is no limit.
  std::string (*limit)(const core::Problem& problem);

  // Lists the instances to choose from for a problem within the limit, preferred first. They need not all cover it.
  Candidates (*candidates)(const core::Problem& problem);

  // Tells cheaply whether a later family could be the faster. It is null if none could.
  bool (*has_rivals)(const core::Problem& problem);

  // Estimates the time of the candidate that `prepare` would take. If this is null, the family has kNoEstimate, and
  // yields wherever it has rivals.
  double (*nanoseconds)(const Candidates& candidates, const core::Problem& problem, const Gpu& gpu);

  // Prepares one of the candidates, which all cover the problem and have any forced block sizes. The GPU is current.
  std::unique_ptr<Executable> (*prepare)(const Candidates& candidates, const core::Problem& problem, const Gpu& gpu);
};

namespace cache {
Family family();
}
namespace decode {
Family family();
}
namespace fp8 {
Family family();
}
namespace gather {
Family family();
}
namespace mla {
Family family();
}
namespace sm80 {
Family family();
}
namespace sm90 {
Family family();
}

// Makes a kernel of each family that the GPU can run, preferred first.
std::vector<std::unique_ptr<core::Kernel>> make_kernels(const Gpu& gpu);

// Gives make(T{}) for the compute type's element T. It is made once, and outlives every plan.
template <class Make>
const auto& made_once_for(core::DType compute_type, const Make& make) {
  return *with_element(compute_type, [&](auto element) {
    static const auto* const made = new auto(make(element));
    return made;
  });
}

// This does the same for a family that has no f32 kernels.
template <class Make>
const auto& made_once_in_16_bits(core::DType compute_type, const Make& make) {
  const auto once = [&](auto element) {
    static const auto* const made = new auto(make(element));
    return made;
  };
  return *(compute_type == core::DType::f16 ? once(F16{}) : once(BF16{}));
}

template <class Kind>
Candidates candidates_from(const std::vector<Kind>& instances) {
  Candidates all(instances.size());
  for (size_t index = 0; index < all.size(); ++index) all[index] = &instances[index];
  return all;
}

template <class Made, class Choice>
std::unique_ptr<Executable> make_executable(const core::Problem& problem, const Gpu& gpu, const Choice& choice) {
  return std::make_unique<Made>(problem, gpu, choice);
}

}  // namespace anyattn::cuda
