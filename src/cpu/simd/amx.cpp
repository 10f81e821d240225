// bf16 products on Intel's tile registers, beside the routines of AVX-512 with its bf16 conversions.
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

constexpr int kLinesAhead = 16;  // to fetch for each block: as many misses as a core keeps in flight

// g++ does not tell itself that the tile instructions touch memory.
HWY_INLINE void order_memory() { std::atomic_signal_fence(std::memory_order_seq_cst); }

// Up to two by two tiles of the result, which are registers 0 to 3. The left side passes through 4 and 5, and the right
// through 6 and 7.
template <bool kTall, bool kWide>
struct Block {
  static void load(Tile result) {
    const ptrdiff_t stride = result.stride * kFloatBytes;
    _tile_loadd(0, result.row(0), stride);
    if constexpr (kWide) _tile_loadd(1, result.row(0) + kTileLines, stride);
    if constexpr (kTall) _tile_loadd(2, result.row(kTileLines), stride);
    if constexpr (kTall && kWide) _tile_loadd(3, result.row(kTileLines) + kTileLines, stride);
  }

  static void store(Tile result) {
    const ptrdiff_t stride = result.stride * kFloatBytes;
    _tile_stored(0, result.row(0), stride);
    if constexpr (kWide) _tile_stored(1, result.row(0) + kTileLines, stride);
    if constexpr (kTall) _tile_stored(2, result.row(kTileLines), stride);
    if constexpr (kTall && kWide) _tile_stored(3, result.row(kTileLines) + kTileLines, stride);
  }

  HWY_INLINE static void add_tiles(const Factor& left, const Factor& right) {
    _tile_loadd(4, left.data, kCacheLineBytes);
    _tile_loadd(6, right.data, kCacheLineBytes);
    _tile_dpbf16ps(0, 4, 6);
    if constexpr (kWide) _tile_loadd(7, right.from(kTileLines, 0).data, kCacheLineBytes);
    if constexpr (kWide) _tile_dpbf16ps(1, 4, 7);
    if constexpr (kTall) _tile_loadd(5, left.from(kTileLines, 0).data, kCacheLineBytes);
    if constexpr (kTall) _tile_dpbf16ps(2, 5, 6);
    if constexpr (kTall && kWide) _tile_dpbf16ps(3, 5, 7);
  }

  static void multiply(const Product& product, int row, int column) {
    const Tile result = product.result.from(row, column);
    if (product.update == Update::add) {
      load(result);
    } else {
      _tile_zero(0);
      _tile_zero(1);
      _tile_zero(2);
      _tile_zero(3);
    }
    for (int term = 0; term < product.shape.depth; term += kTileDepth) {
      add_tiles(product.left.from(row, term), product.right.from(column, term));
    }
    store(result);
  }
};

void multiply_tiles(const Product& product) {
  static constexpr std::array kBlocks = {Block<false, false>::multiply, Block<false, true>::multiply,
                                         Block<true, false>::multiply, Block<true, true>::multiply};
  const ProductShape shape = product.shape;
  order_memory();
  for (int row = 0; row < shape.rows; row += 2 * kTileLines) {
    for (int column = 0; column < shape.columns; column += 2 * kTileLines) {
      if (product.lookahead != nullptr) product.lookahead->fetch(kLinesAhead);
      const int size = (shape.rows - row > kTileLines ? 2 : 0) + (shape.columns - column > kTileLines ? 1 : 0);
      kBlocks[size](product, row, column);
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

constexpr Multiplier kTileMultiplier{.key_step = kTileDepth,
                                     .forward_rows = 2 * kTileLines,
                                     .backward_rows = 6 * kTileLines,
                                     .edge_rows = 2 * kTileLines,
                                     .unpacked_rows = 8,
                                     .left = pack_left,
                                     .right_of_tile = pack_right_of_f32,
                                     .right = pack_right_of_bf16,
                                     .multiply = multiply_tiles,
                                     .begin = configure_tiles,
                                     .end = release_tiles};

constexpr Routines with_tiles(Routines routines) {
  routines.advance_softmax_and_pack = advance_softmax_into_tiles;
  routines.multiplier = kTileMultiplier;
  return routines;
}

}  // namespace
}  // namespace anyattn::cpu::HWY_NAMESPACE
HWY_POP_ATTRIBUTES

constinit const anyattn::cpu::Routines anyattn::cpu::kAmxRoutines = HWY_NAMESPACE::with_tiles(HWY_NAMESPACE::kRoutines);
#endif
