// Checks the entries of the page table that are in use, and puts them in the table, with the lengths that say which they
// are. The grid is entries, and along its rows the shares of an entry's pages.
#define WRITES_TABLE
#include "shader/kernels/sequence.slang"
#include "shader/kernels/vote.slang"

INPUT(BIND_PAGE_TABLE, int, page_table);
INPUT(BIND_Q_LENGTHS, int, q_lengths);
INPUT(BIND_KV_LENGTHS, int, kv_lengths);
INPUT(BIND_Q_OFFSETS, int, q_offsets);
INPUT(BIND_CU_SEQLENS_Q, int, cu_seqlens_q);

int given(Input<int> buffer, View view, int entry, int otherwise) {
  if (!is_present(view)) return otherwise;
  return buffer[offset_of(view, entry, 0, 0)];
}

void put(uint field, int entry, int value) {
  if (field != kAbsent) set_table_word(field, entry, value);
}

[numthreads(THREADS, 1, 1)]
void main(uint group: SV_GroupID, uint thread: SV_GroupIndex) {
  static const int kRun = kPagesAtOnce * THREADS;
  const Attention call = params.attention;
  const Index place = place_of(group);
  const int entry = place.batch;
  const Range rows = varlen_rows(given(cu_seqlens_q, params.views[BIND_CU_SEQLENS_Q], entry, 0),
                                 given(cu_seqlens_q, params.views[BIND_CU_SEQLENS_Q], entry + 1, call.q_len), call.q_len);
  const Claim claim = {rows, {0, call.kv_len}, given(q_lengths, params.views[BIND_Q_LENGTHS], entry, length_of(rows)),
                       given(kv_lengths, params.views[BIND_KV_LENGTHS], entry, call.kv_len)};
  const int offset = given(q_offsets, params.views[BIND_Q_OFFSETS], entry, claim.usual_offset());
  const Range used = pages_in_use(claim.band(offset, claim.has_bad_length()), params.page_size);

  bool is_bad = false;
  [loop] for (int first = used.lo + place.row * kRun + thread; first < used.hi; first += call.table.page_shares * kRun) {
    int pages[kPagesAtOnce];
    [ForceUnroll] for (int i = 0; i < kPagesAtOnce; ++i) {
      pages[i] = page_table[offset_of(params.views[BIND_PAGE_TABLE], entry, 0, lesser(first + i * THREADS, used.hi - 1))];
    }
    [ForceUnroll] for (int i = 0; i < kPagesAtOnce; ++i) {
      const int column = first + i * THREADS;
      is_bad = or(is_bad, is_bad_page(pages[i], params.page_count));
      if (column < used.hi) set_table_word(call.table.pages, entry * call.table.pages_per_entry + column, pages[i]);
    }
  }
  is_bad = is_true_for_any(is_bad, thread);
  if (thread != 0) return;
  set_table_word(call.table.bad_pages, entry * call.table.page_shares + place.row, uint(is_bad));
  if (place.row != 0) return;
  put(call.table.q_lengths, entry, claim.q_length);
  put(call.table.kv_lengths, entry, claim.kv_length);
  put(call.table.q_offsets, entry, offset);
}
