// Before an f32 pass, a kernel splits the operands that TMA loads into bf16 planes in the workspace.
#pragma once

#include <array>
#include <vector>

#include "core/problem.hpp"
#include "cuda/host/runtime.hpp"
#include "cuda/host/workspace.hpp"
#include "cuda/params.hpp"

namespace anyattn::cuda::sm90 {

// A thread splits this many columns of a row.
inline constexpr int kSplitColumns = 8;

struct Splitting {
  Matrix from, to;
  int columns;
  int threads;
  Divisor threads_in_row, rows, heads;
};

using Splittings = std::array<Splitting, 4>;

// Each row of its grid does one of its Splittings.
EntryPoint split_planes_kernel();

// There are none, and they take no room, unless the compute type is f32.
class Planes {
 public:
  explicit Planes(const core::Problem& problem);

  [[nodiscard]] int64_t bytes() const { return layout_.bytes(); }

  // Queues the kernel, and gives Params whose matrices are the planes, which `memory` holds.
  [[nodiscard]] Params split(Params params, std::byte* memory, Stream stream) const;

 private:
  struct OfOperand {
    Matrix Params::* matrix;
    int columns;
    core::TensorLayout layout;
    WorkspaceLayout::Part part;
  };

  WorkspaceLayout layout_;
  std::vector<OfOperand> operands_;
};

}  // namespace anyattn::cuda::sm90
