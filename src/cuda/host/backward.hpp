// Every family's main backward kernels have the same passes around them. The row statistics come before. The sums that
// they leave open, dbias and dsinks come after.
#pragma once

#include <optional>

#include "cuda/host/executable.hpp"

namespace anyattn::cuda {

// Tells whether dq may be added up in a DqAccum, which is not deterministic, and pads short sequences and narrow heads
// a lot.
bool may_accumulate_dq(const core::Problem& problem);

class BackwardExecutable : public Executable {
 protected:
  // With an `accum_order` the family adds dq into a DqAccum. Without one, it writes dq itself.
  BackwardExecutable(const core::Problem& problem, const Gpu& gpu, const Tiling& tiling,
                     std::optional<AccumOrder> accum_order, bool wants_records = false);

  // The kernels that make dk or dv cut each GQA group into this many parts.
  [[nodiscard]] int group_parts() const { return group_parts_; }

 private:
  virtual void launch_gradients(const Run& run, const DqAccum& dq_accum) const = 0;

  void launch_kernels(Run& run) const final;
  WorkspaceLayout::Part reserve_for_each_row(int floats);

  [[nodiscard]] core::TensorLayout parts_layout(core::Operand gradient) const;
  WorkspaceLayout::Part reserve_parts(core::Operand gradient);
  void launch_in_parts(const Run& run, const DqAccum& dq_accum) const;

  std::optional<AccumOrder> accum_order_;
  int group_parts_;
  int accum_columns_;
  int log2_row_tile_;
  int64_t padded_rows_;  // Each head has this many.
  Schedule row_schedule_;
  WorkspaceLayout::Part lses_, deltas_, records_, shifts_, dq_accum_, dk_parts_, dv_parts_;
};

}  // namespace anyattn::cuda
