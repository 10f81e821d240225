#include "cuda/host/binding.hpp"

#include <algorithm>
#include <array>
#include <limits>
#include <utility>

#include "core/error.hpp"
#include "core/rounding.hpp"
#include "core/tile_mask.hpp"
#include "cuda/host/staging.hpp"
#include "rules/visibility.h"

namespace anyattn::cuda {
namespace {

using core::Operand;

// These lengths and offsets lie on the device, where tile/sequence.cuh reads them.
constexpr auto kLengths = std::to_array<std::pair<Operand, Integers Params::*>>({
    {Operand::q_lengths, &Params::q_lengths},
    {Operand::kv_lengths, &Params::kv_lengths},
    {Operand::kv_starts, &Params::kv_starts},
    {Operand::q_offsets, &Params::q_offsets},
    {Operand::cu_seqlens_q, &Params::cu_seqlens_q},
    {Operand::cu_seqlens_k, &Params::cu_seqlens_k},
});

// Tells whether a mask's or a bias's rows are whole, aligned vectors.
bool is_in_vectors(const core::TensorLayout& layout, const core::Buffer& buffer) {
  const core::Axes& stride = layout.stride;
  return layout && buffer.aligned_to(core::kVectorBytes) && stride.column == 1 &&
         std::ranges::all_of(
             std::array{layout.extent.column, stride.row, stride.head, stride.batch},
             [&](int64_t elements) { return elements * size_of(layout.dtype) % core::kVectorBytes == 0; });
}

void bind_masks(Params& params, const core::Problem& problem, const core::Buffers& buffers) {
  const auto tensor = [&](Operand operand) { return strided(buffers[operand].pointer(), problem[operand]); };
  params.mask = tensor(Operand::mask);
  params.key_ranges = {tensor(Operand::key_ranges), problem.range_count};
  params.block_mask = {tensor(Operand::block_mask), tensor(Operand::block_patterns), problem.pattern_count};
  params.has_masks = problem.has_masks();
  params.mask_in_vectors = params.mask.row != 0 && is_in_vectors(problem[Operand::mask], buffers[Operand::mask]);
  params.has_mask_pieces =
      params.mask_in_vectors || problem.features.has_any({core::Feature::key_ranges, core::Feature::block_mask});
}

RelativeBias relative_bias_of(const core::Problem& problem, const core::Buffers& buffers) {
  const core::Axes& stride = problem[Operand::relative_bias].stride;
  const auto* const first = buffers[Operand::relative_bias].pointer<const float>();
  if (first == nullptr) return {};
  return {first + (problem.relative_radius * stride.column), stride.head, stride.column, problem.relative_radius};
}

}  // namespace

bool is_varlen(const core::Problem& problem, Side side) {
  return static_cast<bool>(problem[side == Side::queries ? Operand::cu_seqlens_q : Operand::cu_seqlens_k]);
}

bool can_use_tile_mask(const core::Problem& problem) {
  return heads_share_tile_mask(problem) && !problem.has(core::Feature::key_indices);
}

double affordable_bytes(const core::Problem& problem) {
  constexpr double kAlwaysAffordableBytes = 64 << 20;
  constexpr double kTimesTheOperands = 3;
  double bytes = 0;
  for (const Operand operand : {Operand::q, Operand::k, Operand::v, Operand::out})
    bytes += static_cast<double>(problem[operand].element_count()) * size_of(problem[operand].dtype);
  // In backward, each has a gradient of its own size.
  return std::max(kAlwaysAffordableBytes, kTimesTheOperands * bytes * for_pass(problem, 1, 2));
}

int slice_count(const Tiling& tiling, const core::Problem& problem) {
  const int columns = for_pass(problem, problem.value_dim, std::max(problem.head_dim, problem.value_dim));
  return tiling.sliced ? divide_up(columns, tiling.value_dim) : 1;
}

bool holds_aligned_pairs(const core::TensorLayout& layout, const core::Buffer& buffer) {
  const core::Axes& stride = layout.stride;
  return layout && stride.column == 1 && stride.row % 2 == 0 && stride.head % 2 == 0 && stride.batch % 2 == 0 &&
         buffer.aligned_to(uint64_t{2} * size_of(layout.dtype));
}

Matrix matrix_at(void* data, const core::TensorLayout& layout) {
  return {data, layout.stride.batch, layout.stride.head, layout.stride.row};
}

Strided strided(void* data, const core::TensorLayout& layout) {
  return {data, layout.stride.batch, layout.stride.head, layout.stride.row, layout.stride.column, layout.dtype};
}

bool is_banded(const core::Problem& problem) {
  return problem.window_left != rules::kUnbounded || problem.window_right != rules::kUnbounded;
}

bool has_device_lengths(const core::Problem& problem) {
  return std::ranges::any_of(kLengths, [&](const auto& row) { return static_cast<bool>(problem[row.first]); });
}

bool may_have_bad_sequences(const core::Problem& problem) {
  return has_device_lengths(problem) || problem.has(core::Feature::block_mask);
}

Params make_params(const core::Problem& problem, const Cuts& cuts, const core::Buffers& buffers) {
  const auto tensor = [&](Operand operand) { return strided(buffers[operand].pointer(), problem[operand]); };
  Params params{};
  params.lse = tensor(Operand::lse);
  params.d_lse = tensor(Operand::d_lse);
  bind_masks(params, problem, buffers);
  params.relative_bias = relative_bias_of(problem, buffers);
  params.bias = tensor(Operand::bias);
  params.dbias = tensor(Operand::dbias);
  params.alibi_slopes = tensor(Operand::alibi_slopes);
  params.sinks = tensor(Operand::sinks);
  params.dsinks = tensor(Operand::dsinks);
  for (const auto& [operand, member] : kLengths)
    params.*member = {buffers[operand].pointer<const int>(), problem[operand].stride.batch};
  params.pages = {tensor(Operand::page_table), make_divisor(problem.page_size),
                  problem.has(core::Feature::paged) ? problem.page_count : problem.batch};
  params.batch = problem.batch;
  params.heads = problem.heads;
  params.kv_heads = problem.kv_heads;
  params.group_size = make_divisor(problem.group_size());
  params.group_parts = make_divisor(cuts.group_parts);
  params.part_size = problem.group_size() / cuts.group_parts;
  params.packed_heads = make_divisor(cuts.packed_heads);
  params.key_splits = make_divisor(cuts.key_splits);
  params.query_splits = make_divisor(cuts.query_splits);
  params.has_splits = cuts.key_splits > 1 || cuts.query_splits > 1 || cuts.listing || cuts.shares > 0;
  params.q_len = problem.q_len;
  params.kv_len = problem.kv_len;
  params.head_dim = padded_dim(problem.head_dim, problem.compute_type);
  params.value_dim = padded_dim(problem.value_dim, problem.compute_type);
  params.window_left = problem.window_left;
  params.window_right = problem.window_right;
  params.q_offset = problem.q_offset.value_or(0);
  params.has_q_offset = problem.q_offset.has_value() || params.q_offsets.data != nullptr;
  params.has_device_lengths = has_device_lengths(problem);
  params.may_hide_first_keys = problem.may_hide_first_keys();
  params.f32_results = problem[Operand::out].dtype != problem.compute_type;
  params.bias_in_pairs = holds_aligned_pairs(problem[Operand::bias], buffers[Operand::bias]);
  params.bias_in_vectors = cuts.packed_heads == 1 && params.bias.dtype != core::DType::f32 &&
                           is_in_vectors(problem[Operand::bias], buffers[Operand::bias]);
  params.batch_invariant = problem.has(core::Feature::batch_invariant);
  params.scale = problem.scale;
  params.softcap = problem.softcap;
  params.softcap_factor = problem.softcap_factor;
  params.dropout_scale = problem.dropout_scale;
  params.dropout_p_scale = problem.compute_type == core::DType::f16
                               ? std::min(problem.dropout_scale, for_pass(problem, 0x1p7F, 0x1p15F))
                               : 1;
  params.dropout_accum_scale = problem.dropout_scale / params.dropout_p_scale;
  params.dropout_threshold = problem.dropout_threshold;
  params.seed = problem.seed;
  params.device_seed = buffers[Operand::seed].pointer<const uint64_t>();
  return params;
}

Scales make_scales(const core::Problem& problem, const core::Buffers& buffers) {
  const auto tensor = [&](Operand operand) { return strided(buffers[operand].pointer(), problem[operand]); };
  return {tensor(Operand::q_scales), tensor(Operand::k_scales), tensor(Operand::v_scales), problem.v_scale};
}

KeyIndices make_key_indices(const core::Problem& problem, const core::Buffers& buffers) {
  const core::TensorLayout& table = problem[Operand::key_indices];
  return {strided(buffers[Operand::key_indices].pointer(), table), table ? static_cast<int>(table.extent.column) : -1};
}

bool is_v_within_k(const Params& params) {
  const Matrix& k = params.k;
  const Matrix& v = params.v;
  const UnalignedRows& rows_of_k = params.unaligned_k;
  const UnalignedRows& rows_of_v = params.unaligned_v;
  return k.data == v.data && k.batch == v.batch && k.head == v.head && k.row == v.row &&
         params.value_dim <= params.head_dim && rows_of_k.column_stride == rows_of_v.column_stride &&
         rows_of_v.columns <= rows_of_k.columns;
}

int queries_in_tile(const core::Problem& problem, int block_q, int packed_heads) {
  return problem.has(core::Feature::key_indices) ? 1 : block_q / packed_heads;
}

int64_t tile_count(const core::Problem& problem, Side side, int size) {
  const int length = side == Side::queries ? problem.q_len : problem.kv_len;
  // There is a spare slot for each sequence, and for the rows before the first and after the last.
  return is_varlen(problem, side) ? int64_t{length} / size + problem.batch + 2 : divide_up(length, size);
}

int64_t batch_count(const core::Problem& problem, Side side) { return is_varlen(problem, side) ? 1 : problem.batch; }

Schedule make_schedule(const core::Problem& problem, const Gpu& gpu, Side side, int tile_size, const Cuts& cuts) {
  const bool queries = side == Side::queries;
  const int heads = queries ? problem.heads / cuts.packed_heads : problem.kv_heads * cuts.group_parts;
  const int splits = queries ? cuts.key_splits : cuts.query_splits;
  const int size = queries ? queries_in_tile(problem, tile_size, cuts.packed_heads) : tile_size;
  // A work list counts as one sequence's tiles. It has two more than splitting may add, for the rounding of floats.
  const int64_t own_tiles = tile_count(problem, side, size);
  const int64_t tiles =
      cuts.listing ? (own_tiles * batch_count(problem, side)) + cuts.listing->most_more + 2 : own_tiles;
  const int64_t runs = (cuts.listing ? 1 : batch_count(problem, side)) * heads * splits;
  if (tiles > 0 && runs > std::numeric_limits<int32_t>::max() / tiles) {
    throw core::Error(
        ANYATTN_UNSUPPORTED,
        fmt::format("the problem has {} heads of {} tiles, but CUDA's limit is 2^31 - 1 tiles", runs, tiles));
  }

  constexpr int kTailRounds = 4;
  const bool masks_vary = problem.has_masks() && core::tile_mask_extent(problem).row > 1;
  const bool even = !is_banded(problem) && !has_device_lengths(problem) && !masks_vary;
  const int64_t tail =
      even || tiles == 0 ? 0 : std::min(runs, divide_up(int64_t{kTailRounds} * gpu.multiprocessors, tiles));
  return {.listed = nullptr,
          .count = static_cast<int>(tiles * runs),
          .tile_size = make_divisor(size),
          .tiles = make_divisor(tiles),
          .splits = make_divisor(splits),
          .heads = make_divisor(heads),
          .side_by_side = make_divisor(1),
          .first_tail_run = static_cast<int>(runs - tail),
          .tail_runs = make_divisor(tail),
          .last_tile_first = queries};
}

}  // namespace anyattn::cuda
