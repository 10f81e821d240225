#include "cli/run/sequences.hpp"

#include <algorithm>
#include <limits>
#include <vector>

#include "cli/failure.hpp"
#include "cli/run/decode.hpp"

namespace anyattn::cli {
namespace {

void require_lengths(const std::vector<int32_t>& lengths, int64_t rows) {
  for (const int32_t length : lengths) {
    if (length < 0 || length > rows) refuse("it holds ", length, ", outside 0 to the ", rows, " rows there are");
  }
}

int32_t longest_sequence(const std::vector<int32_t>& offsets, int64_t rows) {
  require_lengths(offsets, rows);
  if (!offsets.empty() && offsets.front() != 0) {
    refuse("it begins with ", offsets.front(), ", but must be 0 and then the running sum of the lengths");
  }
  int32_t longest = 0;
  for (size_t index = 1; index < offsets.size(); ++index) {
    const int32_t length = offsets[index] - offsets[index - 1];
    if (length < 0) refuse("it falls from ", offsets[index - 1], " to ", offsets[index], ", but must never decrease");
    longest = std::max(longest, length);
  }
  return longest;
}

int64_t dense_rows(const View& matrix, Layout layout) { return matrix.shape()[layout == Layout::bhsd ? 2 : 1]; }

// For the queries or the keys. Returns the longest packed sequence, or 0.
int32_t check_side(const View& matrix, Layout layout, const Sources::Source* lengths, const Sources::Source* offsets) {
  if (matrix.rank() != (offsets == nullptr ? 4 : 3)) return 0;  // the library refuses it by name
  const int64_t rows = offsets == nullptr ? dense_rows(matrix, layout) : matrix.shape()[0];
  if (lengths != nullptr) concerning(lengths->origin, [&] { require_lengths(decode_integers(lengths->tensor), rows); });
  if (offsets == nullptr) return 0;
  return concerning(offsets->origin, [&] { return longest_sequence(decode_integers(offsets->tensor), rows); });
}

// Entries past a sequence's length may hold anything, as an engine's padding does.
void check_pages(const View& k, Layout layout, const Sources::Source& table, const Sources::Source* lengths) {
  const Shape& shape = table.tensor.shape;
  if (k.rank() != 4 || shape.size() != 2) return;  // the library refuses these by name, and lengths of another batch
  const int64_t page_size = dense_rows(k, layout);
  if (page_size == 0 || shape[1] > std::numeric_limits<int32_t>::max() / page_size) return;
  std::vector<int32_t> keys;
  if (lengths != nullptr) {
    keys = decode_integers(lengths->tensor);
    concerning(lengths->origin, [&] { require_lengths(keys, shape[1] * page_size); });
    if (std::ssize(keys) != shape[0]) return;
  }
  const std::vector<int32_t> pages = decode_integers(table.tensor);
  for (int64_t index = 0; index < std::ssize(pages); ++index) {
    const int64_t entry = table.tensor.column_major ? index % shape[0] : index / shape[1];
    const int64_t column = table.tensor.column_major ? index / shape[0] : index % shape[1];
    if (!keys.empty() && column * page_size >= keys[entry]) continue;
    if (pages[index] < 0 || pages[index] >= k.shape()[0]) {
      refuse(table.origin, ": entry ", entry, " uses page ", pages[index], ", but k has ", k.shape()[0], " pages");
    }
  }
}

}  // namespace

void apply_sequence_tensors(const Sources& sources, Operands& operands, Options& options) {
  const Layout layout = options.layout;
  options.max_seqlen_q = check_side(operands.q, layout, sources.find("q_lengths"), sources.find("cu_seqlens_q"));
  if (const Sources::Source* table = sources.find("page_table")) {
    check_pages(operands.k, layout, *table, sources.find("kv_lengths"));
  } else {
    options.max_seqlen_k = check_side(operands.k, layout, sources.find("kv_lengths"), sources.find("cu_seqlens_k"));
  }

  const Sources::Source* q_offset = sources.find("q_offset");
  if (q_offset == nullptr) return;
  if (options.q_offset) refuse(q_offset->origin, ": --q-offset is given too");
  if (q_offset->tensor.count() == 1) {
    options.q_offset = decode_integers(q_offset->tensor).front();
    operands.q_offsets = {};
  }
}

}  // namespace anyattn::cli
