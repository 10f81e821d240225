// These functions combine one row's results over several sets of keys, in a fixed order. A warp takes a row.
#pragma once

#include "cuda/decode/splits.cuh"
#include "cuda/instance.hpp"
#include "cuda/tile/epilogue.cuh"

namespace anyattn::cuda::decode {

// A Partial holds four columns of a row's unnormalised O, and the state to whose max they are scaled.
struct Partial {
  SoftmaxState state;
  float4 values;
};

// Part n has states[n * state_stride], and its values at values + n * value_stride. kAtOnce parts are loaded together.
template <int kAtOnce>
struct Parts {
  const SoftmaxState* states;
  int64_t state_stride;
  const float* values;
  int64_t value_stride;
  int count;

  ANYATTN_DEVICE Partial combined(int column) const {
    Partial whole{{-kInfinity, 0}, {}};
    for (int first = 0; first < count; first += kAtOnce) {
      Partial parts[kAtOnce];
      float new_max = whole.state.max;
#pragma unroll
      for (int n = 0; n < kAtOnce; ++n) {
        const int part = min(first + n, count - 1);
        parts[n] = {states[part * state_stride],
                    *reinterpret_cast<const float4*>(values + part * value_stride + column)};
        new_max = fmaxf(new_max, parts[n].state.max);
      }
      Partial sum{{new_max, 0}, {}};
      add(sum, whole);
#pragma unroll
      for (int n = 0; n < kAtOnce; ++n) add(sum, parts[n], first + n < count ? 1 : 0);
      whole = sum;
    }
    return whole;
  }

  ANYATTN_DEVICE static void add(Partial& sum, const Partial& part, float times = 1) {
    const float factor = times * rules::rescale_factor(part.state.max, sum.state.max);
    sum.state.sum += factor * part.state.sum;
    sum.values = {sum.values.x + factor * part.values.x, sum.values.y + factor * part.values.y,
                  sum.values.z + factor * part.values.z, sum.values.w + factor * part.values.w};
  }
};

ANYATTN_DEVICE QueryRow packed_gqa_row(const Params& params, int kv_head, int row) {
  const Quotient place = divide(row, params.group_size);
  return {place.quotient, static_cast<int>(kv_head * params.group_size.value + place.remainder)};
}

// Writes out and lse. This is the one place where a sink counts.
template <class T, int kAtOnce>
ANYATTN_DEVICE void finish_row(const Params& params, const Sequence& sequence, QueryRow row, Parts<kAtOnce> parts) {
  if (row.query >= sequence.band.rows) parts.count = 0;
  const float sink = sink_of(params, sequence, row.head);
  for (int column = 4 * lane_index(); column < params.value_dim; column += 4 * 32) {
    const auto [state, sum] = parts.combined(column);
    const rules::SoftmaxResult end = finish_softmax(params, rules::merge_softmax(state, {sink, 1}));
    const float4 out{sum.x * end.factor, sum.y * end.factor, sum.z * end.factor, sum.w * end.factor};
    if (!kIsF32<T> && params.f32_results) {
      store_four(query_rows<F32>(params.out, sequence, row.head, 0).from(row.query, column).data, out);
    } else {
      store_four(query_rows<T>(params.out, sequence, row.head, 0).from(row.query, column).data, out);
    }
    if (params.lse.data != nullptr && column == 0)
      element<float>(params.lse, sequence.batch_index, row.head, sequence.q_begin + row.query) = end.lse;
  }
}

ANYATTN_DEVICE int64_t partial_index(const Params& params, const SplitKv& split_kv, int item, int kv_head, int row) {
  return (int64_t{item} * params.kv_heads + kv_head) * split_kv.planned_rows + row;
}

// Finishes the sequences that were split.
template <class T>
struct CombineSplits : DependentLaunch {
  static constexpr int kWarps = 2;
  static constexpr int kThreads = 32 * kWarps;
  static constexpr int kBlocksPerSm = 4;

  ANYATTN_DEVICE static void run(const Params& params, const SplitKv& split_kv) {
    const int64_t index = int64_t{blockIdx.x} * kWarps + warp_index();
    const int row = index % split_kv.planned_rows;
    const int kv_head = index / split_kv.planned_rows % params.kv_heads;
    const int batch_index = index / split_kv.planned_rows / params.kv_heads;
    if (params.has_device_lengths || batch_index >= params.batch) ptx::wait_for_earlier_kernels();
    if (batch_index >= params.batch) return;
    const Sequence sequence = sequence_of(params, batch_index, false);  // Bad offsets leave nothing split.
    const bool even = split_kv.splits == nullptr;
    const int item = even ? batch_index * (split_kv.items / params.batch) : split_kv.first_item[batch_index];
    const int count = even ? even_split_count(params, split_kv, sequence) : split_kv.splits[item].count;
    const int64_t first = partial_index(params, split_kv, item, kv_head, row);
    const int64_t stride = partial_index(params, split_kv, 1, 0, 0);
    ptx::wait_for_earlier_kernels();
    if (count == 1 || row >= packed_gqa_rows(params, sequence)) return;
    finish_row<T>(params, sequence, packed_gqa_row(params, kv_head, row),
                  Parts<16>{reinterpret_cast<const SoftmaxState*>(split_kv.partial_states) + first, stride,
                            split_kv.partial_values + first * params.value_dim, stride * params.value_dim, count});
  }
};

}  // namespace anyattn::cuda::decode
