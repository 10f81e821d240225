// With split-KV, forward's main kernel writes partial results, and another combines them. Before it may come the
// kernel that makes its work list.
#pragma once

#include "cuda/host/cost.hpp"
#include "cuda/host/executable.hpp"

namespace anyattn::cuda {

// This is for a kernel with a block for each work tile, which looks at its own pages. Each block can also look through
// a few offsets in less time than another launch takes, and a work list has done so for all.
bool blocks_need_index_check(const core::Problem& problem);

class ForwardExecutable : public Executable {
 protected:
  ForwardExecutable(const core::Problem& problem, const Gpu& gpu, const Choice& choice, const Needs& needs);

  [[nodiscard]] const Schedule& schedule() const { return schedule_; }

  // With stream-K it has no tiles, and the main kernel lists the split rows.
  [[nodiscard]] WorkList work_list(const Run& run) const;

 private:
  // The counters have been zeroed.
  virtual void launch_attention(const Run& run, const Schedule& schedule) const = 0;

  void launch_kernels(Run& run) const final;

  Schedule schedule_;
  WorkList list_{};
  int splits_;  // With a work list, this is a typical number.
  int64_t part_rows_ = 0;
  int64_t most_split_rows_ = 0;
  WorkspaceLayout::Part out_, states_, tiles_, split_rows_, split_row_count_;
};

}  // namespace anyattn::cuda
