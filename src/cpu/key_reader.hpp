#pragma once

#include <cstddef>

#include "cpu/arena.hpp"
#include "cpu/call.hpp"
#include "cpu/tiling.hpp"

namespace anyattn::cpu {

// Finds a block's rows of k or v for forward, whether or not the cache is paged.
class KeyReader {
 public:
  KeyReader(const Setup& setup, Operand operand, Arena& arena);

  // Where they lie, or copied together if they span pages. Like a list, it lasts until the next one.
  [[nodiscard]] Matrix matrix(const Call& call, const HeadGroup& group, Range keys) const;

  // There must be a key, and each row must be contiguous.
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
