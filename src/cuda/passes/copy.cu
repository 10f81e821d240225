#include <algorithm>
#include <array>
#include <optional>

#include "core/problem.hpp"
#include "cuda/host/binding.hpp"
#include "cuda/passes/passes.hpp"
#include "cuda/passes/warp_per_item.cuh"

namespace anyattn::cuda {
namespace {

// A block takes a slice of the columns of some rows, and each thread one column of a few of them.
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
    bool is_even;  // The two sides have one dtype, and their row strides run on through heads and sequences.
  };
  using Jobs = std::array<Job, kMostCopies>;

  const Job& job;
  int64_t first;  // The block has `rows` from this one on, counted over all heads and sequences.
  int rows;
  int own_row;  // The thread takes this one of them, and each `rows_at_once` later.
  int column;

  ANYATTN_DEVICE static void run(const Jobs& jobs) {
    const Job& job = jobs[blockIdx.y];
    const core::Axes& extent = job.extent;
    const auto [group, slice] = divide(blockIdx.x, job.slices);
    const int64_t first = int64_t{group} * job.rows_in_block;
    const int rows = std::clamp<int64_t>(extent.batch * extent.head * extent.row - first, 0, job.rows_in_block);
    const Quotient place = divide(threadIdx.x, job.width);
    const CopyPadded thread{
        {}, job, first, rows, place.quotient, static_cast<int>(slice * job.width.value + place.remainder)};
    if (!job.is_even) thread.find_rows();
    ptx::wait_for_earlier_kernels();
    if (place.quotient >= min(job.rows_at_once, rows) || thread.column >= extent.column) return;
    if (!job.is_even) {
      thread.convert();
    } else if (job.to.dtype == core::DType::f32) {
      thread.copy_bits<uint32_t>();
    } else {
      thread.copy_bits<uint16_t>();
    }
  }

  template <class Visit>
  ANYATTN_DEVICE void each_row(const Visit& visit) const {
#pragma unroll
    for (int n = 0; n < kInFlight; ++n) {
      if (const int row = own_row + n * job.rows_at_once; row < rows) visit(n, row);
    }
  }

  // The count of instructions bounds a copy of single elements, and this way takes half as many.
  template <class Bits>
  ANYATTN_DEVICE void copy_bits() const {
    const auto each = [&](const Strided& side, const auto& visit) {
      Bits* element = static_cast<Bits*>(side.data) + (first + own_row) * side.row + column * side.column;
      const int64_t step = job.rows_at_once * side.row;
#pragma unroll
      for (int n = 0; n < kInFlight; ++n, element += step) {
        if (n * job.rows_at_once < rows - own_row) visit(n, *element);
      }
    };
    Bits loaded[kInFlight]{};
    if (column < job.columns) each(job.from, [&](int n, const Bits& element) { loaded[n] = element; });
    each(job.to, [&](int n, Bits& element) { element = loaded[n]; });
  }

  ANYATTN_DEVICE void find_rows() const {
    Shared& starts = shared_storage<Shared>();
    if (threadIdx.x < rows) {
      const core::Axes& extent = job.extent;
      const int64_t pair = (first + threadIdx.x) / extent.row;
      const core::Axes row{pair / extent.head, pair % extent.head, first + threadIdx.x - pair * extent.row, 0};
      starts.from[threadIdx.x] = index_of(job.from, row);
      starts.to[threadIdx.x] = index_of(job.to, row);
    }
    __syncthreads();
  }

  ANYATTN_DEVICE void convert() const {
    const Shared& starts = shared_storage<Shared>();
    float values[kInFlight]{};
    if (column < job.columns) {
      with_number_type(job.from.dtype, [&]<class T>(T) {
        const T* const from = static_cast<const T*>(job.from.data) + column * job.from.column;
        T loaded[kInFlight]{};
        each_row([&](int n, int row) { loaded[n] = from[starts.from[row]]; });
        each_row([&](int n, int) { values[n] = as_float(loaded[n]); });
      });
    }
    with_float_type(job.to.dtype, [&]<class T>(T) {
      T* const to = static_cast<T*>(job.to.data) + column * job.to.column;
      each_row([&](int n, int row) { to[starts.to[row]] = from_float<T>(values[n]); });
    });
  }
};

// Gives the distance from each row to the next, if that is the same across heads and sequences too.
std::optional<int64_t> row_spacing(const Strided& side, const core::Axes& extent) {
  const int64_t spacing = extent.row > 1 ? side.row : extent.head > 1 ? side.head : side.batch;
  const bool is_even = (extent.head == 1 || side.head == spacing * extent.row) &&
                       (extent.batch == 1 || side.batch == spacing * extent.row * extent.head);
  return is_even ? std::optional(spacing) : std::nullopt;
}

CopyPadded::Job job_of(PaddedCopy copy) {
  const int64_t slices = divide_up(copy.extent.column, int64_t{CopyPadded::kThreads});
  const int64_t width = divide_up(copy.extent.column, slices);
  const int rows_at_once = CopyPadded::kThreads / width;
  const int rows = std::min(rows_at_once * CopyPadded::kInFlight, CopyPadded::kThreads);
  const auto from = row_spacing(copy.from, copy.extent), to = row_spacing(copy.to, copy.extent);
  const bool is_even = from && to && copy.from.dtype == copy.to.dtype;
  if (is_even) copy.from.row = *from, copy.to.row = *to;
  return {copy, make_divisor(width), make_divisor(slices), rows_at_once, rows, is_even};
}

}  // namespace

void copy_padded(std::span<const PaddedCopy> copies, Stream stream) {
  CopyPadded::Jobs jobs{};
  Grid grid{0, static_cast<int>(copies.size())};
  for (size_t index = 0; index < copies.size(); ++index) {
    const CopyPadded::Job& job = jobs.at(index) = job_of(copies[index]);
    const int64_t rows = job.extent.batch * job.extent.head * job.extent.row;
    grid.blocks = std::max(grid.blocks, job.slices.value * divide_up(rows, job.rows_in_block));
  }
  if (!copies.empty()) launch(entry_point_of<CopyPadded>(), grid, stream, jobs);
}

}  // namespace anyattn::cuda
