// Kernels move matrices in aligned 16-byte vectors. A matrix that is laid out otherwise goes through a copy, unless it
// is a cache.
#pragma once

#include <vector>

#include "core/problem.hpp"
#include "cuda/host/workspace.hpp"
#include "cuda/params.hpp"

namespace anyattn::cuda {

// Gives a head dim as kernels see it.
int padded_dim(int dim, core::DType dtype);

// Tells whether k or v is a cache that is laid out otherwise, which only some kernels can read.
bool has_unaligned_cache(const core::Problem& problem);

// Tells whether each row is contiguous, and whole vectors that begin on a multiple of 16 bytes.
bool has_vector_rows(const core::TensorLayout& layout);

// Tells whether a 16-bit bias with ragged or unaligned rows is read often enough to repay a copy.
bool stages_bias(const core::Problem& problem);

// Gives the dtype in which kernels read or write a matrix.
core::DType dtype_for_kernels(const core::Problem& problem, core::Operand operand);

// A kernel takes these operands as they are given.
using Unstaged = core::EnumSet<core::Operand>;

class Staging {
 public:
  Staging(const core::Problem& problem, WorkspaceLayout& layout, Unstaged unstaged);

  // Points `params` at each matrix or at its copy.
  void bind(Params& params, const core::Buffers& buffers, std::byte* workspace) const;

  // Fills the copies of the operands that are read, or empties those of the ones that are written.
  void transfer(core::Access access, const core::Buffers& buffers, std::byte* workspace, Stream stream) const;

 private:
  struct Copy {
    core::Operand operand;
    core::TensorLayout layout;
    WorkspaceLayout::Part part;
  };

  const core::Problem& problem_;
  std::vector<Copy> copies_;
  std::vector<core::Operand> unaligned_;  // These are read where they lie.
};

}  // namespace anyattn::cuda
