// The gradient of the relative bias is summed in parts, in the workspace. The main kernel adds its dS to them by
// atomics. Where it may not, a kernel of the sm80 family rebuilds dS and sums it in a fixed order.
#pragma once

#include <cstdint>

#include "core/problem.hpp"
#include "cuda/host/runtime.hpp"
#include "cuda/instance.hpp"
#include "cuda/params.hpp"

namespace anyattn::cuda {

class RelativeGradient {
 public:
  RelativeGradient(const core::Problem& problem, const Gpu& gpu);

  // The sums take this much of the workspace.
  [[nodiscard]] int64_t bytes() const { return extent_.head * extent_.row * extent_.column * int64_t{sizeof(float)}; }

  // Zeroes the sums, and gives them if the main kernel is to add to them.
  RelativeSums begin(float* sums, Stream stream) const;

  void finish(Params params, float* sums, const Strided& d_relative_bias, Stream stream) const;

 private:
  const Instance* separate_ = nullptr;
  Schedule schedule_{};
  core::Axes extent_;  // Its rows are the parts.
};

}  // namespace anyattn::cuda
