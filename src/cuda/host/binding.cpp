#include "cuda/host/binding.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <limits>
#include <utility>

#include "core/error.hpp"
#include "core/rounding.hpp"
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

bool is_varlen(const core::Problem& problem, Side side) {
  return static_cast<bool>(problem[side == Side::queries ? Operand::cu_seqlens_q : Operand::cu_seqlens_k]);
}

}  // namespace

bool holds_aligned_pairs(const core::TensorLayout& layout, const core::Buffer& buffer) {
  const core::Axes& stride = layout.stride;
  return layout && stride.column == 1 && stride.row % 2 == 0 && stride.head % 2 == 0 && stride.batch % 2 == 0 &&
         buffer.aligned_to(uint64_t{2} * size_of(layout.dtype));
}

Divisor make_divisor(int64_t value) {
  const auto divisor = static_cast<uint64_t>(std::max<int64_t>(value, 1));
  const auto shift = static_cast<uint32_t>(std::bit_width(divisor - 1));
  const uint64_t multiplier = ((((uint64_t{1} << shift) - divisor) << 32U) / divisor) + 1;
  return {static_cast<uint32_t>(divisor), static_cast<uint32_t>(multiplier), shift};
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

Params make_params(const core::Problem& problem, const core::Buffers& buffers) {
  const auto tensor = [&](Operand operand) { return strided(buffers[operand].pointer(), problem[operand]); };
  Params params{};
  params.lse = tensor(Operand::lse);
  params.d_lse = tensor(Operand::d_lse);
  params.mask = tensor(Operand::mask);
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
  params.scale = problem.scale;
  params.softcap = problem.softcap;
  params.softcap_factor = problem.softcap_factor;
  params.dropout_scale = problem.dropout_scale;
  params.dropout_p_scale = std::min(problem.dropout_scale, for_pass(problem, 0x1p7F, 0x1p15F));
  params.dropout_accum_scale = problem.dropout_scale / params.dropout_p_scale;
  params.dropout_threshold = problem.dropout_threshold;
  params.seed = problem.seed;
  params.device_seed = buffers[Operand::seed].pointer<const uint64_t>();
  return params;
}

int64_t tile_count(const core::Problem& problem, Side side, int size) {
  const int length = side == Side::queries ? problem.q_len : problem.kv_len;
  // There is a spare slot for each sequence, and for the rows before the first and after the last.
  return is_varlen(problem, side) ? int64_t{length} / size + problem.batch + 2 : divide_up(length, size);
}

int64_t batch_count(const core::Problem& problem, Side side) { return is_varlen(problem, side) ? 1 : problem.batch; }

Schedule make_schedule(const core::Problem& problem, const Gpu& gpu, Side side, int tile_size, int group_parts) {
  const bool queries = side == Side::queries;
  const int heads = queries ? problem.heads : problem.kv_heads * group_parts;
  const int64_t tiles = tile_count(problem, side, tile_size);
  const int64_t pairs = batch_count(problem, side) * heads;
  if (tiles > 0 && pairs > std::numeric_limits<int32_t>::max() / tiles) {
    throw core::Error(
        ANYATTN_UNSUPPORTED,
        fmt::format("the problem has {} heads of {} tiles, but CUDA's limit is 2^31 - 1 tiles", pairs, tiles));
  }

  constexpr int kTailRounds = 4;
  const bool even = !is_banded(problem) && !has_device_lengths(problem);
  const int64_t tail =
      even || tiles == 0 ? 0 : std::min(pairs, divide_up(int64_t{kTailRounds} * gpu.multiprocessors, tiles));
  return {.count = static_cast<int>(tiles * pairs),
          .tiles = make_divisor(tiles),
          .heads = make_divisor(heads),
          .first_tail_pair = static_cast<int>(pairs - tail),
          .tail_pairs = make_divisor(tail),
          .last_tile_first = queries};
}

}  // namespace anyattn::cuda
