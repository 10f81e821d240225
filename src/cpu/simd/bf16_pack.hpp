// These pack the panels of bf16 GEMMs. A tile spans 16 of the outer axis (A's rows or B's columns) by 32 of the depth,
// as AMX wants it. A panel is made of whole tiles, and those that differ only in depth lie next to each other.
//
// For f16, each tile has two *planes*, whose sum is the value: its first 8 bits, and the next 8.
#pragma once

#include <algorithm>
#include <array>
#include <type_traits>

#include "core/rounding.hpp"
#include "cpu/simd/softmax.hpp"
#include "cpu/simd/vector.hpp"

HWY_BEFORE_NAMESPACE();
namespace anyattn::cpu::HWY_NAMESPACE {

inline constexpr int kTileOuter = 16;
inline constexpr int kTileDepth = 32;
inline constexpr ptrdiff_t kTileBytes = ptrdiff_t{kTileOuter} * kCacheLineBytes;

// A tile of A has a row for each outer index. A tile of B has a row for each pair of steps in depth, which holds that
// pair for every outer index. With a pair taken as one element, each is the other's transpose.
enum class Order : uint8_t { by_outer, by_pairs };

constexpr uint32_t first_bits(int count) { return count >= 32 ? ~0U : (1U << std::max(count, 0)) - 1; }

// Gives a plane of 32 values, the first 16 in its lower half.
template <int kPlanes>
HWY_INLINE __m512i plane_of(Vector first, Vector second, int plane) {
  const auto part = [&](Vector value) HWY_ATTR {
    if constexpr (kPlanes == 1) return value.raw;
    const Vector leading = hn::And(value, hn::BitCast(kFloats, hn::Set(hn::RebindToUnsigned<Floats>(), 0xffff0000U)));
    return (plane == 0 ? leading : hn::Sub(value, leading)).raw;
  };
  return reinterpret_cast<__m512i>(_mm512_cvtne2ps_pbh(part(second), part(first)));
}

// Reads a plane of two runs of 16 elements. Those outside `wanted` are zero, and not read.
template <int kPlanes, class Element>
HWY_INLINE __m512i read_runs(const Element* first, const Element* second, uint32_t wanted, int plane) {
  if constexpr (std::is_same_v<Element, hwy::bfloat16_t>) {
    const __m512i lower = _mm512_maskz_loadu_epi16(wanted & 0xffffU, first);
    return _mm512_mask_loadu_epi16(lower, wanted & 0xffff0000U, second - kLanes);
  } else {
    const auto read_run = [&](const Element* run, __mmask16 lanes) HWY_ATTR {
      if constexpr (std::is_same_v<Element, float>) {
        return Vector{_mm512_maskz_loadu_ps(lanes, run)};
      } else {
        return Vector{_mm512_cvtph_ps(_mm256_maskz_loadu_epi16(lanes, run))};
      }
    };
    return plane_of<kPlanes>(read_run(first, wanted), read_run(second, wanted >> 16U), plane);
  }
}

HWY_INLINE __m512i interleave_halves(__m512i runs) {
  const __m512i order = _mm512_set_epi16(31, 15, 30, 14, 29, 13, 28, 12, 27, 11, 26, 10, 25, 9, 24, 8,  //
                                         23, 7, 22, 6, 21, 5, 20, 4, 19, 3, 18, 2, 17, 1, 16, 0);
  return _mm512_permutexvar_epi16(order, runs);
}

// Reads `outer` by `depth` elements. The depth is contiguous for Order::by_outer, and otherwise the outer axis is.
template <Order kOrder, int kPlanes, class Element>
HWY_INLINE void read_tile(const Element* source, int64_t stride, int outer, int depth, int plane, Square& tile) {
  HWY_UNROLL(16)
  for (int row = 0; row < kTileOuter; ++row) {
    __m512i bits;
    if constexpr (kOrder == Order::by_outer) {
      const Element* const first = source + row * stride;
      bits = read_runs<kPlanes>(first, first + kLanes, row < outer ? first_bits(depth) : 0, plane);
    } else {
      const Element* const first = source + 2 * stride * row;
      const uint32_t wanted = first_bits(outer) * ((2 * row < depth ? 1U : 0U) + (2 * row + 1 < depth ? 0x10000U : 0U));
      bits = interleave_halves(read_runs<kPlanes>(first, first + stride, wanted, plane));
    }
    tile[row] = Vector{_mm512_castsi512_ps(bits)};
  }
}

template <Order kWanted, Order kGiven, int kPlanes, class Element>
HWY_INLINE void pack_tile(const Element* source, int64_t stride, int outer, int depth, std::byte* target) {
  HWY_UNROLL(2)
  for (int plane = 0; plane < kPlanes; ++plane, target += kTileBytes) {
    Square tile;
    if (outer == kTileOuter && depth == kTileDepth) {
      read_tile<kGiven, kPlanes>(source, stride, kTileOuter, kTileDepth, plane, tile);  // Constants remove the masks.
    } else {
      read_tile<kGiven, kPlanes>(source, stride, outer, depth, plane, tile);
    }
    if constexpr (kWanted != kGiven) transpose(tile);
    HWY_UNROLL(16)
    for (ptrdiff_t row = 0; row < kTileOuter; ++row) write(tile[row], reinterpret_cast<float*>(target) + row * kLanes);
  }
}

inline Panel tiles_at(const std::byte* buffer, int depth, int planes) {
  return {buffer, divide_up(depth, kTileDepth) * planes * kTileBytes / kTileOuter, planes * kTileBytes / kTileDepth};
}

// The rows of `source` are the outer axis.
template <Order kWanted, int kPlanes, class Element>
Panel pack(const Matrix source, std::byte* buffer) {
  std::byte* target = buffer;
  for (int row = 0; row < source.rows; row += kTileOuter) {
    for (int step = 0; step < source.columns; step += kTileDepth, target += kPlanes * kTileBytes) {
      const int outer = std::min(source.rows - row, kTileOuter);
      const int depth = std::min(source.columns - step, kTileDepth);
      const Element* const corner =
          reinterpret_cast<const Element*>(source.data) + row * source.row_stride + step * source.column_stride;
      if (source.column_stride == 1) {
        pack_tile<kWanted, Order::by_outer, kPlanes>(corner, source.row_stride, outer, depth, target);
      } else if (source.row_stride == 1) {
        pack_tile<kWanted, Order::by_pairs, kPlanes>(corner, source.column_stride, outer, depth, target);
      } else if constexpr (sizeof(Element) == 2) {
        std::array<Element, size_t{kTileOuter} * kTileDepth> gathered{};
        for (int index = 0; index < outer * depth; ++index) {
          gathered[index / depth * kTileDepth + index % depth] =
              corner[index / depth * source.row_stride + index % depth * source.column_stride];
        }
        pack_tile<kWanted, Order::by_outer, kPlanes>(gathered.data(), kTileDepth, kTileOuter, kTileDepth, target);
      }
    }
  }
  return tiles_at(buffer, source.columns, kPlanes);
}

template <int kPlanes>
Panel pack_a(const Matrix& source, std::byte* buffer) {
  return pack<Order::by_outer, kPlanes, float>(source, buffer);
}

template <int kPlanes>
Panel pack_b(const Matrix& source, std::byte* buffer) {
  return pack<Order::by_pairs, kPlanes, float>(source.transposed(), buffer);
}

template <class Element, int kPlanes>
Panel pack_16_bit_kv(const Matrix& source, int64_t /*rows*/, std::byte* buffer) {
  return pack<Order::by_pairs, kPlanes, Element>(source.transposed(), buffer);
}

// Does what PInPlace does, but writes P into one row of the tiles of A.
template <int kPlanes>
struct PIntoTiles {
  std::byte* tiles;

  HWY_INLINE Vector operator()(const ScoreTile& s, int row, float max, Vector to_log2) const {
    const float* const values = s.values.row(row);
    std::byte* target = tiles + ptrdiff_t{row} * kCacheLineBytes;
    Vector sums = zeros();
    for (int key = 0; key < s.keys; key += kTileDepth) {
      const Vector first = probabilities(values + key, max, to_log2);
      const Vector second = key + kLanes < s.keys ? probabilities(values + key + kLanes, max, to_log2) : zeros();
      HWY_UNROLL(2)
      for (int plane = 0; plane < kPlanes; ++plane, target += kTileBytes)
        _mm512_store_si512(target, plane_of<kPlanes>(first, second, plane));
      sums = hn::Add(sums, hn::Add(first, second));
    }
    return sums;
  }
};

template <int kPlanes>
Panel online_softmax_into_tiles(const ScoreTile& s, const OnlineSoftmax& softmax, std::byte* buffer) {
  const Panel p = tiles_at(buffer, s.keys, kPlanes);
  for (int first = 0; first < s.rows; first += kTileOuter) {
    online_softmax_rows(s, softmax, first, PIntoTiles<kPlanes>{buffer + first * p.outer_bytes});
  }
  return p;
}

}  // namespace anyattn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
