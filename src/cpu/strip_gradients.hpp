#pragma once

#include <optional>

#include "cpu/arena.hpp"
#include "cpu/call.hpp"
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

  void begin_block(Range keys);

  // The last strip of `queries`, with the keys of the block that it must multiply.
  [[nodiscard]] Patch last_strip(const Call& call, const HeadGroup& group, QueryRange queries) const;

  // The patch must have keys. The result lasts until the next call.
  Result compute(const Call& call, const Patch& patch);

  // For rules::score_gradient. It overwrites the last result.
  [[nodiscard]] float delta_of(const Call& call, const HeadGroup& group, Query query) const;

  [[nodiscard]] const Scores& scores() const { return scores_; }

 private:
  struct PackedKeys {
    Factor k;
    Factor v;
  };

  // Gives the strip's d_out, and fills delta_.
  [[nodiscard]] Matrix load_d_out(const Call& call, const HeadGroup& group, Strip strip) const;

  const Setup& setup_;
  const Routines& routines_;
  Query* queries_;
  float* lse_;
  float* delta_;
  Tile out_;
  Tile q_;
  Tile d_out_;
  Tile d_scores_;
  Scores scores_;
  std::byte* k_room_;
  std::byte* v_room_;
  std::byte* left_room_;

  Range block_{};
  std::optional<PackedKeys> packed_;  // only once a strip needs them
};

}  // namespace anyattn::cpu
