#pragma once

#include <array>
#include <cstddef>

#include "core/format.hpp"
#include "cpu/arena.hpp"
#include "cpu/call.hpp"

namespace anyattn::cpu {

enum class Transpose : uint8_t { no, yes };

// Both passes read k and v only through loaders, whatever their format and paging. A loader never reads the keys
// before the sequence's first key in use, nor those that a listed tile leaves out.
class KvLoader {
 public:
  KvLoader(const Call& call, Operand operand, core::Format format, Transpose transpose, Arena& arena);

  // Gives the tile's keys as the B of a GEMM, transposed if the constructor was told so. The first tile to need a block
  // packs all of it, so a block that no strip sees is never read. About `queries` queries will use the panel.
  [[nodiscard]] Panel panel(const TileInfo& tile, int64_t queries);

  // Says whether the decode GEMMs can read the rows.
  [[nodiscard]] bool suits_decode_gemms() const {
    return tensor_.stride.column == 1 &&
           (format_.is_quantised() ? dim_ % rules::kBlockElements == 0 : dim_ >= kDecodeStep);
  }

  // Lists the tile's rows where they lie, for a decode GEMM. The first key in use stands in for those before it, and
  // there must be one. The list lasts until the next list or panel.
  [[nodiscard]] RowList list(const TileInfo& tile) const { return list(tile, tile.keys); }
  [[nodiscard]] RowList list(const GqaGroup& group, Range keys) const;

  // The next panel is packed anew. Two lists of keys may differ although their tiles have the same bounds.
  void forget_panel() { source_ = {-1}; }

  void prefetch(const GqaGroup& group, Range keys, Prefetcher& prefetcher) const;

  // Gives the memory of an f32 panel that has been packed.
  [[nodiscard]] Lines panel_lines() const {
    const int depth = transpose_ == Transpose::yes ? dim_ : call_.block_kv;
    return panel_.data == pack_buffer_ ? Lines(pack_buffer_, 1, depth * panel_.depth_bytes, 0) : Lines{};
  }

 private:
  // Gives the rows from keys.lo to the end of its page or of `keys`, whichever comes first.
  [[nodiscard]] Matrix first_run(const GqaGroup& group, Range keys) const;

  [[nodiscard]] RowList list(const TileInfo& tile, Range keys) const;
  [[nodiscard]] RowList finish_list(int count) const;

  // Gives the rows of the tile's block where they lie. It copies them together if they lie apart or need zeros for keys
  // not in use, and as f32 if they hold blocks.
  [[nodiscard]] Matrix gather(const TileInfo& tile) const;

  const Call& call_;
  const Tensor& tensor_;
  const core::FormatTraits& format_;
  int dim_;
  Transpose transpose_;
  const std::byte** rows_;
  std::byte* gathered_;
  std::byte* pack_buffer_;
  std::array<int64_t, 5> source_{-1};  // These numbers decide what panel_ holds. At first it holds nothing.
  Panel panel_{};
};

}  // namespace anyattn::cpu
