// Most calls that modify scores do so in only one way. Forward has a loop for each, over the tiles that need no
// masking, which leaves out the tests for the other ways and folds what it can into the softmax. Each of these takes a
// fragment of Q K^T, and gives what is still pending.
#pragma once

#include "cuda/tile/scores.cuh"

namespace anyattn::cuda::sm90 {

// Tells whether a factor keeps the order of scores, and neither underflows nor overflows.
ANYATTN_DEVICE bool is_moderate(float factor) { return factor >= 0x1p-60F && factor <= 0x1p60F; }

struct LoneSoftcap {
  const Params& params;

  template <class Tile, class Buffer>
  ANYATTN_DEVICE PendingMap operator()(Tile& scores, const Buffer&) const {
    scores.each([&](float& score, int, int) { score = ptx::coarse_tanh(score * params.softcap_factor); });
    return {params.softcap};
  }
};

struct LoneBias {
  const Params& params;

  template <class Tile, class Buffer>
  ANYATTN_DEVICE NothingPending operator()(Tile& scores, const Buffer& buffer) const {
    buffer.each([&](int r, int c, float bias) { scores(r, c) = fmaf(scores(r, c), params.scale, bias); });
    return {};
  }
};

// Off the diagonal, ALiBi is a term for each row plus one for each column. It takes consecutive tiles.
class LoneAlibi {
 public:
  // Those two terms partly cancel, which a steep slope would show.
  ANYATTN_DEVICE static bool suits(const Params& params, const Head& head) {
    constexpr float kSteepest = 2;
    return has_near_distances(params, head.q_offset) && fabsf(head.alibi_slope) <= kSteepest;
  }

  ANYATTN_DEVICE LoneAlibi(const Params& params, const Head& head, const int (&queries)[2], int first_key)
      : scale_(params.scale), slope_(head.alibi_slope), unscaled_slope_(slope_ * ptx::reciprocal(scale_)) {
#pragma unroll
    for (int r = 0; r < 2; ++r)
      distances_[r] = static_cast<float>(head.q_offset + queries[r] - first_key - lane_column());
  }

  template <class Tile, class Buffer>
  ANYATTN_DEVICE PendingMap operator()(Tile& scores, const Buffer&) {
    const auto crosses = [&](int r) { return distances_[r] > 0 && distances_[r] < Tile::kColumns; };
    PendingMap pending{scale_};
    if (__builtin_expect(__any_sync(kWholeWarp, crosses(0) | crosses(1)), 0)) {
      scores.each([&](float& score, int r, int c) {
        score = fmaf(-unscaled_slope_, fabsf(distances_[r] - static_cast<float>(column_step(c))), score);
      });
    } else {
      scores.each([&](float& score, int r, int c) {
        score = fmaf(distances_[r] > 0 ? unscaled_slope_ : -unscaled_slope_, static_cast<float>(column_step(c)), score);
      });
#pragma unroll
      for (int r = 0; r < 2; ++r) pending.offsets[r] = -slope_ * fabsf(distances_[r]);
    }
#pragma unroll
    for (float& distance : distances_) distance -= Tile::kColumns;
    return pending;
  }

 private:
  float scale_, slope_, unscaled_slope_;
  float distances_[2];  // These go from the lane's first key of the next tile to its rows.
};

// A relative bias is one number in most tiles. It takes consecutive tiles, and loads that number a tile ahead.
template <class Tile>
class LoneRelativeBias {
 public:
  ANYATTN_DEVICE LoneRelativeBias(const Params& params, const Head& head, int first_query, int first_key)
      : params_(params), head_(head), query_(first_query), key_(first_key), bias_(params, head, query_, key_) {}

  template <class Buffer>
  ANYATTN_DEVICE PendingMap operator()(Tile& scores, const Buffer&) {
    PendingMap pending{params_.scale, {bias_.constant(), bias_.constant()}};
    if (__builtin_expect(!bias_.is_constant(params_), 0)) {
      bias_.add_each(scores, params_, params_.scale);
      pending = {};
    }
    bias_ = {params_, head_, query_, key_ += Tile::kColumns};
    return pending;
  }

 private:
  const Params& params_;
  const Head& head_;
  int query_, key_;
  RelativeTile<Tile, true> bias_;
};

// This stands for all the modifiers that a kernel knows.
struct AnyModifiers {};

}  // namespace anyattn::cuda::sm90
