#include "cuda/host/executable.hpp"

#include <algorithm>
#include <utility>

#include "core/tile_mask.hpp"
#include "cuda/host/binding.hpp"
#include "cuda/host/capture.hpp"
#include "cuda/host/unused_keys.hpp"
#include "cuda/passes/passes.hpp"

namespace anyattn::cuda {
namespace {

using core::Operand;

bool may_have_bad_entries(const core::Problem& problem) {
  return problem.features.has_any({core::Feature::paged, core::Feature::key_indices, core::Feature::block_mask});
}

}  // namespace

Executable::Executable(const core::Problem& problem, const Gpu& gpu, const Tiling& tiling, Needs needs,
                       const Cuts& cuts)
    : problem_(problem),
      gpu_(gpu),
      cuts_(cuts),
      staging_(problem, layout_, needs.unstaged),
      checks_indices_(problem.has(core::Feature::block_mask) ||
                      (needs.index_check && (problem.has(core::Feature::varlen) || may_have_bad_entries(problem)))) {
  block_q = tiling.block_q;
  block_kv = tiling.block_kv;
  workspace_bytes = layout_.bytes();
  if (checks_indices_ && problem.has(core::Feature::varlen)) bad_offsets_ = reserve(sizeof(int));
  if (checks_indices_ && may_have_bad_entries(problem)) bad_sequences_ = reserve(problem.batch * int64_t{sizeof(int)});
  if (needs.tile_mask && core::wants_tile_mask(problem)) reserve_tile_mask();
}

void Executable::reserve_tile_mask() {
  constexpr int kFewTiles = 64;  // The tile iterator looks through so many in one round.
  const core::Axes extent = core::tile_mask_extent(problem_);
  tile_mask_layout_ = core::dense_layout(core::DType::boolean, extent);
  tile_mask_ = reserve(tile_mask_layout_.element_count());
  if (std::max(extent.row, extent.column) <= kFewTiles || problem_.has(core::Feature::varlen)) return;
  hulls_ = reserve(extent.batch * extent.head * (extent.row + extent.column) * int64_t{sizeof(rules::Range)});
}

TileMask Executable::tile_mask_in(std::byte* workspace) const {
  const core::Axes& extent = tile_mask_layout_.extent;
  const core::Axes& stride = tile_mask_layout_.stride;
  const core::Axes of_hulls =
      core::dense_layout(core::DType::i64, {extent.batch, extent.head, extent.row + extent.column}).stride;
  return {tile_mask_.in<uint8_t>(workspace),
          stride.batch,
          stride.head,
          static_cast<int>(stride.row),
          static_cast<int>(stride.column),
          {hulls_.in<rules::Range>(workspace), of_hulls.batch, of_hulls.head, static_cast<int>(extent.row)}};
}

WorkspaceLayout::Part Executable::reserve(int64_t bytes) {
  const WorkspaceLayout::Part part = layout_.reserve(bytes);
  workspace_bytes = layout_.bytes();
  return part;
}

Executable::Partials Executable::reserve_partials(Operand operand, int count, int columns) {
  return count == 1 ? Partials{1, {}, {}} : reserve_in_f32(operand, count, columns);
}

Executable::Partials Executable::reserve_in_f32(Operand operand, int count, int columns) {
  core::Axes extent = problem_[operand].extent;
  extent.head *= count;
  extent.column = columns != 0 ? columns : padded_dim(static_cast<int>(extent.column), problem_.compute_type);
  const core::TensorLayout layout = core::dense_layout(core::DType::f32, extent);
  return {count, layout, reserve(layout.element_count() * size_of(core::DType::f32))};
}

Matrix Executable::Partials::matrix(std::byte* workspace) const { return matrix_at(part.in(workspace), layout); }

Combining Executable::Partials::to_combine(std::byte* workspace, const Matrix& whole, core::DType dtype) const {
  core::Axes extent = layout.extent;
  extent.head /= count;
  Combining all = to_combine(workspace, {whole.data, whole.batch, whole.head, whole.row, 1, dtype}, extent);
  all.in_vectors = true;
  return all;
}

Combining Executable::Partials::to_combine(std::byte* workspace, const Strided& whole, const core::Axes& extent) const {
  Matrix parts = matrix(workspace);
  parts.head *= count;
  return {parts, layout.stride.head, count, whole, extent, false};
}

void Executable::reserve_counters(int count) {
  counter_count_ = count;
  counters_ = reserve(count * int64_t{sizeof(unsigned)});
}

void Executable::serve(const core::Problem& whole, std::unique_ptr<const core::Problem> shorter) {
  whole_ = &whole;
  shorter_ = std::move(shorter);
}

void Executable::expect_many_runs() {
  const CurrentGpu current(gpu_);
  graph_ = std::make_unique<LaunchGraph>(gpu_, std::bind_front(&Executable::launch_all, this));
}

void Executable::run(const core::Buffers& buffers, const core::Launch& launch) const {
  const CurrentGpu current(gpu_);
  const LaunchGraph::Addresses addresses{buffers, launch.workspace};
  Stream stream(gpu_, launch.stream);
  if (graph_ && graph_->run(addresses, stream)) return;
  // Only a call that does not fill the GPU is short enough to gain by an early start.
  if (is_captured(stream.handle)) stream.most_early_blocks = gpu_.multiprocessors - 1;
  launch_all(addresses, stream);
}

void Executable::launch_all(const LaunchGraph::Addresses& addresses, Stream stream) const {
  const core::Buffers& buffers = addresses.buffers;
  std::byte* const workspace = addresses.workspace.pointer();
  for (const core::OperandTraits& traits : core::kOperands) {
    const core::TensorLayout& layout = problem_[traits.operand];
    if (layout && layout.element_count() > 0)
      require_reachable(gpu_, traits.name, buffers[traits.operand].pointer(), stream);
  }
  if (workspace_bytes > 0) require_reachable(gpu_, "workspace", workspace, stream);

  Run run{make_params(problem_, cuts_, buffers),
          workspace,
          {counters_.in<unsigned>(workspace), counter_count_},
          stream,
          buffers};
  staging_.bind(run.params, buffers, workspace);
  run.params.tile_mask = tile_mask_in(workspace);
  run.params.bad = {bad_offsets_.in<int>(workspace), bad_sequences_.in<int>(workspace)};
  run.params.has_device_lengths |= checks_indices_;

  const core::TensorLayout& blocks = problem_[Operand::block_mask];
  if (blocks || (checks_indices_ && problem_.pass == core::Pass::forward))
    find_bad_indices(run.params, may_have_bad_entries(problem_), stream);
  if (blocks) find_bad_blocks(run.params, blocks.extent, stream);
  if (const core::TensorLayout& table = problem_[Operand::key_indices])
    find_bad_key_indices(run.params, make_key_indices(problem_, buffers), table.extent, stream);
  staging_.transfer(core::Access::read, buffers, workspace, stream);
  if (tile_mask_layout_) build_tile_mask(run.params, tile_mask_layout_.extent, stream);
  launch_kernels(run);
  staging_.transfer(core::Access::written, buffers, workspace, stream);
  if (whole_ != nullptr) zero_gradients_of_keys(*whole_, problem_.kv_len, buffers, stream);
}

}  // namespace anyattn::cuda
