// Every family's main backward kernels have the same passes around them. The row statistics come before. The sums that
// they leave open, and the gradients of the biases and sinks, come after.
#pragma once

#include <optional>
#include <vector>

#include "cuda/host/cost.hpp"
#include "cuda/host/executable.hpp"
#include "cuda/host/relative_gradient.hpp"

namespace anyattn::cuda {

// Gives the first kernel that the GPU can run and that is wide enough. The list must have a chunked one for each GPU.
const Instance& first_that_fits(const std::vector<Instance>& kernels, const core::Problem& problem, const Gpu& gpu);

// Tells whether a kernel with this tiling may sum dQ in that way. An accumulator must be affordable, although it pads
// short sequences and narrow heads a lot.
bool may_sum_dq(DqSum sum, const Tiling& tiling, const core::Problem& problem);

class BackwardExecutable : public Executable {
 protected:
  BackwardExecutable(const core::Problem& problem, const Gpu& gpu, const Choice& choice, AccumOrder accum_order,
                     bool wants_records = false);

 private:
  virtual void launch_gradients(const Run& run, const DqAccum& dq_accum) const = 0;

  void launch_kernels(Run& run) const final;
  void launch_with_partials(const Run& run, const DqAccum& dq_accum) const;
  void launch_bias_gradient(const Run& run) const;
  void sum_partials(const Run& run) const;
  WorkspaceLayout::Part reserve_for_each_row(int floats);

  const Instance& bias_gradient_;
  DqSum dq_sum_;
  bool adds_dbias_;
  AccumOrder accum_order_;
  int accum_columns_;
  int log2_row_tile_;
  int64_t padded_rows_;  // Each head has this many.
  Schedule row_schedule_;
  WorkspaceLayout::Part lses_, deltas_, records_, shifts_, dq_accum_, turns_;
  Partials dq_, dk_, dv_, dbias_;
  std::optional<RelativeGradient> relative_gradient_;
  WorkspaceLayout::Part relative_sums_;
};

}  // namespace anyattn::cuda
