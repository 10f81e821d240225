// What surrounds the main backward kernels of every family: the row terms before them; the sums that they leave open,
// dbias and dsinks after.
#pragma once

#include <optional>

#include "cuda/host/executable.hpp"

namespace anyattn::cuda {

// Whether dq may be added up in DqSums, which is not deterministic, and pads short sequences and narrow heads a lot.
bool may_sum_dq(const core::Problem& problem);

class BackwardExecutable : public Executable {
 protected:
  // With `sum_order` the family adds dq into DqSums; without, it writes dq itself.
  BackwardExecutable(const core::Problem& problem, const Gpu& gpu, const Tiling& tiling,
                     std::optional<SumOrder> sum_order, bool wants_records = false);

  // For the kernels that make dk or dv.
  [[nodiscard]] int group_parts() const { return group_parts_; }

 private:
  virtual void launch_gradients(const Run& run, const DqSums& sums) const = 0;

  void launch_kernels(Run& run) const final;
  void launch_bias_gradient(const Run& run) const;
  WorkspaceLayout::Part reserve_for_each_row(int floats);

  [[nodiscard]] core::TensorLayout parts_layout(core::Operand gradient) const;
  WorkspaceLayout::Part reserve_parts(core::Operand gradient);
  void launch_in_parts(const Run& run, const DqSums& sums) const;

  std::optional<SumOrder> sum_order_;
  int group_parts_;
  int sum_columns_;
  int log2_row_tile_;
  int64_t padded_rows_;  // per head
  Schedule row_schedule_;
  WorkspaceLayout::Part lses_, deltas_, records_, shifts_, sums_, dk_parts_, dv_parts_;
};

}  // namespace anyattn::cuda
