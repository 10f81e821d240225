#pragma once

#include <atomic>
#include <cstdint>
#include <optional>

#include "cpu/arena.hpp"
#include "cpu/call.hpp"
#include "cpu/strip_gradients.hpp"

namespace anyattn::cpu {

// The lowest query whose dq a key block has added to. Blocks go through their queries downwards.
struct alignas(kCacheLineBytes) Progress {
  std::atomic<int64_t> query{INT64_MAX};
};

// One block of keys against some of the queries that see it.
struct KeyTask {
  Range keys;
  QueryRange queries;
  bool wants_dq = true;   // a row's blocks must add to it in order
  bool wants_dkv = true;  // only with all of the block's queries

  // Where another thread may have the neighbouring blocks.
  const Progress* previous = nullptr;
  Progress* own = nullptr;
};

// Holds a block's dk and dv, transposed, while strips of queries pass, and adds each strip's part to dq.
class KeyBlock {
 public:
  KeyBlock(const Setup& setup, StripGradients& strips, Arena& arena);

  // `dq_sums` is f32 with contiguous rows, and may be dq itself.
  void run(const Call& call, const Tensor& dq_sums, const HeadGroup& group, const KeyTask& task);

 private:
  void multiply_strip(const Call& call, const Patch& patch, const KeyTask& task, Lookahead& lookahead);
  void add_transposed(const Matrix& left, const Matrix& right, Tile sums, Lookahead& lookahead) const;
  void add_to_dq(const Call& call, const Tensor& dq_sums, const Patch& patch, Range block) const;
  void store_transposed(Tile sums, float factor, const Matrix& to) const;

  const core::Problem& problem_;
  const Routines& routines_;
  StripGradients& strips_;
  Tile dq_;
  Tile dk_;
  Tile dv_;
  Tile turned_;
  std::byte* k_room_;
  std::byte* left_room_;
  std::byte* scores_room_;
  std::optional<Factor> k_;  // packed once a strip needs it
};

}  // namespace anyattn::cpu
