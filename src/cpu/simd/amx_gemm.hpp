// This runs GEMMs on Intel's tile registers.
#pragma once

#include <array>
#include <atomic>

#include "cpu/simd/bf16_pack.hpp"

// g++'s own macros cast the stride to long, which on Windows is too short for an address.
#if HWY_COMPILER_GCC_ACTUAL && __SIZEOF_LONG__ == 4
#undef _tile_loadd
#undef _tile_stored
#define _tile_loadd(tile, base, stride) asm volatile("tileloadd (%0,%1), %%tmm" #tile::"r"(base), "r"(int64_t{stride}))
#define _tile_stored(tile, base, stride) \
  asm volatile("tilestored %%tmm" #tile ", (%0,%1)" ::"r"(base), "r"(int64_t{stride}) : "memory")
#endif

HWY_PUSH_ATTRIBUTES(HWY_TARGET_STR ",amx-tile,amx-bf16")
namespace anyattn::cpu::HWY_NAMESPACE {

// Each microkernel prefetches this many cache lines, which is as many misses as a core keeps in flight.
inline constexpr int kLinesAhead = 16;

inline constexpr int kKept = -1;  // This stands for the plane that is in the registers already.

// g++ does not tell itself that the tile instructions touch memory.
HWY_INLINE void order_memory() { std::atomic_signal_fence(std::memory_order_seq_cst); }

// This holds up to two by two tiles of C in registers 0 to 3. A passes through 4 and 5, and B through 6 and 7.
template <int kPlanes, bool kTall, bool kWide>
struct TileMicrokernel {
  static void load(Tile c) {
    const ptrdiff_t stride = c.stride * ptrdiff_t{sizeof(float)};
    _tile_loadd(0, c.row(0), stride);
    if constexpr (kWide) _tile_loadd(1, c.row(0) + kTileOuter, stride);
    if constexpr (kTall) _tile_loadd(2, c.row(kTileOuter), stride);
    if constexpr (kTall && kWide) _tile_loadd(3, c.row(kTileOuter) + kTileOuter, stride);
  }

  static void store(Tile c) {
    const ptrdiff_t stride = c.stride * ptrdiff_t{sizeof(float)};
    _tile_stored(0, c.row(0), stride);
    if constexpr (kWide) _tile_stored(1, c.row(0) + kTileOuter, stride);
    if constexpr (kTall) _tile_stored(2, c.row(kTileOuter), stride);
    if constexpr (kTall && kWide) _tile_stored(3, c.row(kTileOuter) + kTileOuter, stride);
  }

  template <int kPlaneOfA, int kPlaneOfB>
  HWY_INLINE static void add_tiles(const Panel& a, const Panel& b) {
    constexpr bool kLoadsA = kPlaneOfA != kKept;
    constexpr bool kLoadsB = kPlaneOfB != kKept;
    if constexpr (kLoadsA) _tile_loadd(4, a.data + kPlaneOfA * kTileBytes, kCacheLineBytes);
    if constexpr (kLoadsB) _tile_loadd(6, b.data + kPlaneOfB * kTileBytes, kCacheLineBytes);
    _tile_dpbf16ps(0, 4, 6);
    if constexpr (kLoadsB && kWide)
      _tile_loadd(7, b.from(kTileOuter, 0).data + kPlaneOfB * kTileBytes, kCacheLineBytes);
    if constexpr (kWide) _tile_dpbf16ps(1, 4, 7);
    if constexpr (kLoadsA && kTall)
      _tile_loadd(5, a.from(kTileOuter, 0).data + kPlaneOfA * kTileBytes, kCacheLineBytes);
    if constexpr (kTall) _tile_dpbf16ps(2, 5, 6);
    if constexpr (kTall && kWide) _tile_dpbf16ps(3, 5, 7);
  }

  // The product of the two second planes is below 2^-14 of the whole. Only a sum that begins anew takes it, since that
  // may be a score, whose error exp magnifies.
  HWY_INLINE static void add_planes(const Panel& a, const Panel& b, Update update) {
    add_tiles<kPlanes - 1, 0>(a, b);
    if constexpr (kPlanes == 2) {
      add_tiles<0, kKept>(a, b);
      add_tiles<kKept, 1>(a, b);
      if (update == Update::overwrite) add_tiles<1, kKept>(a, b);
    }
  }

  static void multiply(const Gemm& gemm, int row, int column) {
    const Tile c = gemm.c.from(row, column);
    if (gemm.update == Update::add) {
      load(c);
    } else {
      _tile_zero(0);
      _tile_zero(1);
      _tile_zero(2);
      _tile_zero(3);
    }
    for (int step = 0; step < gemm.shape.depth; step += kTileDepth) {
      add_planes(gemm.a.from(row, step), gemm.b.from(column, step), gemm.update);
    }
    store(c);
  }
};

template <int kPlanes>
void multiply_tiles(const Gemm& gemm) {
  static constexpr std::array kMicrokernels = {
      TileMicrokernel<kPlanes, false, false>::multiply, TileMicrokernel<kPlanes, false, true>::multiply,
      TileMicrokernel<kPlanes, true, false>::multiply, TileMicrokernel<kPlanes, true, true>::multiply};
  const GemmShape shape = gemm.shape;
  order_memory();
  for (int row = 0; row < shape.rows; row += 2 * kTileOuter) {
    for (int column = 0; column < shape.columns; column += 2 * kTileOuter) {
      if (gemm.prefetcher != nullptr) gemm.prefetcher->fetch(kLinesAhead);
      const int size = (shape.rows - row > kTileOuter ? 2 : 0) + (shape.columns - column > kTileOuter ? 1 : 0);
      kMicrokernels[size](gemm, row, column);
    }
  }
  order_memory();
}

inline void configure_tiles() {
  struct alignas(kCacheLineBytes) Configuration {
    uint8_t palette = 1;
    std::array<uint8_t, 15> reserved{};
    std::array<uint16_t, 16> row_bytes{64, 64, 64, 64, 64, 64, 64, 64};
    std::array<uint8_t, 16> rows{16, 16, 16, 16, 16, 16, 16, 16};
  };
  static constexpr Configuration kFullTiles;
  _tile_loadconfig(&kFullTiles);
}

inline void release_tiles() { _tile_release(); }

}  // namespace anyattn::cpu::HWY_NAMESPACE
HWY_POP_ATTRIBUTES
