// The operands of AMX products. A tile is 16 lines by 32 terms of bf16, and both sides are packed as whole tiles, in
// the order of their lines and then their terms.
#pragma once

#include <algorithm>
#include <array>

#include "core/rounding.hpp"
#include "cpu/simd/softmax.hpp"
#include "cpu/simd/vector.hpp"

HWY_BEFORE_NAMESPACE();
namespace anyattn::cpu::HWY_NAMESPACE {

inline constexpr int kTileLines = 16;
inline constexpr int kTileDepth = 32;
inline constexpr ptrdiff_t kTileBytes = ptrdiff_t{kTileLines} * kCacheLineBytes;

// A left tile has a row for each line. A right tile has a row for each pair of terms, which holds that pair of every
// line. With a pair taken as one element, each is the other's transpose.
enum class Order : uint8_t { by_lines, by_pairs };

constexpr uint32_t first_bits(int count) { return count >= 32 ? ~0U : (1U << std::max(count, 0)) - 1; }

// Two runs of 16 elements as 32 bf16, the first in the lower half. Elements outside `wanted` are zero, and not read.
HWY_INLINE __m512i read_runs(const float* first, const float* second, uint32_t wanted) {
  return reinterpret_cast<__m512i>(
      _mm512_cvtne2ps_pbh(_mm512_maskz_loadu_ps(wanted >> 16U, second), _mm512_maskz_loadu_ps(wanted, first)));
}

HWY_INLINE __m512i read_runs(const uint16_t* first, const uint16_t* second, uint32_t wanted) {
  const __m512i lower = _mm512_maskz_loadu_epi16(wanted & 0xffffU, first);
  return _mm512_mask_loadu_epi16(lower, wanted & 0xffff0000U, second - kLanes);
}

HWY_INLINE __m512i interleave_halves(__m512i runs) {
  const __m512i order = _mm512_set_epi16(31, 15, 30, 14, 29, 13, 28, 12, 27, 11, 26, 10, 25, 9, 24, 8,  //
                                         23, 7, 22, 6, 21, 5, 20, 4, 19, 3, 18, 2, 17, 1, 16, 0);
  return _mm512_permutexvar_epi16(order, runs);
}

// `lines` by `depth` elements, of which one stride is 1: that of the terms for Order::by_lines.
template <Order kOrder, class Element>
HWY_INLINE void read_tile(const Element* source, int64_t stride, int lines, int depth, Square& tile) {
  HWY_UNROLL(16)
  for (int row = 0; row < kTileLines; ++row) {
    __m512i bits;
    if constexpr (kOrder == Order::by_lines) {
      const Element* const line = source + row * stride;
      bits = read_runs(line, line + kLanes, row < lines ? first_bits(depth) : 0);
    } else {
      const Element* const term = source + 2 * stride * row;
      const uint32_t wanted = first_bits(lines) * ((2 * row < depth ? 1U : 0U) + (2 * row + 1 < depth ? 0x10000U : 0U));
      bits = interleave_halves(read_runs(term, term + stride, wanted));
    }
    tile[row] = Vector{_mm512_castsi512_ps(bits)};
  }
}

template <Order kWanted, Order kGiven, class Element>
HWY_INLINE void pack_tile(const Element* source, int64_t stride, int lines, int depth, std::byte* target) {
  Square tile;
  if (lines == kTileLines && depth == kTileDepth) {
    read_tile<kGiven>(source, stride, kTileLines, kTileDepth, tile);  // constants remove the masks
  } else {
    read_tile<kGiven>(source, stride, lines, depth, tile);
  }
  if constexpr (kWanted != kGiven) transpose(tile);
  HWY_UNROLL(16)
  for (ptrdiff_t row = 0; row < kTileLines; ++row) write(tile[row], reinterpret_cast<float*>(target) + row * kLanes);
}

inline Factor tiles_at(const std::byte* room, int depth) {
  return {room, divide_up(depth, kTileDepth) * kTileBytes / kTileLines, kTileBytes / kTileDepth};
}

// The rows of `source` are the lines.
template <Order kWanted, class Element>
Factor pack(const Matrix source, std::byte* room) {
  std::byte* target = room;
  for (int line = 0; line < source.rows; line += kTileLines) {
    for (int term = 0; term < source.columns; term += kTileDepth, target += kTileBytes) {
      const int lines = std::min(source.rows - line, kTileLines);
      const int depth = std::min(source.columns - term, kTileDepth);
      const Element* const corner =
          reinterpret_cast<const Element*>(source.data) + line * source.row_stride + term * source.column_stride;
      if (source.column_stride == 1) {
        pack_tile<kWanted, Order::by_lines>(corner, source.row_stride, lines, depth, target);
      } else if (source.row_stride == 1) {
        pack_tile<kWanted, Order::by_pairs>(corner, source.column_stride, lines, depth, target);
      } else if constexpr (sizeof(Element) == 2) {
        std::array<Element, size_t{kTileLines} * kTileDepth> gathered{};
        for (int index = 0; index < lines * depth; ++index) {
          gathered[index / depth * kTileDepth + index % depth] =
              corner[index / depth * source.row_stride + index % depth * source.column_stride];
        }
        pack_tile<kWanted, Order::by_lines>(gathered.data(), kTileDepth, kTileLines, kTileDepth, target);
      }
    }
  }
  return tiles_at(room, source.columns);
}

inline Factor pack_left(const Matrix& source, std::byte* room) { return pack<Order::by_lines, float>(source, room); }

inline Factor pack_right_of_f32(const Matrix& source, std::byte* room) {
  return pack<Order::by_pairs, float>(source.transposed(), room);
}

inline Factor pack_right_of_bf16(const Matrix& source, int64_t /*rows*/, std::byte* room) {
  return pack<Order::by_pairs, uint16_t>(source.transposed(), room);
}

// Like WeighInPlace, but into one row of left tiles.
struct WeighIntoTiles {
  std::byte* tiles;

  HWY_INLINE Vector operator()(const ScoreTile& scores, int row, float maximum, Vector to_log2) const {
    const float* const values = scores.values.row(row);
    std::byte* target = tiles + ptrdiff_t{row} * kCacheLineBytes;
    Vector sums = zeros();
    for (int key = 0; key < scores.keys; key += kTileDepth, target += kTileBytes) {
      const Vector first = weights_of(values + key, maximum, to_log2);
      const Vector second = key + kLanes < scores.keys ? weights_of(values + key + kLanes, maximum, to_log2) : zeros();
      _mm512_store_si512(target, reinterpret_cast<__m512i>(_mm512_cvtne2ps_pbh(second.raw, first.raw)));
      sums = hn::Add(sums, hn::Add(first, second));
    }
    return sums;
  }
};

inline Factor advance_softmax_into_tiles(const ScoreTile& scores, const RunningSoftmax& state, std::byte* room) {
  const Factor weights = tiles_at(room, scores.keys);
  for (int first = 0; first < scores.rows; first += kTileLines) {
    advance_rows(scores, state, first, WeighIntoTiles{room + first * weights.line_bytes});
  }
  return weights;
}

}  // namespace anyattn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
