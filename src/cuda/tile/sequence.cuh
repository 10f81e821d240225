// From a position in the grid to a tile of one sequence. Whatever the device-side lengths and offsets hold, the rows
// named here lie inside the tensors. A bad sequence uses none of its rows, and all of them are written as NaN.
#pragma once

#include "cuda/params.hpp"
#include "cuda/ptx/math.cuh"
#include "rules/indices.h"
#include "rules/paging.h"
#include "rules/visibility.h"

namespace anyattn::cuda {

// This word is NaN as an f32, and as a pair of either 16-bit type.
inline constexpr uint32_t kNanBits = 0x7fff7fffU;

struct Sequence {
  int entry;            // -1 and params.batch stand for the packed rows before the first offset and after the last
  int q_begin, q_span;  // its rows of q, padding included: all of them are written
  int kv_begin, kv_span;
  rules::Band band;
  uint32_t filler;  // for the results of its unused rows: 0, or kNanBits in a bad sequence

  ANYATTN_DEVICE bool is_bad() const { return filler != 0; }
};

struct alignas(16) Work {
  Sequence sequence;
  int head;  // of q; or, on the side of the keys, a part of a group
  int kv_head;
  int first;  // the tile's first row or key within the sequence
  bool idle;  // a packed batch has a few more slots than tiles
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

// Whether a packed batch has a bad offset, among every `step`th from the `first`. The whole warp calls this. All the
// loads of a round are independent, so that a small batch waits for memory only once.
ANYATTN_DEVICE bool scan_offsets(const Params& params, int first, int step) {
  const bool packs_keys = params.cu_seqlens_k.data != nullptr;
  const Integers of_q = params.cu_seqlens_q;
  const Integers of_k = packs_keys ? params.cu_seqlens_k : of_q;
  const int key_total = packs_keys ? params.kv_len : params.q_len;
  bool bad = false;
  bool starts_late = false;
#pragma unroll 1
  for (int index = first; index <= params.batch; index += step) {
    const int2 before{read(of_q, max(index - 1, 0)), read(of_k, max(index - 1, 0))};
    const int2 own{read(of_q, index), read(of_k, index)};
    bad |= rules::is_bad_offset(max(before.x, 0), own.x, params.q_len) |
           rules::is_bad_offset(max(before.y, 0), own.y, key_total);
    starts_late |= index == 0 && (own.x > 0 || own.y > 0);
  }
  if (__builtin_expect(starts_late, 0)) {
    bad |= holds_lengths(of_q, params.batch, params.q_len) || holds_lengths(of_k, params.batch, key_total);
  }
  return __any_sync(kWholeWarp, bad);
}

// The whole warp calls this.
ANYATTN_DEVICE bool has_bad_offsets(const Params& params) {
  if (__builtin_expect(params.cu_seqlens_q.data == nullptr, 1)) return false;
  return params.bad.offsets != nullptr ? __ldca(params.bad.offsets) != 0 : scan_offsets(params, threadIdx.x % 32, 32);
}

// Bad offsets leave every row before the first sequence.
ANYATTN_DEVICE rules::Range rows_of_entry(const Params& params, const Integers& offsets, int entry, int length,
                                          bool bad_offsets) {
  if (offsets.data == nullptr) return {0, length};
  const rules::Range given{entry < 0 ? 0 : read(offsets, entry),
                           entry == params.batch ? length : read(offsets, entry + 1)};
  return bad_offsets ? rules::Range{0, entry < 0 ? length : 0} : given;
}

ANYATTN_DEVICE bool is_real_entry(const Params& params, int entry) { return entry >= 0 && entry < params.batch; }

// It takes no notice of the pages.
ANYATTN_DEVICE Sequence sequence_by_lengths(const Params& params, int entry, bool bad_offsets) {
  const rules::Range q = rows_of_entry(params, params.cu_seqlens_q, entry, params.q_len, bad_offsets);
  const rules::Range kv = rows_of_entry(params, params.cu_seqlens_k, entry, params.kv_len, bad_offsets);
  Sequence sequence{entry, q.lo, q.hi - q.lo, kv.lo, kv.hi - kv.lo, {}, bad_offsets ? kNanBits : 0};
  if (!is_real_entry(params, entry)) return sequence;
  const auto length = [&](const Integers& given, int span) {
    return given.data == nullptr ? span : read(given, entry);
  };
  int rows = length(params.q_lengths, sequence.q_span);
  int keys = length(params.kv_lengths, sequence.kv_span);
  if (bad_offsets || rules::is_bad_length(rows, sequence.q_span) || rules::is_bad_length(keys, sequence.kv_span)) {
    sequence.filler = kNanBits;
    rows = keys = 0;
  }
  int offset = params.has_q_offset ? params.q_offset : keys - rows;
  if (params.q_offsets.data != nullptr) offset = read(params.q_offsets, entry);
  sequence.band = rules::make_band(rows, keys, offset, params.window_left, params.window_right);
  return sequence;
}

ANYATTN_DEVICE Sequence sequence_of(const Params& params, int entry, bool bad_offsets) {
  Sequence sequence = sequence_by_lengths(params, entry, bad_offsets);
  if (params.bad.pages != nullptr && is_real_entry(params, entry) && __ldca(params.bad.pages + entry) != 0) {
    sequence.filler = kNanBits;
    sequence.band.rows = sequence.band.keys = 0;
  }
  return sequence;
}

// Giving each packed sequence one spare slot lets its first slot follow from its offset alone, with no prefix sum.
ANYATTN_DEVICE int first_slot(int entry, int begin, int tile_size) { return begin / tile_size + entry + 1; }

ANYATTN_DEVICE int entry_of_slot(const Params& params, const Integers& offsets, int slot, int tile_size) {
  int lo = -1;
  int hi = params.batch;
  while (lo < hi) {
    const int middle = lo + (hi - lo + 1) / 2;
    if (first_slot(middle, read(offsets, middle), tile_size) <= slot) {
      lo = middle;
    } else {
      hi = middle - 1;
    }
  }
  return lo;
}

template <Side kSide, int kTileSize>
ANYATTN_DEVICE Work locate(const Params& params, const Schedule& schedule, unsigned index, bool bad_offsets) {
  constexpr bool kQueries = kSide == Side::queries;
  const int into_tail = index - schedule.first_tail_plane * schedule.tiles.value;
  const bool in_tail = into_tail >= 0;
  const Quotient place = in_tail ? divide(into_tail, schedule.tail_planes) : divide(index, schedule.tiles);
  const Quotient plane = divide(in_tail ? schedule.first_tail_plane + place.remainder : place.quotient, schedule.heads);
  int tile = in_tail ? place.quotient : place.remainder;
  if (schedule.last_tile_first) tile = schedule.tiles.value - 1 - tile;

  const Integers& offsets = kQueries ? params.cu_seqlens_q : params.cu_seqlens_k;
  const bool packed = offsets.data != nullptr;
  // Searching even bad offsets is harmless, and spares the search a wait for the verdict.
  int entry = packed ? entry_of_slot(params, offsets, tile, kTileSize) : plane.quotient;
  if (packed && bad_offsets) entry = -1;
  const Sequence sequence = sequence_of(params, entry, bad_offsets);
  if (packed) tile -= first_slot(entry, kQueries ? sequence.q_begin : sequence.kv_begin, kTileSize);
  const int span = kQueries ? sequence.q_span : sequence.kv_span;
  const bool idle = tile >= (span + kTileSize - 1) / kTileSize;
  const int kv_head = divide(plane.remainder, kQueries ? params.group_size : params.group_parts).quotient;
  return {sequence, plane.remainder, kv_head, idle ? 0 : tile * kTileSize, idle};
}

// The whole warp calls this.
template <Side kSide, int kTileSize>
ANYATTN_DEVICE Work locate(const Params& params, const Schedule& schedule, unsigned index) {
  return locate<kSide, kTileSize>(params, schedule, index, has_bad_offsets(params));
}

// A kernel that starts early must wait before it locates its work only if that reads memory.
ANYATTN_DEVICE void await_lengths(const Params& params) {
  if (params.has_device_lengths) ptx::await_earlier_kernels();
}

template <Side kSide, int kTileSize>
ANYATTN_DEVICE Work locate_and_await(const Params& params, const Schedule& schedule, unsigned index) {
  await_lengths(params);
  const Work work = locate<kSide, kTileSize>(params, schedule, index);
  ptx::await_earlier_kernels();
  return work;
}

// Where the sequence's first row lies in RowTerms, whose tiles take slots as those of a grid do.
ANYATTN_DEVICE int64_t row_terms_index(const Params& params, const Sequence& sequence, int head) {
  const int shift = params.row_terms.log2_tile;
  const int64_t slot = params.cu_seqlens_q.data != nullptr
                           ? (sequence.q_begin >> shift) + sequence.entry + 1
                           : int64_t{sequence.entry} * (((params.q_len - 1) >> shift) + 1);
  return head * params.row_terms.length + (slot << shift);
}

ANYATTN_DEVICE int64_t index_of(const Strided& tensor, int64_t entry, int64_t head, int64_t row = 0,
                                int64_t column = 0) {
  return entry * tensor.batch + head * tensor.head + row * tensor.row + column * tensor.column;
}

template <class T>
ANYATTN_DEVICE T& element(const Strided& tensor, int entry, int head, int row = 0) {
  return static_cast<T*>(tensor.data)[index_of(tensor, entry, head, row)];
}

ANYATTN_DEVICE bool is_paged(const Params& params) { return params.pages.table.data != nullptr; }

// Where a key below the sequence's length lies in k and v: its index along their batch axis, and its row there.
ANYATTN_DEVICE rules::PageRow place_of_key(const Params& params, const Sequence& sequence, int key) {
  if (!is_paged(params)) return {sequence.entry, sequence.kv_begin + key};
  const Quotient place = divide(key, params.pages.size);
  return {rules::listed_page(element<int>(params.pages.table, sequence.entry, 0, place.quotient), params.pages.count),
          place.remainder};
}

// Whether any of the sequence's pages in use is bad, among every `step`th from the `first`.
ANYATTN_DEVICE bool scan_pages(const Params& params, const Sequence& sequence, int first, int step) {
  const rules::Range used = rules::pages_in_use(sequence.band, params.pages.size.value);
  bool bad = false;
#pragma unroll 4
  for (int column = used.lo + first; column < used.hi; column += step) {
    bad |= rules::is_bad_page(element<int>(params.pages.table, sequence.entry, 0, column), params.pages.count);
  }
  return bad;
}

// One head of one sequence, or a corner of it.
template <class T>
struct Rows {
  T* data;
  int64_t stride;
  int used;  // rows that count; the others read as zeros
  int span;  // rows that exist; those past `used` are written as `filler`
  int columns;
  uint32_t filler = 0;

  ANYATTN_DEVICE Rows from(int row, int column = 0) const {
    return {data + row * stride + column, stride, used - row, span - row, columns - column, filler};
  }
};

template <class T>
ANYATTN_DEVICE Rows<T> query_rows(const Matrix& matrix, const Sequence& sequence, int head, int columns) {
  const int64_t start = sequence.entry * matrix.batch + head * matrix.head + sequence.q_begin * matrix.row;
  return {
      static_cast<T*>(matrix.data) + start, matrix.row, sequence.band.rows, sequence.q_span, columns, sequence.filler};
}

template <class T>
ANYATTN_DEVICE Rows<T> key_rows(const Matrix& matrix, const Sequence& sequence, int kv_head, int columns) {
  const int64_t start = sequence.entry * matrix.batch + kv_head * matrix.head + sequence.kv_begin * matrix.row;
  return {
      static_cast<T*>(matrix.data) + start, matrix.row, sequence.band.keys, sequence.kv_span, columns, sequence.filler};
}

}  // namespace anyattn::cuda
