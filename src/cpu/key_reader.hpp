#pragma once

#include <cstddef>

#include "cpu/arena.hpp"
#include "cpu/call.hpp"
#include "cpu/tiling.hpp"

namespace anyattn::cpu {

// Finds a block's rows of k or v, whether or not the cache is paged. It never reads those left of the sequence's
// window.
class KeyReader {
 public:
  KeyReader(const Setup& setup, Operand operand, Arena& arena);

  // Gives them where they lie, or copied together if they span pages or need zeros for those left of the window. Like a
  // list, the copy lasts until the next one.
  [[nodiscard]] Matrix matrix(const Call& call, const HeadGroup& group, Range keys) const;

  // The first key in use stands in for those before it. There must be one, and each row must be contiguous.
  [[nodiscard]] RowList list(const Call& call, const HeadGroup& group, Range keys) const;

  void expect(const Call& call, const HeadGroup& group, Range keys, Lookahead& lookahead) const;

 private:
  // The rows from keys.lo to the end of its page, or of `keys`.
  [[nodiscard]] Matrix first_run(const Call& call, const HeadGroup& group, Range keys) const;

  const core::Problem& problem_;
  Operand operand_;
  int columns_;
  const std::byte** rows_;
  std::byte* gathered_;
};

}  // namespace anyattn::cpu
