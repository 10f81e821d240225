// The online softmax of a warp's rows, and forward's epilogue.
#pragma once

#include "cuda/tile/scores.cuh"
#include "cuda/tile/store.cuh"

namespace anyattn::cuda {

ANYATTN_DEVICE float finite_or_zero(float reference) { return reference == -kInfinity ? 0 : reference; }

// A row's sum of exp(score) is sum * exp(reference). They stay apart, since beside a huge bias an lse would lose the
// sum.
struct alignas(8) RowTotal {
  float reference;
  float sum;

  // Of this part, in a total with a reference at least as high.
  ANYATTN_DEVICE float weight(float higher) const { return ptx::exp2((reference - finite_or_zero(higher)) * kLog2E); }
};

struct RowEnd {
  float factor;  // that normalises the weighted sum of v
  float lse;
};

// A bad sequence's sink is NaN, which then reaches its lse and out.
ANYATTN_DEVICE float sink_of(const Params& params, const Sequence& sequence, int head) {
  if (sequence.is_bad()) return __uint_as_float(kNanBits);
  const bool has_sink = params.sinks.data != nullptr && is_real_entry(params, sequence.entry);
  return has_sink ? element<float>(params.sinks, 0, head) : -kInfinity;
}

ANYATTN_DEVICE RowEnd end_row(const Params& params, RowTotal keys, float sink) {
  const float reference = fmaxf(keys.reference, sink);
  const float weight = keys.weight(reference);
  const float sum = keys.sum * weight + RowTotal{sink, 1}.weight(reference);
  return {sum == 0 ? 0 : weight * params.dropout_sum_scale * ptx::reciprocal(sum),
          finite_or_zero(reference) + ptx::log2(sum) * (1 / kLog2E)};
}

template <int kRows>
class Softmax {
 public:
  static constexpr int kLaneRows = kRows / 8;

  // A score times `unit` is in natural-log units.
  ANYATTN_DEVICE explicit Softmax(float unit) : unit_(unit) {
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) {
      reference_[r] = -kInfinity;
      shift_[r] = 0;
      sum_[r] = 0;
    }
  }

  // Replaces scores by their weights. Now and then the earlier tiles' weights go out of date, and
  // on_change(corrections) must multiply the rows of their sum.
  template <class Tile, class OnChange>
  ANYATTN_DEVICE void weigh(Tile& scores, const OnChange& on_change) {
    const float factor = unit_ * kLog2E;
    float highest[kLaneRows];
    bool outgrown = huge_;
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) {
      highest[r] = reduce(scores, r, [](float a, float b) { return fmaxf(a, b); });
      outgrown |= (highest[r] - reference_[r]) * factor > kHeadroom;
    }
    if (__builtin_expect(__any_sync(kWholeWarp, outgrown), 0)) {
      float corrections[kLaneRows];
      move_references(highest, factor, corrections);
      if (huge_) scores.each([&](float& score, int r, int) { score -= is_huge(r, factor) ? reference_[r] : 0; });
      on_change(corrections);
    }
    scores.each([&](float& score, int r, int) { score = ptx::exp2(fmaf(score, factor, -shift_[r])); });
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) sum_[r] += reduce(scores, r, [](float a, float b) { return a + b; });
  }

  // The whole warp calls this. A row that is not `used` has seen nothing.
  ANYATTN_DEVICE RowTotal total(int r, bool used = true) const {
    return {used ? __fmul_rn(reference_[r], unit_) : -kInfinity, lanes_sum<4>(used ? sum_[r] : 0)};
  }

  // Normalises `out` and writes it at `first_column`; the tile that begins at column 0 also writes lse.
  template <class T, class Tile>
  ANYATTN_DEVICE void finish(Tile& out, const Params& params, const Sequence& sequence, int head, int first_row,
                             int first_column = 0) const {
    const float sink = sink_of(params, sequence, head);
    float factors[kLaneRows];
    float lses[kLaneRows];
    const int row = first_row + lane_row();
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) {
      const bool used = row + row_step(r) < sequence.band.rows;
      const RowEnd end = end_row(params, total(r, used), sink);
      factors[r] = end.factor;
      lses[r] = end.lse;
    }
    float* const lse =
        static_cast<float*>(params.lse.data) + index_of(params.lse, sequence.entry, head, sequence.q_begin + row);
    const int rows_to_write =
        params.lse.data != nullptr && first_column == 0 && lane_column() == 0 ? sequence.q_span - row : 0;
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) {
      if (row_step(r) < rows_to_write) lse[row_step(r) * params.lse.row] = lses[r];
    }
    out.scale_rows(factors);
    store_result<T>(params, out, [&]<class Element>(Element) {
      return query_rows<Element>(params.out, sequence, head, params.value_dim).from(first_row, first_column);
    });
  }

 private:
  // A row's reference follows its maximum only once that has grown by 2^8, so most tiles rescale nothing.
  static constexpr float kHeadroom = 8;
  // Above this, score * factor - shift no longer cancels well enough in one fused step.
  static constexpr float kHugeShift = 4096;

  // In several chains, so that one's latency hides the others'.
  template <class Tile, class Combine>
  ANYATTN_DEVICE static float reduce(const Tile& tile, int r, const Combine& combine) {
    constexpr int kChains = 4 / kLaneRows;
    float chains[kChains];
#pragma unroll
    for (int c = 0; c < Tile::kLaneColumns; ++c)
      chains[c % kChains] = c < kChains ? tile(r, c) : combine(chains[c % kChains], tile(r, c));
#pragma unroll
    for (int c = kChains - 1; c > 0; --c) chains[c / 2] = combine(chains[c / 2], chains[c]);
    return chains[0];
  }

  ANYATTN_DEVICE bool is_huge(int r, float factor) const {
    return fabsf(finite_or_zero(reference_[r]) * factor) > kHugeShift;
  }

  // Each row decides for itself, so that its bits never depend on its neighbours.
  ANYATTN_DEVICE void move_references(const float (&highest)[kLaneRows], float factor,
                                      float (&corrections)[kLaneRows]) {
    bool huge = false;
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) {
      const float maximum = lanes_max<4>(highest[r]);
      const float growth = (maximum - reference_[r]) * factor;
      corrections[r] = growth > kHeadroom ? ptx::exp2(-growth) : 1;
      sum_[r] *= corrections[r];
      if (growth > kHeadroom) reference_[r] = maximum;
      shift_[r] = is_huge(r, factor) ? 0 : finite_or_zero(reference_[r]) * factor;
      huge |= is_huge(r, factor);
    }
    huge_ = __any_sync(kWholeWarp, huge);
  }

  float unit_;
  float reference_[kLaneRows];  // in score units
  float shift_[kLaneRows];      // in log2 units
  float sum_[kLaneRows];        // of this lane's columns
  bool huge_ = false;
};

}  // namespace anyattn::cuda
