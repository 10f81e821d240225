// This kernel checks the entries of the page table that are in use, and puts them in the table, with the lengths that
// say which they are. The grid's axes are the batch and the groups that check one sequence's pages.
#define WRITES_TABLE
#include "shader/kernels/sequence.slang"
#include "shader/kernels/vote.slang"

INPUT(BIND_PAGE_TABLE, int, page_table);
INPUT(BIND_Q_LENGTHS, int, q_lengths);
INPUT(BIND_KV_LENGTHS, int, kv_lengths);
INPUT(BIND_Q_OFFSETS, int, q_offsets);
INPUT(BIND_CU_SEQLENS_Q, int, cu_seqlens_q);

int given(Input<int> buffer, View view, int batch_index, int otherwise) {
  if (!is_present(view)) return otherwise;
  return buffer[offset_of(view, batch_index, 0, 0)];
}

void put(uint field, int batch_index, int value) {
  if (field != kAbsent) set_table_word(field, batch_index, value);
}

[numthreads(THREADS, 1, 1)]
void main(uint group: SV_GroupID, uint thread: SV_GroupIndex) {
  static const int kRun = kPagesAtOnce * THREADS;
  const Attention call = params.attention;
  const Index place = place_of(group);
  const int batch_index = place.batch;
  const Range rows = varlen_rows(given(cu_seqlens_q, params.views[BIND_CU_SEQLENS_Q], batch_index, 0),
                                 given(cu_seqlens_q, params.views[BIND_CU_SEQLENS_Q], batch_index + 1, call.q_len), call.q_len);
  const Claim claim = {rows, {0, call.kv_len}, given(q_lengths, params.views[BIND_Q_LENGTHS], batch_index, length_of(rows)),
                       given(kv_lengths, params.views[BIND_KV_LENGTHS], batch_index, call.kv_len)};
  const int offset = given(q_offsets, params.views[BIND_Q_OFFSETS], batch_index, claim.usual_offset());
  const Range used = pages_in_use(claim.band(offset, claim.has_bad_length()), params.page_size);

  bool is_bad = false;
  [loop] for (int first = used.lo + place.row * kRun + thread; first < used.hi; first += call.table.page_groups * kRun) {
    int pages[kPagesAtOnce];
    [ForceUnroll] for (int i = 0; i < kPagesAtOnce; ++i) {
      pages[i] = page_table[offset_of(params.views[BIND_PAGE_TABLE], batch_index, 0, lesser(first + i * THREADS, used.hi - 1))];
    }
    [ForceUnroll] for (int i = 0; i < kPagesAtOnce; ++i) {
      const int column = first + i * THREADS;
      is_bad = or(is_bad, is_bad_page(pages[i], params.page_count));
      if (column < used.hi) set_table_word(call.table.pages, batch_index * call.table.pages_batch_stride + column, pages[i]);
    }
  }
  is_bad = is_true_for_any(is_bad, thread);
  if (thread != 0) return;
  set_table_word(call.table.bad_pages, batch_index * call.table.page_groups + place.row, uint(is_bad));
  if (place.row != 0) return;
  put(call.table.q_lengths, batch_index, claim.q_length);
  put(call.table.kv_lengths, batch_index, claim.kv_length);
  put(call.table.q_offsets, batch_index, offset);
}
