// What surrounds the main kernels of every family and pass: staging, and the cells of a mask.
#pragma once

#include <memory>

#include "core/backend.hpp"
#include "cuda/host/launch_graph.hpp"
#include "cuda/host/staging.hpp"
#include "cuda/host/workspace.hpp"
#include "cuda/params.hpp"

namespace anyattn::cuda {

class Executable : public core::Executable {
 public:
  void expect_many_runs() final;
  void run(const core::Buffers& buffers, const core::Launch& launch) const final;

 protected:
  struct Run {
    Params params;
    std::byte* workspace;
    Stream stream;
  };

  Executable(const core::Problem& problem, const Gpu& gpu, const Tiling& tiling, bool wants_cells = true);

  WorkspaceLayout::Part reserve(int64_t bytes);

  [[nodiscard]] const core::Problem& problem() const { return problem_; }
  [[nodiscard]] const Gpu& gpu() const { return gpu_; }

 private:
  virtual void launch_kernels(Run& run) const = 0;

  void launch_all(const LaunchGraph::Addresses& addresses, Stream stream) const;

  const core::Problem& problem_;
  Gpu gpu_;
  WorkspaceLayout layout_;
  Staging staging_;
  core::TensorLayout cell_layout_;
  int log2_cell_keys_ = 0;
  WorkspaceLayout::Part cells_;
  std::unique_ptr<LaunchGraph> graph_;
};

}  // namespace anyattn::cuda
