#pragma once

#include <array>
#include <cstddef>

#include "core/format.hpp"
#include "cpu/arena.hpp"
#include "cpu/call.hpp"

namespace anyattn::cpu {

enum class Transpose : uint8_t { no, yes };

// Both passes read k and v only through loaders, whether or not the cache is paged. A loader never reads the keys
// before the sequence's first key in use.
class KvLoader {
 public:
  KvLoader(const Call& call, Operand operand, core::Format format, Transpose transpose, Arena& arena);

  // Gives the tile's keys as the B of a GEMM, transposed if the constructor was told so. The first tile to need a block
  // packs all of it, so a block that no strip sees is never read. About `queries` queries will use the panel.
  [[nodiscard]] Panel panel(const TileInfo& tile, int64_t queries);

  // Lists the rows where they lie, for a decode GEMM, so each must be contiguous. The first key in use stands in for
  // those before it, and there must be one. The list lasts until the next.
  [[nodiscard]] RowList list(const TileInfo& tile) const;

  void prefetch(const GqaGroup& group, Range keys, Prefetcher& prefetcher) const;

 private:
  // Gives the rows from keys.lo to the end of its page or of `keys`, whichever comes first.
  [[nodiscard]] Matrix first_run(const GqaGroup& group, Range keys) const;

  // Gives the rows where they lie, or copies them together if they span pages or need zeros for keys not in use.
  [[nodiscard]] Matrix gather(const GqaGroup& group, Range keys) const;

  const Call& call_;
  const Tensor& tensor_;
  DType element_type_;
  Transpose transpose_;
  const std::byte** rows_;
  std::byte* gathered_;
  std::byte* pack_buffer_;
  std::array<int64_t, 5> source_{-1};  // These numbers decide what panel_ holds. At first it holds nothing.
  Panel panel_{};
};

}  // namespace anyattn::cpu
