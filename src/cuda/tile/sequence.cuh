// These functions find one sequence's rows and keys. Whatever the lengths and offsets on the device hold, the rows
// named here lie inside the tensors. A bad sequence uses none of its rows, and all of them are written as NaN.
#pragma once

#include "cuda/params.hpp"
#include "cuda/ptx/math.cuh"
#include "rules/indices.h"
#include "rules/paging.h"
#include "rules/sequence.h"

namespace anyattn::cuda {

// This word is NaN as an f32, and as a pair of either 16-bit type.
inline constexpr uint32_t kNanBits = 0x7fff7fffU;

struct Sequence {
  // In a varlen batch, -1 and params.batch stand for the rows before the first offset and after the last.
  int batch_index;
  int q_begin, q_span;  // These rows of q include padding, and all of them are written.
  int kv_begin, kv_span;
  rules::Band band;
  uint32_t filler;  // Unused rows get this result: 0, or kNanBits in a bad sequence.

  ANYATTN_DEVICE bool is_bad() const { return filler != 0; }
};

struct Quotient {
  int quotient, remainder;
};

ANYATTN_DEVICE Quotient divide(unsigned number, Divisor divisor) {
  const unsigned quotient = (__umulhi(number, divisor.multiplier) + number) >> divisor.shift;
  return {static_cast<int>(quotient), static_cast<int>(number - quotient * divisor.value)};
}

ANYATTN_DEVICE int read(const Integers& values, int index) { return __ldca(values.data + index * values.stride); }

ANYATTN_DEVICE bool holds_lengths(const Integers& offsets, int batch, int total) {
  int sum = 0;
#pragma unroll 1
  for (int index = 0; index <= batch && sum <= total; ++index)
    sum = rules::add_to_offset_sum(sum, read(offsets, index), total);
  return rules::offsets_are_lengths(read(offsets, 0), sum, total);
}

// Looks for a bad offset. The whole block calls this, so that a batch of some hundreds waits for memory only once, and
// the offsets then lie in the L1 cache.
ANYATTN_DEVICE bool scan_offsets(const Params& params) {
  if (__builtin_expect(params.cu_seqlens_q.data == nullptr, 1)) return false;
  const bool has_varlen_keys = params.cu_seqlens_k.data != nullptr;
  const Integers of_q = params.cu_seqlens_q;
  const Integers of_k = has_varlen_keys ? params.cu_seqlens_k : of_q;
  const int key_total = has_varlen_keys ? params.kv_len : params.q_len;
  bool bad = false;
  bool starts_late = false;
#pragma unroll 1
  for (int index = threadIdx.x; index <= params.batch; index += blockDim.x) {
    const int2 before{read(of_q, max(index - 1, 0)), read(of_k, max(index - 1, 0))};
    const int2 offset{read(of_q, index), read(of_k, index)};
    bad |= rules::is_bad_offset(max(before.x, 0), offset.x, params.q_len) |
           rules::is_bad_offset(max(before.y, 0), offset.y, key_total);
    starts_late |= index == 0 && (offset.x > 0 || offset.y > 0);
  }
  if (__builtin_expect(starts_late, 0)) {
    bad |= holds_lengths(of_q, params.batch, params.q_len) || holds_lengths(of_k, params.batch, key_total);
  }
  // The vote shows the compiler that the warp agrees. Otherwise all that follows would leave the uniform registers.
  return __any_sync(kWholeWarp, __syncthreads_or(bad));
}

// One whole block calls this, for the kernels that follow.
ANYATTN_DEVICE void record_bad_offsets(const Params& params) {
  const bool bad = scan_offsets(params);
  if (params.bad.offsets != nullptr && threadIdx.x == 0) *params.bad.offsets = bad ? 1 : 0;
}

// The whole block calls this.
ANYATTN_DEVICE bool has_bad_offsets(const Params& params) {
  return params.bad.offsets != nullptr ? __ldca(params.bad.offsets) != 0 : scan_offsets(params);
}

// Bad offsets leave every row before the first sequence. Even if nobody has looked for them, the rows lie inside.
ANYATTN_DEVICE rules::Range rows_of_sequence(const Params& params, const Integers& offsets, int batch_index, int length,
                                             bool bad_offsets) {
  if (offsets.data == nullptr) return {0, length};
  const rules::Range given =
      rules::varlen_rows(batch_index < 0 ? 0 : read(offsets, batch_index),
                         batch_index == params.batch ? length : read(offsets, batch_index + 1), length);
  return bad_offsets ? rules::Range{0, batch_index < 0 ? length : 0} : given;
}

ANYATTN_DEVICE bool is_in_batch(const Params& params, int batch_index) {
  return batch_index >= 0 && batch_index < params.batch;
}

// Gives the sequence as its lengths and offsets describe it, and takes no notice of its pages.
ANYATTN_DEVICE Sequence sequence_by_lengths(const Params& params, int batch_index, bool bad_offsets) {
  const rules::Range q = rows_of_sequence(params, params.cu_seqlens_q, batch_index, params.q_len, bad_offsets);
  const rules::Range kv = rows_of_sequence(params, params.cu_seqlens_k, batch_index, params.kv_len, bad_offsets);
  Sequence sequence{batch_index, q.lo, q.hi - q.lo, kv.lo, kv.hi - kv.lo, {}, bad_offsets ? kNanBits : 0};
  if (!is_in_batch(params, batch_index)) return sequence;
  rules::SequenceArguments given = rules::default_arguments(q, kv, params.has_q_offset, params.q_offset);
  if (params.q_lengths.data != nullptr) given.q_length = read(params.q_lengths, batch_index);
  if (params.kv_lengths.data != nullptr) given.kv_length = read(params.kv_lengths, batch_index);
  if (params.kv_starts.data != nullptr) given.kv_start = read(params.kv_starts, batch_index);
  if (params.q_offsets.data != nullptr) given.q_offset = read(params.q_offsets, batch_index);
  const bool is_bad = bad_offsets || rules::has_bad_length(given);
  if (is_bad) sequence.filler = kNanBits;
  sequence.band = rules::band_of(given, is_bad, params.window_left, params.window_right);
  return sequence;
}

ANYATTN_DEVICE Sequence sequence_of(const Params& params, int batch_index, bool bad_offsets) {
  Sequence sequence = sequence_by_lengths(params, batch_index, bad_offsets);
  if (params.bad.sequences != nullptr && is_in_batch(params, batch_index) &&
      __ldca(params.bad.sequences + batch_index) != 0) {
    sequence.filler = kNanBits;
    sequence.band.rows = sequence.band.keys = sequence.band.start = 0;
  }
  return sequence;
}

// Gives the index of the sequence's first row in RowStats, whose tiles take slots as those of a schedule do.
ANYATTN_DEVICE int64_t row_stats_index(const Params& params, const Sequence& sequence, int head) {
  const int shift = params.row_stats.log2_tile;
  const int64_t slot = params.cu_seqlens_q.data != nullptr
                           ? (sequence.q_begin >> shift) + sequence.batch_index + 1
                           : int64_t{sequence.batch_index} * (((params.q_len - 1) >> shift) + 1);
  return head * params.row_stats.length + (slot << shift);
}

ANYATTN_DEVICE int64_t index_of(const Strided& tensor, int64_t batch_index, int64_t head, int64_t row = 0,
                                int64_t column = 0) {
  return batch_index * tensor.batch + head * tensor.head + row * tensor.row + column * tensor.column;
}

template <class T>
ANYATTN_DEVICE T& element(const Strided& tensor, int batch_index, int head, int row = 0) {
  return static_cast<T*>(tensor.data)[index_of(tensor, batch_index, head, row)];
}

ANYATTN_DEVICE bool is_paged(const Params& params) { return params.pages.table.data != nullptr; }

// Gives where a key below the sequence's length lies in k and v: its index along their batch axis, and its row there.
// That index may be a bad page, so it must go through rules::listed_page before it is used.
ANYATTN_DEVICE rules::PageRow place_of_key(const Params& params, const Sequence& sequence, int key) {
  if (!is_paged(params)) return {sequence.batch_index, sequence.kv_begin + key};
  const Quotient place = divide(key, params.pages.size);
  return {element<int>(params.pages.table, sequence.batch_index, 0, place.quotient), place.remainder};
}

// Looks for a bad page among every `step`th of the sequence's pages in use, from the `first`.
ANYATTN_DEVICE bool scan_pages(const Params& params, const Sequence& sequence, int first, int step) {
  const rules::Range used = rules::pages_in_use(sequence.band, params.pages.size.value);
  bool bad = false;
#pragma unroll 4
  for (int column = used.lo + first; column < used.hi; column += step) {
    bad |= rules::is_bad_page(element<int>(params.pages.table, sequence.batch_index, 0, column), params.pages.count);
  }
  return bad;
}

// These are the rows of one head of one sequence, or a corner of them.
template <class T>
struct Rows {
  T* data;
  int64_t stride;
  int used;  // This many rows count, and the others read as zeros.
  int span;  // This many exist, and those past `used` are written as `filler`.
  int columns;
  uint32_t filler = 0;

  ANYATTN_DEVICE Rows from(int row, int column = 0) const {
    return {data + row * stride + column, stride, used - row, span - row, columns - column, filler};
  }
};

template <class T>
ANYATTN_DEVICE Rows<T> query_rows(const Matrix& matrix, const Sequence& sequence, int head, int columns) {
  const int64_t start = sequence.batch_index * matrix.batch + head * matrix.head + sequence.q_begin * matrix.row;
  return {
      static_cast<T*>(matrix.data) + start, matrix.row, sequence.band.rows, sequence.q_span, columns, sequence.filler};
}

template <class T>
ANYATTN_DEVICE Rows<T> key_rows(const Matrix& matrix, const Sequence& sequence, int kv_head, int columns) {
  const int64_t start = sequence.batch_index * matrix.batch + kv_head * matrix.head + sequence.kv_begin * matrix.row;
  return {
      static_cast<T*>(matrix.data) + start, matrix.row, sequence.band.keys, sequence.kv_span, columns, sequence.filler};
}

}  // namespace anyattn::cuda
