// This runs bf16 GEMMs on Intel's tile registers. The other routines are those of AVX-512, with its bf16 conversions.
#ifdef __x86_64__
#define HWY_BASELINE_TARGETS HWY_AVX3_ZEN4

#include <array>
#include <atomic>

#include "cpu/simd/amx_pack.hpp"
#include "cpu/simd/table.hpp"
#include "cpu/targets.hpp"

HWY_PUSH_ATTRIBUTES(HWY_TARGET_STR ",amx-tile,amx-bf16")
namespace anyattn::cpu::HWY_NAMESPACE {
namespace {

// Each microkernel prefetches this many cache lines, which is as many misses as a core keeps in flight.
constexpr int kLinesAhead = 16;

// g++ does not tell itself that the tile instructions touch memory.
HWY_INLINE void order_memory() { std::atomic_signal_fence(std::memory_order_seq_cst); }

// This holds up to two by two tiles of C in registers 0 to 3. A passes through 4 and 5, and B through 6 and 7.
template <bool kTall, bool kWide>
struct Microkernel {
  static void load(Tile c) {
    const ptrdiff_t stride = c.stride * kFloatBytes;
    _tile_loadd(0, c.row(0), stride);
    if constexpr (kWide) _tile_loadd(1, c.row(0) + kTileOuter, stride);
    if constexpr (kTall) _tile_loadd(2, c.row(kTileOuter), stride);
    if constexpr (kTall && kWide) _tile_loadd(3, c.row(kTileOuter) + kTileOuter, stride);
  }

  static void store(Tile c) {
    const ptrdiff_t stride = c.stride * kFloatBytes;
    _tile_stored(0, c.row(0), stride);
    if constexpr (kWide) _tile_stored(1, c.row(0) + kTileOuter, stride);
    if constexpr (kTall) _tile_stored(2, c.row(kTileOuter), stride);
    if constexpr (kTall && kWide) _tile_stored(3, c.row(kTileOuter) + kTileOuter, stride);
  }

  HWY_INLINE static void add_tiles(const Panel& a, const Panel& b) {
    _tile_loadd(4, a.data, kCacheLineBytes);
    _tile_loadd(6, b.data, kCacheLineBytes);
    _tile_dpbf16ps(0, 4, 6);
    if constexpr (kWide) _tile_loadd(7, b.from(kTileOuter, 0).data, kCacheLineBytes);
    if constexpr (kWide) _tile_dpbf16ps(1, 4, 7);
    if constexpr (kTall) _tile_loadd(5, a.from(kTileOuter, 0).data, kCacheLineBytes);
    if constexpr (kTall) _tile_dpbf16ps(2, 5, 6);
    if constexpr (kTall && kWide) _tile_dpbf16ps(3, 5, 7);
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
      add_tiles(gemm.a.from(row, step), gemm.b.from(column, step));
    }
    store(c);
  }
};

void multiply_tiles(const Gemm& gemm) {
  static constexpr std::array kMicrokernels = {Microkernel<false, false>::multiply, Microkernel<false, true>::multiply,
                                               Microkernel<true, false>::multiply, Microkernel<true, true>::multiply};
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

void configure_tiles() {
  struct alignas(kCacheLineBytes) Configuration {
    uint8_t palette = 1;
    std::array<uint8_t, 15> reserved{};
    std::array<uint16_t, 16> row_bytes{64, 64, 64, 64, 64, 64, 64, 64};
    std::array<uint8_t, 16> rows{16, 16, 16, 16, 16, 16, 16, 16};
  };
  static constexpr Configuration kFullTiles;
  _tile_loadconfig(&kFullTiles);
}

void release_tiles() { _tile_release(); }

constexpr GemmRoutines kAmxGemm{.key_step = kTileDepth,
                                .forward_rows = 2 * kTileOuter,
                                .backward_rows = 6 * kTileOuter,
                                .edge_rows = 2 * kTileOuter,
                                .decode_rows = 8,
                                .pack_a = pack_a,
                                .pack_b = pack_b,
                                .pack_kv = pack_bf16_kv,
                                .multiply = multiply_tiles,
                                .begin = configure_tiles,
                                .end = release_tiles};

constexpr Routines with_tiles(Routines routines) {
  routines.online_softmax_and_pack = online_softmax_into_tiles;
  routines.gemm = kAmxGemm;
  return routines;
}

}  // namespace
}  // namespace anyattn::cpu::HWY_NAMESPACE
HWY_POP_ATTRIBUTES

constinit const anyattn::cpu::Routines anyattn::cpu::kAmxRoutines = HWY_NAMESPACE::with_tiles(HWY_NAMESPACE::kRoutines);
#endif
