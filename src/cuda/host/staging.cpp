#include "cuda/host/staging.hpp"

#include <algorithm>
#include <array>
#include <utility>

#include "core/rounding.hpp"
#include "cuda/host/binding.hpp"
#include "cuda/host/cost.hpp"
#include "cuda/passes/passes.hpp"

namespace anyattn::cuda {
namespace {

using core::Operand;

constexpr std::array<std::pair<Operand, Matrix Params::*>, 8> kMatrices = {{
    {Operand::q, &Params::q},
    {Operand::k, &Params::k},
    {Operand::v, &Params::v},
    {Operand::out, &Params::out},
    {Operand::d_out, &Params::d_out},
    {Operand::dq, &Params::dq},
    {Operand::dk, &Params::dk},
    {Operand::dv, &Params::dv},
}};

// TMA takes no negative stride, nor one of 2^40 bytes.
bool is_vector_stride(int64_t stride, core::DType dtype) {
  const int64_t bytes = stride * size_of(dtype);
  return bytes >= 0 && bytes < int64_t{1} << 40 && bytes % core::kVectorBytes == 0;
}

core::TensorLayout wanted_layout(const core::Problem& problem, Operand operand) {
  core::Axes extent = problem[operand].extent;
  extent.column = padded_dim(static_cast<int>(extent.column), problem.compute_type);
  return core::dense_layout(dtype_for_kernels(problem, operand), extent);
}

// An axis along which the bias was expanded is copied once.
core::TensorLayout staged_bias(const core::Problem& problem) {
  const core::TensorLayout& given = problem[Operand::bias];
  const core::Axes extent{given.stride.batch == 0 ? 1 : given.extent.batch,
                          given.stride.head == 0 ? 1 : given.extent.head, given.extent.row,
                          padded_dim(problem.kv_len, given.dtype)};
  return core::dense_layout(given.dtype, extent);
}

bool is_ready(const core::Problem& problem, Operand operand) {
  const core::TensorLayout& given = problem[operand];
  if (!given || given.element_count() == 0) return true;
  return given.dtype == dtype_for_kernels(problem, operand) && has_vector_rows(given) &&
         given.extent == wanted_layout(problem, operand).extent;
}

bool is_unaligned_cache(const core::Problem& problem, Operand operand) {
  return (operand == Operand::k || operand == Operand::v) && !is_ready(problem, operand) && problem.reads_a_cache();
}

}  // namespace

bool has_vector_rows(const core::TensorLayout& layout) {
  return layout.vector_aligned && layout.stride.column == 1 &&
         std::ranges::all_of(
             std::array{layout.stride.batch, layout.stride.head, layout.stride.row, layout.extent.column},
             [&](int64_t stride) { return is_vector_stride(stride, layout.dtype); });
}

bool stages_bias(const core::Problem& problem) {
  constexpr double kSavedForEachScore = 0.0006;  // This is in nanoseconds, on the whole GPU.
  constexpr int kFewKeys = 128;                  // The kernels for so few do not read a bias in vectors.
  const core::TensorLayout& bias = problem[Operand::bias];
  if (!bias || bias.dtype != problem.compute_type || size_of(bias.dtype) != 2 || has_vector_rows(bias) ||
      bias.stride.row == 0 || bias.stride.column != 1 || problem.kv_len <= kFewKeys || problem.reads_a_cache())
    return false;
  const double bytes = 2.0 * static_cast<double>(staged_bias(problem).element_count());
  const double scores = 1.0 * problem.batch * problem.heads * problem.q_len * typical_keys_in_use(problem);
  return bytes <= affordable_bytes(problem) && pass_nanoseconds(2 * bytes) < kSavedForEachScore * scores;
}

// k and v stay in their own formats, and out may be f32. The other matrices have the compute type.
core::DType dtype_for_kernels(const core::Problem& problem, Operand operand) {
  const core::DType given = problem[operand].dtype;
  const bool stays =
      operand == Operand::k || operand == Operand::v || (operand == Operand::out && given == core::DType::f32);
  return stays ? given : problem.compute_type;
}

bool has_unaligned_cache(const core::Problem& problem) {
  return is_unaligned_cache(problem, Operand::k) || is_unaligned_cache(problem, Operand::v);
}

int padded_dim(int dim, core::DType dtype) {
  return round_up(dim, static_cast<int>(core::kVectorBytes) / size_of(dtype));
}

Staging::Staging(const core::Problem& problem, WorkspaceLayout& layout, Unstaged unstaged) : problem_(problem) {
  for (const auto& [operand, member] : kMatrices) {
    if (unstaged.has(operand) || is_ready(problem, operand)) continue;
    if (is_unaligned_cache(problem, operand)) {
      unaligned_.push_back(operand);
      continue;
    }
    const core::TensorLayout wanted = wanted_layout(problem, operand);
    copies_.push_back({operand, wanted, layout.reserve(wanted.element_count() * size_of(wanted.dtype))});
  }
  if (stages_bias(problem)) {
    const core::TensorLayout wanted = staged_bias(problem);
    copies_.push_back({Operand::bias, wanted, layout.reserve(wanted.element_count() * size_of(wanted.dtype))});
  }
}

void Staging::bind(Params& params, const core::Buffers& buffers, std::byte* workspace) const {
  for (const auto& [operand, member] : kMatrices) {
    const auto copy = std::ranges::find(copies_, operand, &Copy::operand);
    params.*member = copy == copies_.end() ? matrix_at(buffers[operand].pointer(), problem_[operand])
                                           : matrix_at(copy->part.in(workspace), copy->layout);
  }
  if (const auto copy = std::ranges::find(copies_, Operand::bias, &Copy::operand); copy != copies_.end()) {
    params.bias = strided(copy->part.in(workspace), copy->layout);
    params.bias_in_pairs = true;
    params.bias_in_vectors = params.packed_heads.value == 1;
  }
  for (const Operand operand : unaligned_) {
    const core::TensorLayout& given = problem_[operand];
    (operand == Operand::k ? params.unaligned_k : params.unaligned_v) = UnalignedRows{
        given.stride.column, static_cast<int>(given.extent.column), holds_aligned_pairs(given, buffers[operand])};
  }
}

void Staging::transfer(core::Access access, const core::Buffers& buffers, std::byte* workspace, Stream stream) const {
  std::vector<PaddedCopy> wanted;
  for (const Copy& copy : copies_) {
    if (traits_of(copy.operand).access(problem_.pass) != access) continue;
    const core::TensorLayout& layout = problem_[copy.operand];
    const Strided original = strided(buffers[copy.operand].pointer(), layout);
    const Strided staged = strided(copy.part.in(workspace), copy.layout);
    if (access == core::Access::read) {
      wanted.push_back({original, layout.extent.column, staged, copy.layout.extent});
    } else {
      wanted.push_back({staged, layout.extent.column, original, layout.extent});
    }
  }
  copy_padded(wanted, stream);
}

}  // namespace anyattn::cuda
