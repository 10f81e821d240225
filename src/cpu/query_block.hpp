#pragma once

#include "cpu/arena.hpp"
#include "cpu/call.hpp"
#include "cpu/key_reader.hpp"
#include "cpu/scores.hpp"

namespace anyattn::cpu {

// Some queries against a run of keys. Two tasks of the same queries share no block.
struct QueryTask {
  const HeadGroup& group;
  QueryRange queries;
  Range keys;
};

RunningSoftmax make_softmax(int rows, int value_dim, Arena& arena);

// Forward for a block of queries: it packs each block of keys once, and passes strips of its queries over it.
class QueryBlock {
 public:
  QueryBlock(const Setup& setup, Arena& arena);

  // Starts `state` anew.
  void attend(const Call& call, const QueryTask& task, const RunningSoftmax& state) const;

  // Adds the sinks to a state that covers all keys, and writes out and lse.
  void finish(const Call& call, const QueryTask& task, const RunningSoftmax& state) const;

  [[nodiscard]] float score_unit() const { return scores_.unit(); }

 private:
  struct PackedKeys {
    Factor k;
    Factor v;
  };

  void attend_in_place(const Call& call, const QueryTask& task, const Matrix& q, const RunningSoftmax& state) const;
  void attend_packed(const Call& call, const QueryTask& task, const Matrix& q, const RunningSoftmax& state) const;
  void pass_strips(const Call& call, const QueryTask& block, const Factor& q, const RunningSoftmax& state,
                   Lookahead& lookahead) const;
  [[nodiscard]] PackedKeys pack(const Call& call, const QueryTask& block) const;
  [[nodiscard]] Factor weigh(const Call& call, const Patch& patch, const ScoreTile& scores,
                             const RunningSoftmax& state) const;

  const Setup& setup_;
  const core::Problem& problem_;
  const Routines& routines_;
  const Multiplier& multiplier_;
  Query* queries_;
  Tile q_;
  float* lse_;
  Scores scores_;
  KeyReader k_;
  KeyReader v_;
  std::byte* k_room_;
  std::byte* v_room_;
  std::byte* q_room_;
  std::byte* weights_room_;
};

}  // namespace anyattn::cpu
