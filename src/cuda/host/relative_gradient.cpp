#include "cuda/host/relative_gradient.hpp"

#include <algorithm>
#include <array>
#include <bit>

#include "core/error.hpp"
#include "core/rounding.hpp"
#include "cuda/host/binding.hpp"
#include "cuda/passes/passes.hpp"
#include "cuda/sm80/instances.hpp"

namespace anyattn::cuda {

RelativeGradient::RelativeGradient(const core::Problem& problem, const Gpu& gpu)
    : extent_(problem[core::Operand::d_relative_bias].extent) {
  constexpr int64_t kAtomicParts = 8;
  constexpr int64_t kBlocksForEachSm = 8;
  const double most_bytes = std::min<double>(affordable_bytes(problem), Zeroing::kMostElements);
  const int64_t fitting = std::max<int64_t>(static_cast<int64_t>(most_bytes) / bytes(), 1);
  // Under a softcap, the main kernel's dS includes its derivative.
  if (problem.features.has_any({core::Feature::softcap, core::Feature::deterministic})) {
    separate_ = &sm80::instances(problem.compute_type).backward.relative_bias_gradient;
    make_ready(*separate_);
    schedule_ = make_schedule(problem, gpu, Side::queries, separate_->block_q);
    schedule_.first_tail_run = schedule_.count / static_cast<int>(schedule_.tiles.value);
    const int64_t blocks = std::min({divide_up(kBlocksForEachSm * gpu.multiprocessors, extent_.head),
                                     schedule_.count / extent_.head, fitting / RelativeSums::kWarps});
    extent_.row = std::max<int64_t>(blocks, 1) * RelativeSums::kWarps;
  } else {
    extent_.row = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(std::min(fitting, kAtomicParts))));
  }
  if (extent_.head * extent_.row * extent_.column >= Zeroing::kMostElements)
    throw core::Error(ANYATTN_UNSUPPORTED, "relative_bias is too large for CUDA to sum its gradient");
}

RelativeSums RelativeGradient::begin(float* sums, Stream stream) const {
  fill_with_zeros(std::array{Zeroing{strided(sums, core::dense_layout(core::DType::f32, extent_)), extent_}}, stream);
  return {separate_ == nullptr ? sums : nullptr, static_cast<int>(extent_.row)};
}

void RelativeGradient::finish(Params params, float* sums, const Strided& d_relative_bias, Stream stream) const {
  const auto parts = static_cast<int>(extent_.row);
  params.relative_sums = {sums, parts};
  if (separate_ != nullptr) launch(*separate_, {extent_.head, parts / RelativeSums::kWarps}, stream, params, schedule_);
  sum_relative_gradient(params, d_relative_bias, stream);
}

}  // namespace anyattn::cuda
