#pragma once

#include <atomic>

#include "cpu/arena.hpp"
#include "cpu/call.hpp"
#include "cpu/kv_loader.hpp"
#include "cpu/scores.hpp"

namespace anyattn::cpu {

// Backward needs two numbers for each query: its lse, and delta = dO . O - d_lse. A row whose lse is coarse, as
// rules/score.h explains, needs a third, which is the factor that renormalises its P.
class RowStatistics {
 public:
  // All threads share `factors`, which is absent unless an lse may be coarse. A row's factor is 0 until some thread has
  // needed it, and every thread finds the same value. Finding one uses `kt`, and overwrites the tile in `scores`.
  RowStatistics(const Call& call, const Tensor& factors, const Scores& scores, KvLoader& kt, Arena& arena);

  // Finds every row's factor at once, for threads that cannot count on the zeros.
  void find_all_factors();

  // Makes lse() and delta() those of this strip, and finds any factor that it lacks.
  void load(const GqaGroup& group, Strip strip, const Matrix& d_out);
  [[nodiscard]] const float* lse() const { return lse_; }
  [[nodiscard]] const float* delta() const { return delta_; }

  // Multiplies the coarse rows of the strip that was last loaded by their factors.
  void renormalise(const TileInfo& tile, Tile p, Tile ds) const;

  // Gives one head's dsinks. It overwrites lse() and delta().
  [[nodiscard]] float sink_gradient(int head);

 private:
  void load_lse(const GqaGroup& group, Strip strip);
  void load_delta(const GqaGroup& group, Strip strip, const Matrix& d_out) const;
  [[nodiscard]] float sink_probability(int head, float lse) const;

  // The compiler of macOS 14 has no std::atomic_ref.
  [[nodiscard]] std::atomic<float>& factor_of(const GqaGroup& group, Query query) const {
    static_assert(sizeof(std::atomic<float>) == sizeof(float));
    return *reinterpret_cast<std::atomic<float>*>(group.floats(factors_, query));
  }

  // These need the strip's lse to be loaded.
  void find_missing_factors(const GqaGroup& group, Strip strip) const;
  void find_factors(const GqaGroup& group, Strip strip) const;

  const Call& call_;
  const Tensor& factors_;
  const Scores& scores_;
  KvLoader& kt_;
  float* lse_;
  float* delta_;
  bool has_coarse_lse_ = false;
  Tile strip_;  // This holds O while delta is found, and Q while the factors are.
  Tile spare_row_;
  Query* queries_;
  double* sums_;
  std::byte* q_pack_buffer_;
};

}  // namespace anyattn::cpu
