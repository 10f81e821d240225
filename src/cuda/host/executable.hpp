// Every family's main kernels have the same passes around them: the search for bad indices, staging, and the
// tile mask.
#pragma once

#include <memory>

#include "core/backend.hpp"
#include "cuda/host/launch_graph.hpp"
#include "cuda/host/staging.hpp"
#include "cuda/host/workspace.hpp"
#include "cuda/params.hpp"
#include "cuda/passes/passes.hpp"

namespace anyattn::cuda {

class Executable : public core::Executable {
 public:
  void expect_many_runs() final;
  void run(const core::Buffers& buffers, const core::Launch& launch) const final;

 protected:
  struct Run {
    Params params;
    std::byte* workspace;
    Counters counters;  // A pass that has some must zero them.
    Stream stream;
  };

  // A family may do without these passes.
  struct Needs {
    bool tile_mask;
    bool index_check;  // Without it, the main kernels look for bad offsets and pages themselves.
  };

  Executable(const core::Problem& problem, const Gpu& gpu, const Tiling& tiling, Needs needs);

  WorkspaceLayout::Part reserve(int64_t bytes);

  void reserve_counters(int count);

  [[nodiscard]] const core::Problem& problem() const { return problem_; }
  [[nodiscard]] const Gpu& gpu() const { return gpu_; }

 private:
  virtual void launch_kernels(Run& run) const = 0;

  void launch_all(const LaunchGraph::Addresses& addresses, Stream stream) const;

  const core::Problem& problem_;
  Gpu gpu_;
  WorkspaceLayout layout_;
  Staging staging_;
  core::TensorLayout tile_mask_layout_;
  int log2_mask_keys_ = 0;
  bool checks_indices_;
  int counter_count_ = 0;
  WorkspaceLayout::Part tile_mask_, counters_, bad_offsets_, bad_pages_;
  std::unique_ptr<LaunchGraph> graph_;
};

}  // namespace anyattn::cuda
