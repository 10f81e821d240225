#pragma once

#include <atomic>
#include <optional>

#include "cpu/arena.hpp"
#include "cpu/call.hpp"
#include "cpu/key_reader.hpp"
#include "cpu/scores.hpp"

namespace anyattn::cpu {

// Rebuilds a strip's weights against one block of keys, and finds the gradients of its scores. Every gradient of the
// backward pass is a sum over these.
class StripGradients {
 public:
  struct Result {
    Matrix q;
    Matrix d_out;
    Matrix weights;  // after dropout
    Tile d_scores;
  };

  StripGradients(const Setup& setup, Arena& arena);

  // `row_factors` is shared by all threads, and is absent unless an lse may be coarse. It holds what renormalises each
  // row with a coarse lse, or 0 until some thread has needed that. Every thread finds the same value.
  void begin_run(const Tensor& row_factors) { row_factors_ = row_factors; }

  // Fills in every row's factor, for threads that cannot count on the zeros.
  void find_row_factors(const Call& call);

  void begin_block(Range keys);

  // The block's rows of k.
  [[nodiscard]] Matrix keys(const Call& call, const HeadGroup& group) const { return k_.matrix(call, group, block_); }

  // The last strip of `queries`, with the keys of the block that it must multiply.
  [[nodiscard]] Patch last_strip(const Call& call, const HeadGroup& group, QueryRange queries) const;

  // The patch must have keys. The result lasts until the next call.
  Result compute(const Call& call, const Patch& patch);

  // For rules::score_gradient. It overwrites the last result.
  [[nodiscard]] float delta_of(const Call& call, const HeadGroup& group, Query query) const;

  // The sink's share of a row. It too overwrites the last result.
  float sink_probability(const Call& call, const HeadGroup& group, Query query);

  [[nodiscard]] const Scores& scores() const { return scores_; }

 private:
  struct PackedKeys {
    Factor k;
    Factor v;
  };

  // Fills lse_, and says whether any of it is coarse.
  [[nodiscard]] bool load_lse(const Call& call, const HeadGroup& group, Strip strip) const;

  // Sums the strip's probabilities over all its keys. It needs lse_, and discards the block's packed keys.
  void find_row_factors(const Call& call, const HeadGroup& group, Strip strip);

  [[nodiscard]] std::atomic_ref<float> row_factor(const HeadGroup& group, Query query) const {
    return std::atomic_ref(*group.floats(row_factors_, query));
  }

  [[nodiscard]] bool lacks_row_factors(const Patch& patch) const;
  void renormalise(const Patch& patch, const ScoreTile& probabilities) const;

  // Gives the strip's d_out, and fills delta_.
  [[nodiscard]] Matrix load_d_out(const Call& call, const HeadGroup& group, Strip strip) const;

  const Setup& setup_;
  const Routines& routines_;
  Query* queries_;
  float* lse_;
  float* delta_;
  double* sums_;
  Tile out_;
  Tile q_;
  Tile d_out_;
  Tile d_scores_;
  Scores scores_;
  KeyReader k_;
  KeyReader v_;
  std::byte* k_room_;
  std::byte* v_room_;
  std::byte* left_room_;

  Tensor row_factors_;
  Range block_{};
  std::optional<PackedKeys> packed_;  // only once a strip needs them
};

}  // namespace anyattn::cpu
