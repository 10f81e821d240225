#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "cpu/architecture.hpp"
#include "cpu/matrix.hpp"

namespace anyattn::cpu {

// Lists memory that will be needed soon. A GEMM fetches it into the second-level cache a few lines at a time, which
// hides the wait behind its arithmetic. Fetched all at once, it would stall as the reads themselves do.
class Prefetcher {
 public:
  static constexpr int kCapacity = 32;

  // This is only a hint, so it leaves out rows that are not contiguous, and matrices beyond the capacity.
  void add(const Matrix& matrix) {
    if (matrix.column_stride != 1 || matrix.rows <= 0 || count_ == kCapacity) return;
    const int bytes = core::size_of(matrix.dtype);
    pending_[count_++] = {matrix.data, matrix.row_stride * bytes, matrix.columns * bytes,
                          matrix.row_stride == 0 ? 1 : matrix.rows};
  }

  void fetch(int lines) {
    for (; lines > 0 && count_ > 0; --lines) {
      Rows& rows = pending_[count_ - 1];
      ANYATTN_PREFETCH(rows.next + offset_, 2);
      offset_ += kCacheLineBytes;
      if (offset_ < rows.bytes) continue;
      offset_ = 0;
      rows.next += rows.stride;
      if (--rows.count == 0) --count_;
    }
  }

 private:
  struct Rows {
    const std::byte* next;
    int64_t stride;
    int bytes;
    int count;
  };

  std::array<Rows, kCapacity> pending_;
  int count_ = 0;
  int offset_ = 0;
};

}  // namespace anyattn::cpu
