// This copies new rows of k and v into a cache, for anyattn_append_kv, and quantises them if the cache is quantised.
#include <algorithm>
#include <array>
#include <cmath>
#include <span>

#include "cpu/backend.hpp"
#include "cpu/call.hpp"
#include "cpu/float_mode.hpp"
#include "rules/formats.h"
#include "rules/paging.h"

namespace anyattn::cpu {
namespace {

using Block = std::span<const float, rules::kBlockElements>;

// The sizes are compared as integers, which vectorises and ranks NaN highest, so that a NaN reaches the block's d.
float extreme_of(Block values) {
  const auto size_of = [](float value) { return static_cast<int>(rules::asuint(value) & 0x7fffffffU); };
  int greatest = 0;
  for (const float value : values) greatest = std::max(greatest, size_of(value));
  return greatest == 0 ? 0 : *std::ranges::find(values, greatest, size_of);
}

// Stores d, and gives each element's code. A product that is not finite, beside a d of 0, infinity or NaN, has code 0.
template <float (*step_of)(float), int (*code_of)(float)>
std::array<uint8_t, rules::kBlockElements> begin_block(Block values, std::byte* block) {
  const float d = step_of(extreme_of(values));
  core::store_float(block, DType::f16, 0, d);
  const float inverse = d == 0 ? 0 : 1 / d;
  std::array<uint8_t, rules::kBlockElements> codes;
  for (size_t index = 0; index < codes.size(); ++index) {
    const float product = values[index] * inverse;
    const bool is_finite = std::isfinite(product);
    const int code = code_of(is_finite ? product : 0);
    codes[index] = static_cast<uint8_t>(is_finite ? code : 0);
  }
  return codes;
}

void store_q8_0(Block values, std::byte* block) {
  const auto codes = begin_block<rules::q8_0_step, rules::q8_0_code>(values, block);
  std::ranges::copy(std::as_bytes(std::span(codes)), block + sizeof(uint16_t));
}

void store_q4_0(Block values, std::byte* block) {
  constexpr int kHalf = rules::kBlockElements / 2;
  const auto codes = begin_block<rules::q4_0_step, rules::q4_0_code>(values, block);
  for (int index = 0; index < kHalf; ++index) {
    block[sizeof(uint16_t) + index] = static_cast<std::byte>(codes[index] | codes[index + kHalf] << 4U);
  }
}

void store_e4m3(std::span<const float> values, float scale, std::byte* to, int64_t stride) {
  for (int64_t index = 0; index < std::ssize(values); ++index) {
    to[index * stride] = static_cast<std::byte>(rules::narrow_to_e4m3(values[index] / (scale == 0 ? 1 : scale)));
  }
}

void quantise_row(const Routines& routines, const Matrix& fresh, core::Format format, float scale, const Matrix& row) {
  for (int column = 0; column < fresh.columns; column += rules::kBlockElements) {
    Matrix piece = fresh;
    piece.data = fresh.at(0, column);
    piece.columns = std::min(fresh.columns - column, rules::kBlockElements);
    std::array<float, rules::kBlockElements> values;
    routines.load(piece, {values.data(), 0});
    std::byte* const to = row.at(0, static_cast<int>(traits_of(format).bytes_of(column)));
    switch (format) {
      case core::Format::e4m3: store_e4m3(std::span(values).first(piece.columns), scale, to, row.column_stride); break;
      case core::Format::q8_0: store_q8_0(values, to); break;
      case core::Format::q4_0: store_q4_0(values, to); break;
      case core::Format::f32:
      case core::Format::f16:
      case core::Format::bf16: unvalidated_dtype();
    }
  }
}

}  // namespace

void append_rows(const core::Append& append, const Routines& routines) {
  const FloatMode mode(Subnormals::keep);
  for (const core::AppendPart& part : append.parts) {
    const Tensor fresh(part.fresh);
    const Tensor cache(part.cache);
    const Tensor scales(part.scales);
    const bool quantises = traits_of(part.format).is_quantised() && fresh.dtype != cache.dtype;
    const core::Axes& extent = part.fresh.layout.extent;
    for (int64_t index = 0; index < extent.batch * extent.row; ++index) {
      const int64_t batch_index = index / extent.row;
      const int64_t row = index % extent.row;
      const int64_t given = append.slot_at(batch_index, row);
      const int slot = rules::narrowed_slot(static_cast<int>(given), static_cast<int>(given >> 32U));
      if (!rules::is_in_cache(slot, append.slot_count)) continue;
      const rules::PageRow place = rules::page_row(slot, append.page_size);
      for (int64_t head = 0; head < extent.head; ++head) {
        const Matrix from = fresh.rows(batch_index, head, row, 1);
        const Matrix to = cache.rows(place.page, head, place.row, 1);
        if (quantises) {
          quantise_row(routines, from, part.format, scales ? *scales.at<float>(batch_index, head) : part.scale, to);
        } else {
          copy_elements(from, to);
        }
      }
    }
  }
}

}  // namespace anyattn::cpu
