// This family runs forward over k and v in any formats, and with key_indices, on every GPU.
#include "cuda/host/family.hpp"

#include <algorithm>
#include <numeric>
#include <utility>

#include "core/error.hpp"
#include "core/rounding.hpp"
#include "cuda/gather/arguments.hpp"
#include "cuda/host/binding.hpp"
#include "cuda/host/filling.hpp"
#include "cuda/host/forward.hpp"
#include "cuda/host/staging.hpp"

namespace anyattn::cuda::gather {
namespace {

using core::Feature;
using core::Operand;

// Works out where the tiles lie in shared memory, as far as that does not depend on addresses.
class TileLayout {
 public:
  TileLayout(const core::Problem& problem, const Tiling& tiling) : problem_(problem), tiling_(tiling) {
    const int element_bytes = size_of(problem.compute_type);
    q_pitch = (round_up(problem.head_dim, rules::kBlockElements) * element_bytes) + kChunkBytes;
    bytes = q_pitch * tiling.block_q;
    k = place(Operand::k, problem.k_format, problem.head_dim, core::kMaxHeadDim);
    v = place(Operand::v, problem.v_format, problem.value_dim, tiling.value_dim);
  }

  int q_pitch;
  int bytes;
  StoredRows k{}, v{};

 private:
  StoredRows place(Operand operand, core::Format format, int columns, int slice_columns) {
    const core::TensorLayout& layout = problem_[operand];
    const core::FormatTraits& traits = traits_of(format);
    const int size = size_of(layout.dtype);
    const Matrix matrix{nullptr, layout.stride.batch * size, layout.stride.head * size, layout.stride.row * size};
    const int padded = round_up(std::min(columns, slice_columns), rules::kBlockElements);
    const auto slice_bytes = static_cast<int>(traits.bytes_of(padded));
    // Every row of the tile begins on a multiple of this.
    const int least = traits.has_blocks() ? 2 : size;
    int64_t alignment = layout.vector_aligned ? kChunkBytes : least;
    for (const int64_t step : {matrix.batch, matrix.head, matrix.row, int64_t{columns > padded ? slice_bytes : 0}})
      alignment = std::gcd(alignment, step);
    const bool is_decodable =
        layout.dtype == problem_.compute_type || (traits.is_quantised() && problem_.compute_type != core::DType::f32);
    const bool is_copied = is_decodable && layout.stride.column == 1 && alignment >= 2;
    const int chunks = is_copied ? chunks_for(slice_bytes, static_cast<int>(alignment))
                                 : chunks_for(padded * size_of(problem_.compute_type), kChunkBytes);
    const int offset = std::exchange(bytes, bytes + (tiling_.block_kv * chunks * kChunkBytes));
    return {matrix,
            layout.stride.column * size,
            format,
            columns,
            static_cast<int>(traits.bytes_of(columns)),
            slice_bytes,
            is_copied,
            make_divisor(chunks),
            offset};
  }

  const core::Problem& problem_;
  const Tiling& tiling_;
};

class Forward final : public ForwardExecutable {
 public:
  Forward(const core::Problem& problem, const Gpu& gpu, const Choice& choice)
      : ForwardExecutable(problem, gpu, choice,
                          {.tile_mask = can_use_tile_mask(problem),
                           .index_check = blocks_need_index_check(problem),
                           .unstaged = {Operand::k, Operand::v}}),
        kernel_(*choice.method),
        layout_(problem, kernel_) {
    // Plans with different needs share the kernel.
    kernel_.shared_bytes = gpu.shared_bytes;
    make_ready(kernel_);
    kernel_.shared_bytes = layout_.bytes;
  }

 private:
  void launch_attention(const Run& run, const Schedule& schedule) const override {
    Arguments arguments{schedule,
                        layout_.k,
                        layout_.v,
                        layout_.q_pitch,
                        make_scales(problem(), run.buffers),
                        make_key_indices(problem(), run.buffers)};
    arguments.k.matrix.data = run.params.k.data;
    arguments.v.matrix.data = run.params.v.data;
    launch(kernel_, {schedule.count, slice_count(kernel_, problem())}, run.stream, run.params, arguments);
  }

