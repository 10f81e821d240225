// Every family's main kernels have the same passes around them: the search for bad indices, staging, and the
// tile mask.
#pragma once

#include <memory>

#include "core/backend.hpp"
#include "cuda/host/launch_graph.hpp"
#include "cuda/host/staging.hpp"
#include "cuda/host/workspace.hpp"
#include "cuda/method.hpp"
#include "cuda/params.hpp"
#include "cuda/passes/passes.hpp"

namespace anyattn::cuda {

class Executable : public core::Executable {
 public:
  void expect_many_runs() final;
  void run(const core::Buffers& buffers, const core::Launch& launch) const final;

  // Makes this serve `whole`, of which its own problem, `shorter`, lacks the unused keys.
  void serve(const core::Problem& whole, std::unique_ptr<const core::Problem> shorter);

 protected:
  struct Run {
    Params params;
    std::byte* workspace;
    Counters counters;  // A pass that has some must zero them.
    Stream stream;
    const core::Buffers& buffers;
  };

  // A family may do without these passes.
  struct Needs {
    bool tile_mask = false;
    bool index_check = false;  // Without it, the main kernels look for bad offsets and pages themselves.
    Unstaged unstaged = {};    // NOLINT(readability-redundant-member-init): -Wextra wants it
  };

  Executable(const core::Problem& problem, const Gpu& gpu, const Tiling& tiling, Needs needs, const Cuts& cuts = {});

  // These are the f32 partial results of an operand, `count` for each of its heads. One alone is the operand itself,
  // and takes no room.
  struct Partials {
    int count;
    core::TensorLayout layout;
    WorkspaceLayout::Part part;

    [[nodiscard]] Matrix matrix(std::byte* workspace) const;
    [[nodiscard]] Combining to_combine(std::byte* workspace, const Matrix& whole, core::DType dtype) const;
    [[nodiscard]] Combining to_combine(std::byte* workspace, const Strided& whole, const core::Axes& extent) const;
  };

  WorkspaceLayout::Part reserve(int64_t bytes);

  // The rows are as wide as kernels see the operand's, unless `columns` is given.
  Partials reserve_partials(core::Operand operand, int count, int columns = 0);

  // This takes room even for one alone.
  Partials reserve_in_f32(core::Operand operand, int count, int columns = 0);

  void reserve_counters(int count);

  [[nodiscard]] const core::Problem& problem() const { return problem_; }
  [[nodiscard]] const Gpu& gpu() const { return gpu_; }

 private:
  virtual void launch_kernels(Run& run) const = 0;

  void reserve_tile_mask();
  [[nodiscard]] TileMask tile_mask_in(std::byte* workspace) const;
  void launch_all(const LaunchGraph::Addresses& addresses, Stream stream) const;

  const core::Problem& problem_;
  const core::Problem* whole_ = nullptr;
  std::unique_ptr<const core::Problem> shorter_;
  Gpu gpu_;
  Cuts cuts_;
  WorkspaceLayout layout_;
  Staging staging_;
  core::TensorLayout tile_mask_layout_;
  bool checks_indices_;
  int counter_count_ = 0;
  WorkspaceLayout::Part tile_mask_, hulls_, counters_, bad_offsets_, bad_sequences_;
  std::unique_ptr<LaunchGraph> graph_;
};

}  // namespace anyattn::cuda
