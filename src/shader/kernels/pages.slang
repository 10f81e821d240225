// This kernel checks the entries of the page table that are in use, and puts them in the table, with the lengths that
// say which they are. The grid's axes are the batch and the groups that check one sequence's pages.
#define WRITES_TABLE
#include "shader/kernels/sequence.slang"
#include "shader/kernels/vote.slang"

#define DECLARE(number, operand, member) INPUT(number, int, operand);
ANYATTN_SEQUENCE_OPERANDS(DECLARE)
INPUT(BIND_CU_SEQLENS_Q, int, cu_seqlens_q);
INPUT(BIND_PAGE_TABLE, int, page_table);

int varlen_offset(int index, int otherwise) {
  if (!is_present(params.views[BIND_CU_SEQLENS_Q])) return otherwise;
  return cu_seqlens_q[offset_of(params.views[BIND_CU_SEQLENS_Q], index, 0, 0)];
}

[numthreads(THREADS, 1, 1)]
void main(uint group: SV_GroupID, uint thread: SV_GroupIndex) {
  static const int kRun = kPagesAtOnce * THREADS;
  const Attention call = params.attention;
  const Index place = place_of(group);
  const int batch_index = place.batch;
  const Range rows = varlen_rows(varlen_offset(batch_index, 0), varlen_offset(batch_index + 1, call.q_len), call.q_len);
  SequenceArguments given = default_arguments(rows, {0, call.kv_len}, call.has_q_offset != 0, call.q_offset);
#define READ(number, operand, member) \
  if (is_given(number)) given.member = operand[offset_of(params.views[number], batch_index, 0, 0)];
  ANYATTN_SEQUENCE_OPERANDS(READ)
  const Band band = band_of(given, has_bad_length(given), call.window_left, call.window_right);
  const Range used = pages_in_use(band, params.page_size);

  bool is_bad = false;
  const int stride = call.table.page_groups * kRun;
  [loop] for (int first = used.lo + place.row * kRun + thread; first < used.hi; first += stride) {
    int pages[kPagesAtOnce];
    [ForceUnroll] for (int i = 0; i < kPagesAtOnce; ++i) {
      const int column = lesser(first + i * THREADS, used.hi - 1);
      pages[i] = page_table[offset_of(params.views[BIND_PAGE_TABLE], batch_index, 0, column)];
    }
    [ForceUnroll] for (int i = 0; i < kPagesAtOnce; ++i) {
      const int column = first + i * THREADS;
      is_bad = or(is_bad, is_bad_page(pages[i], params.page_count));
      if (column < used.hi) set_table_word(call.table.pages, first_listed_page(batch_index) + column, pages[i]);
    }
  }
  is_bad = is_true_for_any(is_bad, thread);
  if (thread != 0) return;
  set_table_word(call.table.bad_pages, batch_index * call.table.page_groups + place.row, uint(is_bad));
  if (place.row != 0) return;
#define WRITE(number, operand, member) \
  if (is_given(number)) set_table_word(operand_field(number), batch_index, given.member);
  ANYATTN_SEQUENCE_OPERANDS(WRITE)
}
