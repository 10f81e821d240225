#include <algorithm>
#include <array>

#include "core/problem.hpp"
#include "cuda/host/binding.hpp"
#include "cuda/passes/passes.hpp"
#include "cuda/passes/warp_per_item.cuh"

namespace anyattn::cuda {
namespace {

// A block takes a slice of the columns of some rows, and finds where they lie once. Each thread then takes one column
// of a few of them.
struct CopyPadded : DependentLaunch {
  static constexpr int kThreads = core::kMaxHeadDim;
  static constexpr int kBlocksPerSm = 2;
  static constexpr int kInFlight = 16;

  struct Shared {
    int64_t from[kThreads], to[kThreads];
  };

  struct Job : PaddedCopy {
    Divisor width, slices;
    int rows_at_once, rows_in_block;
  };
  using Jobs = std::array<Job, kMostCopies>;

  ANYATTN_DEVICE static void run(const Jobs& jobs) {
    const Job& job = jobs[blockIdx.y];
    const core::Axes& extent = job.extent;
    const auto [group, slice] = divide(blockIdx.x, job.slices);
    const int64_t first = int64_t{group} * job.rows_in_block;
    const int rows = std::clamp<int64_t>(extent.batch * extent.head * extent.row - first, 0, job.rows_in_block);
    Shared& starts = shared_storage<Shared>();
    if (threadIdx.x < rows) {
      const int64_t pair = (first + threadIdx.x) / extent.row;
      const core::Axes row{pair / extent.head, pair % extent.head, first + threadIdx.x - pair * extent.row, 0};
      starts.from[threadIdx.x] = index_of(job.from, row);
      starts.to[threadIdx.x] = index_of(job.to, row);
    }
    __syncthreads();
    ptx::wait_for_earlier_kernels();
    const Quotient place = divide(threadIdx.x, job.width);
    const int index = slice * job.width.value + place.remainder;
    if (place.quotient >= min(job.rows_at_once, rows) || index >= extent.column) return;
    float values[kInFlight]{};
    const auto each = [&](const auto& visit) {
#pragma unroll
      for (int n = 0; n < kInFlight; ++n) {
        if (const int row = place.quotient + n * job.rows_at_once; row < rows) visit(n, row);
      }
    };
    if (index < job.columns) {
      with_number_type(job.from.dtype, [&]<class T>(T) {
        const T* const column = static_cast<const T*>(job.from.data) + index * job.from.column;
        T loaded[kInFlight]{};
        each([&](int n, int row) { loaded[n] = column[starts.from[row]]; });
        each([&](int n, int) { values[n] = as_float(loaded[n]); });
      });
    }
    with_float_type(job.to.dtype, [&]<class T>(T) {
      T* const column = static_cast<T*>(job.to.data) + index * job.to.column;
      each([&](int n, int row) { column[starts.to[row]] = from_float<T>(values[n]); });
    });
  }
};

}  // namespace

void copy_padded(std::span<const PaddedCopy> copies, Stream stream) {
  CopyPadded::Jobs jobs{};
  Grid grid{0, static_cast<int>(copies.size())};
  for (size_t index = 0; index < copies.size(); ++index) {
    const core::Axes& extent = copies[index].extent;
    const int64_t slices = divide_up(extent.column, int64_t{CopyPadded::kThreads});
    const int64_t width = divide_up(extent.column, slices);
    const int rows_at_once = CopyPadded::kThreads / width;
    const int rows = std::min(rows_at_once * CopyPadded::kInFlight, CopyPadded::kThreads);
    jobs.at(index) = {copies[index], make_divisor(width), make_divisor(slices), rows_at_once, rows};
    grid.blocks = std::max(grid.blocks, slices * divide_up(extent.batch * extent.head * extent.row, rows));
  }
  if (!copies.empty()) launch(entry_point_of<CopyPadded>(), grid, stream, jobs);
}

}  // namespace anyattn::cuda
