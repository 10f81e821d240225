// Combines one row's results over several sets of keys, in a fixed order. A warp takes a row.
#pragma once

#include "cuda/decode/splits.cuh"
#include "cuda/tile/softmax.cuh"

namespace anyattn::cuda::decode {

// Four columns of a row's unnormalised values, and the total against whose reference they are weighed.
struct Partial {
  RowTotal total;
  float4 values;
};

// Part n has totals[n * total_stride], and its values at values + n * value_stride. kAtOnce parts are loaded together.
template <int kAtOnce>
struct Parts {
  const RowTotal* totals;
  int64_t total_stride;
  const float* values;
  int64_t value_stride;
  int count;

  ANYATTN_DEVICE Partial combined(int column) const {
    Partial whole{{-kInfinity, 0}, {}};
    for (int first = 0; first < count; first += kAtOnce) {
      Partial parts[kAtOnce];
      float reference = whole.total.reference;
#pragma unroll
      for (int n = 0; n < kAtOnce; ++n) {
        const int part = min(first + n, count - 1);
        parts[n] = {totals[part * total_stride],
                    *reinterpret_cast<const float4*>(values + part * value_stride + column)};
        reference = fmaxf(reference, parts[n].total.reference);
      }
      Partial sum{{reference, 0}, {}};
      add(sum, whole);
#pragma unroll
      for (int n = 0; n < kAtOnce; ++n) add(sum, parts[n], first + n < count ? 1 : 0);
      whole = sum;
    }
    return whole;
  }

  ANYATTN_DEVICE static void add(Partial& sum, const Partial& part, float times = 1) {
    const float weight = times * part.total.weight(sum.total.reference);
    sum.total.sum += weight * part.total.sum;
    sum.values = {sum.values.x + weight * part.values.x, sum.values.y + weight * part.values.y,
                  sum.values.z + weight * part.values.z, sum.values.w + weight * part.values.w};
  }
};

struct FoldedRow {
  int query;
  int head;

  FoldedRow() = default;

  ANYATTN_DEVICE FoldedRow(const Params& params, int kv_head, int row) {
    const Quotient place = divide(row, params.group_size);
    query = place.quotient;
    head = kv_head * params.group_size.value + place.remainder;
  }
};

// Writes out and lse. This is the one place where a sink counts.
template <class T, int kAtOnce>
ANYATTN_DEVICE void finish_row(const Params& params, const Sequence& sequence, FoldedRow row, Parts<kAtOnce> parts) {
  if (row.query >= sequence.band.rows) parts.count = 0;
  const float sink = sink_of(params, sequence, row.head);
  for (int column = 4 * lane_index(); column < params.value_dim; column += 4 * 32) {
    const auto [total, sum] = parts.combined(column);
    const RowEnd end = end_row(params, total, sink);
    const float4 out{sum.x * end.factor, sum.y * end.factor, sum.z * end.factor, sum.w * end.factor};
    if (!kIsF32<T> && params.f32_results) {
      store_four(query_rows<F32>(params.out, sequence, row.head, 0).from(row.query, column).data, out);
    } else {
      store_four(query_rows<T>(params.out, sequence, row.head, 0).from(row.query, column).data, out);
    }
    if (params.lse.data != nullptr && column == 0)
      element<float>(params.lse, sequence.entry, row.head, sequence.q_begin + row.query) = end.lse;
  }
}

ANYATTN_DEVICE int64_t partial_index(const Params& params, const Sharing& sharing, int item, int kv_head, int row) {
  return (int64_t{item} * params.kv_heads + kv_head) * sharing.planned_rows + row;
}

// Finishes the sequences that were split.
template <class T>
struct MergeSplits {
  static constexpr int kWarps = 2;
  static constexpr int kThreads = 32 * kWarps;
  static constexpr int kBlocksPerSm = 4;
  static constexpr bool kStartsEarly = true;

  ANYATTN_DEVICE static void run(const Params& params, const Sharing& sharing) {
    ptx::let_next_kernel_start();
    const int64_t index = int64_t{blockIdx.x} * kWarps + warp_index();
    const int row = index % sharing.planned_rows;
    const int kv_head = index / sharing.planned_rows % params.kv_heads;
    const int entry = index / sharing.planned_rows / params.kv_heads;
    if (params.has_device_lengths || entry >= params.batch) ptx::await_earlier_kernels();
    if (entry >= params.batch) return;
    const Sequence sequence = sequence_of(params, entry, false);  // bad offsets leave nothing split
    const bool even = sharing.splits == nullptr;
    const int item = even ? entry * (sharing.items / params.batch) : sharing.first_item[entry];
    const int count = even ? even_split_count(params, sharing, sequence) : sharing.splits[item].count;
    const int64_t first = partial_index(params, sharing, item, kv_head, row);
    const int64_t stride = partial_index(params, sharing, 1, 0, 0);
    ptx::await_earlier_kernels();
    if (count == 1 || row >= folded_rows(params, sequence)) return;
    finish_row<T>(params, sequence, {params, kv_head, row},
                  Parts<16>{reinterpret_cast<const RowTotal*>(sharing.partial_totals) + first, stride,
                            sharing.partial_values + first * params.value_dim, stride * params.value_dim, count});
  }
};

}  // namespace anyattn::cuda::decode
