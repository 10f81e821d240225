// A Family describes a set of compiled instances and how to launch them. All choose an instance in the same way.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "core/backend.hpp"
#include "cuda/host/runtime.hpp"
#include "cuda/instance.hpp"

namespace anyattn::cuda {

using Candidates = std::vector<const Instance*>;

struct Family {
  const char* name;
  core::Support support;

  // Says why the problem is beyond the family, block sizes aside, or gives nothing. It is null if there is no limit.
  std::string (*limit)(const core::Problem& problem);

  // Lists the instances to choose from for a problem within the limit, preferred first. They need not all cover it.
  Candidates (*candidates)(const core::Problem& problem);

  // Prepares one of the candidates, which all cover the problem and have any forced block sizes. The GPU is current.
  std::unique_ptr<core::Executable> (*prepare)(const Candidates& candidates, const core::Problem& problem,
                                               const Gpu& gpu);
};

namespace decode {
Family family();
}
namespace sm80 {
Family family();
}
namespace sm90 {
Family family();
}

std::unique_ptr<core::Kernel> make_kernel(const Family& family, const Gpu& gpu);

// Gives make(T{}) for the compute type's element T. It is made once, and outlives every plan.
template <class Make>
const auto& made_once_for(core::DType compute_type, const Make& make) {
  return *with_element(compute_type, [&](auto element) {
    static const auto* const made = new auto(make(element));
    return made;
  });
}

template <class Kind>
Candidates candidates_from(const std::vector<Kind>& instances) {
  Candidates all(instances.size());
  for (size_t index = 0; index < all.size(); ++index) all[index] = &instances[index];
  return all;
}

template <class Made, class Kind>
std::unique_ptr<core::Executable> make_executable(const core::Problem& problem, const Gpu& gpu, const Kind& instance) {
  return std::make_unique<Made>(problem, gpu, instance);
}

}  // namespace anyattn::cuda
