#include "cuda/sm90/planes.hpp"

#include <algorithm>
#include <utility>

#include "core/rounding.hpp"
#include "cuda/host/binding.hpp"
#include "cuda/host/staging.hpp"
#include "cuda/sm90/arguments.hpp"

namespace anyattn::cuda::sm90 {

Planes::Planes(const core::Problem& problem) {
  using enum core::Operand;
  if (problem.compute_type != core::DType::f32) return;
  for (const auto& [operand, matrix] :
       {std::pair{q, &Params::q}, {k, &Params::k}, {v, &Params::v}, {d_out, &Params::d_out}}) {
    if (!problem[operand]) continue;
    core::Axes extent = problem[operand].extent;
    const int columns = padded_dim(static_cast<int>(extent.column), core::DType::f32);
    extent.column = columns_of_planes(columns);
    const core::TensorLayout layout = core::dense_layout(core::DType::bf16, extent);
    operands_.push_back({matrix, columns, layout, layout_.reserve(layout.element_count() * size_of(layout.dtype))});
  }
}

Params Planes::split(Params params, std::byte* memory, Stream stream) const {
  if (operands_.empty()) return params;
  constexpr int kStoredByThread = kSplitColumns * kF32Planes;
  Splittings splittings{};
  for (size_t index = 0; index < operands_.size(); ++index) {
    const auto& [matrix, columns, layout, part] = operands_[index];
    splittings[index] = {params.*matrix,
                         matrix_at(part.in(memory), layout),
                         columns,
                         static_cast<int>(layout.element_count() / kStoredByThread),
                         make_divisor(layout.extent.column / kStoredByThread),
                         make_divisor(layout.extent.row),
                         make_divisor(layout.extent.head)};
    params.*matrix = splittings[index].to;
  }
  const EntryPoint kernel = split_planes_kernel();
  const int threads = std::ranges::max(splittings, {}, &Splitting::threads).threads;
  launch(kernel, {divide_up(threads, kernel.threads), static_cast<int>(operands_.size())}, stream, splittings);
  return params;
}

}  // namespace anyattn::cuda::sm90