  Instance kernel_;
  TileLayout layout_;
};

Candidates list_candidates(const core::Problem& problem) {
  return candidates_from(made_once_for(problem.compute_type, []<class T>(T /*element*/) { return methods<T>(); }));
}

// Several warps share their tiles of K and V if they all have rows. Otherwise the narrowest that needs no slices is
// best, and failing that the widest that fits. It gives null if none does.
const Method* choose(const Candidates& candidates, const core::Problem& problem, const Gpu& gpu) {
  const int queries = problem.has(Feature::key_indices) ? 1 : typical_queries(problem);
  const Instance* best = nullptr;
  const Instance* widest = nullptr;
  for (const Instance* each : candidates) {
    if (TileLayout(problem, *each).bytes > gpu.shared_bytes) continue;
    if (widest == nullptr || each->value_dim > widest->value_dim) widest = each;
    const bool suits = each->value_dim >= problem.value_dim &&
                       (each->block_q == 16 || int64_t{queries} * problem.group_size() > each->block_q / 2);
    if (suits && (best == nullptr || each->block_q > best->block_q)) best = each;
  }
  return static_cast<const Method*>(best != nullptr ? best : widest);
}

int blocks_at_once(const Method& method, const core::Problem& problem, const Gpu& gpu) {
  return resident_blocks(method, TileLayout(problem, method).bytes, gpu);
}

Choice choice_of(const Method& method, const core::Problem& problem, const Gpu& gpu) {
  return filling_choice(method, problem, blocks_at_once(method, problem, gpu), 2 * method.block_kv);
}

BlockCosts costs_of(const Method& method, const core::Problem& problem, const Gpu& gpu) {
  const int warps = method.block_q / 16;
  const double columns = round_up(problem.head_dim, rules::kBlockElements) +
                         round_up(std::min(problem.value_dim, method.value_dim), rules::kBlockElements);
  const double multiplying = columns * (problem.compute_type == core::DType::f32 ? 1.37 : 0.69);
  const double modifying =
      (problem.has(Feature::dropout) ? 57 : 0) + (problem.has(Feature::bias) ? 36 : 0) + (problem.has_masks() ? 38 : 0);
  const bool is_aligned = has_vector_rows(problem[Operand::k]) && has_vector_rows(problem[Operand::v]);
  return {.per_step = (warps * (67 + multiplying + modifying)) + (is_aligned ? 0 : 0.09 * columns),
          .per_work = warps * (210 + (0.81 * columns)),
          .latency = {.waits = {.start = 2930, .per_step = 380},
                      .slowdown = warps == 1 ? 13.2 : 1.6,
                      .blocks_per_sm = blocks_at_once(method, problem, gpu) / gpu.multiprocessors}};
}

// Its costs are fitted to a few queries over a contiguous cache whose rows it copies whole. An unaligned cache is no
// worse in pages.
double nanoseconds(const Candidates& candidates, const core::Problem& problem, const Gpu& gpu) {
  const bool is_scattered = problem.has(Feature::paged) || wants_work_list(problem);
  if (problem.expected_q_len > kFewQueries || (is_scattered && !has_unaligned_cache(problem))) return kNoEstimate;
  const Method* const method = choose(candidates, problem, gpu);
  if (method == nullptr) return kNoEstimate;
  if (const TileLayout layout(problem, *method); !layout.k.is_copied || !layout.v.is_copied) return kNoEstimate;
  return even_nanoseconds(even_load(choice_of(*method, problem, gpu), problem), costs_of(*method, problem, gpu),
                          problem, gpu);
}

std::unique_ptr<Executable> prepare(const Candidates& candidates, const core::Problem& problem, const Gpu& gpu) {
  const Method* const method = choose(candidates, problem, gpu);
  if (method == nullptr) throw core::Error(ANYATTN_UNSUPPORTED, "kernel gather has no tile that fits shared memory");
  return std::make_unique<Forward>(problem, gpu, choice_of(*method, problem, gpu));
}

}  // namespace

Family family() {
  using enum core::Format;
  using enum core::Feature;
  const core::Features features{mask,          bias,         softcap,   alibi,       sinks,      dropout,
                                varlen,        mixed_dtypes, value_dim, wide_heads,  paged,      batch_invariant,
                                mixed_formats, mixed_bias,   scales,    key_indices, key_ranges, block_mask,
                                relative_bias};
  const core::Support support{{core::Pass::forward}, {f32, f16, bf16, e4m3, q8_0, q4_0}, features};
  return {"gather", support, nullptr, list_candidates, nullptr, nanoseconds, prepare};
}

}  // namespace anyattn::cuda::gather
