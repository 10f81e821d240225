// With split-KV, forward's main kernel writes partial results, and another combines them.
#pragma once

#include "cuda/host/cost.hpp"
#include "cuda/host/executable.hpp"

namespace anyattn::cuda {

class ForwardExecutable : public Executable {
 protected:
  ForwardExecutable(const core::Problem& problem, const Gpu& gpu, const Choice& choice, bool checks_indices);

 private:
  virtual void launch_attention(const Run& run) const = 0;

  void launch_kernels(Run& run) const final;

  Partials out_, states_;
};

}  // namespace anyattn::cuda
