#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "cpu/architecture.hpp"
#include "cpu/matrix.hpp"

namespace anyattn::cpu {

// These are the cache lines of some rows that are still to be fetched into the second-level cache.
class Lines {
 public:
  Lines() = default;
  Lines(const std::byte* first, int rows, int64_t row_bytes, int64_t stride)
      : next_(first), row_end_(first + row_bytes), row_bytes_(row_bytes), stride_(stride), rows_(rows) {}

  [[nodiscard]] bool is_empty() const { return rows_ == 0; }

  void fetch_one() {
    ANYATTN_PREFETCH(next_, 2);
    next_ += kCacheLineBytes;
    if (next_ < row_end_) [[likely]]
      return;
    row_end_ += stride_;
    next_ = row_end_ - row_bytes_;
    --rows_;
  }

 private:
  const std::byte* next_;
  const std::byte* row_end_;
  int64_t row_bytes_;
  int64_t stride_;
  int rows_;
};

// Lists memory that will be needed soon. A GEMM fetches it a line at a time, which hides the wait behind its
// arithmetic. A core has only so many misses under way, so a burst would stall as the reads themselves do.
class Prefetcher {
 public:
  static constexpr int kCapacity = 32;

  // This is only a hint, so it leaves out rows that are not contiguous, and matrices beyond the capacity. What is added
  // last is fetched first.
  void add(const Matrix& matrix) {
    if (matrix.column_stride != 1 || matrix.rows <= 0) return;
    const int64_t bytes = core::size_of(matrix.dtype);
    if (matrix.row_stride == matrix.columns) {
      add({matrix.data, 1, bytes * matrix.rows * matrix.columns, 0});
    } else {
      add({matrix.data, matrix.row_stride == 0 ? 1 : matrix.rows, bytes * matrix.columns, bytes * matrix.row_stride});
    }
  }

  // A microkernel takes the next lines into its registers, and adds back those that it leaves.
  Lines take() { return count_ > 0 ? pending_[--count_] : Lines{}; }

  void add(const Lines& lines) {
    if (!lines.is_empty() && count_ < kCapacity) pending_[count_++] = lines;
  }

  void fetch(int lines) {
    for (; lines > 0 && count_ > 0; --lines) {
      pending_[count_ - 1].fetch_one();
      if (pending_[count_ - 1].is_empty()) --count_;
    }
  }

 private:
  std::array<Lines, kCapacity> pending_;
  int count_ = 0;
};

}  // namespace anyattn::cpu
