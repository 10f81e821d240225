#pragma once

#include <algorithm>
#include <utility>

#include "cpu/arena.hpp"
#include "cpu/call.hpp"

namespace anyattn::cpu {

// This sums dK or dV for one block of keys, a strip of queries at a time.
//
// The head dim lies along the vector lanes, unless it would leave some empty or P and dS would have to be packed
// transposed. The sums are then held transposed, with the keys along the lanes, as they are in P and dS.
class KeyGradient {
 public:
  KeyGradient(const Call& call, int dim, Arena& arena)
      : call_(call),
        dim_(dim),
        is_transposed_(call.routines.gemm.packs_a || dim % kCacheLineFloats != 0),
        sums_(is_transposed_ ? arena.tile(dim, call.block_kv) : arena.tile(call.block_kv, dim)),
        transpose_buffer_(arena.tile(is_transposed_ ? Arena::kPadding : 0, dim)),
        pack_buffer_(arena.pack_buffer(dim, call.block_q)) {}

  void begin(Range block) {
    keys_ = length_of(block);
    is_empty_ = true;
  }

  // Adds X^T Y, where X is the tile's P or dS, and Y is its rows of dO or Q.
  void add(const TileInfo& tile, const Matrix& x, const Matrix& y, std::byte* x_pack_buffer, Prefetcher& prefetcher) {
    const GemmRoutines& gemm = call_.routines.gemm;
    if (tile.columns() < keys_) zero_if_empty();
    const Update update = std::exchange(is_empty_, false) ? Update::overwrite : Update::add;
    if (is_transposed_) {
      const Panel yt = gemm.pack_a(y.transposed(), pack_buffer_);
      const Tile c = sums_.from(0, tile.skipped_keys());
      gemm.multiply({yt, gemm.pack_b(x, x_pack_buffer), {dim_, x.columns, x.rows}, c, update, &prefetcher});
    } else {
      const Panel xt = gemm.pack_a(x.transposed(), x_pack_buffer);
      const Tile c = sums_.from(tile.skipped_keys(), 0);
      gemm.multiply({xt, gemm.pack_b(y, pack_buffer_), {x.columns, dim_, x.rows}, c, update, &prefetcher});
    }
  }

  [[nodiscard]] Lines lines() const {
    const int64_t bytes = (is_transposed_ ? dim_ : keys_) * sums_.stride * int64_t{sizeof(float)};
    return {reinterpret_cast<const std::byte*>(sums_.data), 1, bytes, 0};
  }

  void store(float factor, const Matrix& to) {
    const Routines& routines = call_.routines;
    zero_if_empty();
    if (!is_transposed_) {
      routines.store(sums_, {&factor, 0}, to);
      return;
    }
    for (int first = 0; first < to.rows; first += Arena::kPadding) {
      const Matrix rows = to.slice(first, std::min(to.rows - first, Arena::kPadding));
      routines.load(sums_.from(0, first).matrix(dim_, round_up(rows.rows, kCacheLineFloats)).transposed(),
                    transpose_buffer_);
      routines.store(transpose_buffer_, {&factor, 0}, rows);
    }
  }

 private:
  void zero_if_empty() {
    if (std::exchange(is_empty_, false)) std::fill(sums_.data, sums_.row(is_transposed_ ? dim_ : keys_), 0.0F);
  }

  const Call& call_;
  int dim_;
  bool is_transposed_;
  Tile sums_;
  Tile transpose_buffer_;
  std::byte* pack_buffer_;  // This takes Y.
  int keys_ = 0;
  bool is_empty_ = true;  // The sums then hold anything.
};

}  // namespace anyattn::cpu
