#include <algorithm>
#include <array>

#include "cuda/host/binding.hpp"
#include "cuda/passes/passes.hpp"
#include "cuda/passes/warp_per_item.cuh"

namespace anyattn::cuda {
namespace {

// A block takes a few whole rows. It finds where they lie once, and its threads then take neighbouring elements.
struct CopyPadded : DependentLaunch {
  static constexpr int kThreads = 256;
  static constexpr int kBlocksPerSm = 6;
  static constexpr int kInFlight = 8;

  struct Shared {
    int64_t from[kThreads], to[kThreads];
  };

  struct Job : PaddedCopy {
    Divisor width;
    int rows_in_block;
  };
  using Jobs = std::array<Job, kMostCopies>;

  ANYATTN_DEVICE static void run(const Jobs& jobs) {
    const Job& job = jobs[blockIdx.y];
    const core::Axes& extent = job.extent;
    const int64_t first = int64_t{blockIdx.x} * job.rows_in_block;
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
    float values[kInFlight];
    const auto each = [&](const auto& visit) {
#pragma unroll
      for (int n = 0; n < kInFlight; ++n) {
        const Quotient place = divide(n * kThreads + threadIdx.x, job.width);
        if (place.quotient < rows) visit(values[n], place.quotient, place.remainder);
      }
    };
    with_float_type(job.from.dtype, [&]<class T>(T) {
      each([&](float& value, int row, int column) {
        value = column < job.columns
                    ? load_as_float(job.from.data, dtype_of(T{}), starts.from[row] + column * job.from.column)
                    : 0;
      });
    });
    with_float_type(job.to.dtype, [&]<class T>(T) {
      each([&](float value, int row, int column) {
        store_from_float(job.to.data, dtype_of(T{}), starts.to[row] + column * job.to.column, value);
      });
    });
  }
};

struct AppendRows : WarpPerItem {
  ANYATTN_DEVICE static void run(const Strided& fresh, const core::Axes& extent, const Slots& slots,
                                 const Strided& cache) {
    const core::Axes row = item(whole_rows(extent));
    if (row.batch >= extent.batch) return;
    const bool wide = slots.of_row.dtype == core::DType::i64;
    const int* const words = static_cast<const int*>(slots.of_row.data) + index_of(slots.of_row, row) * (wide ? 2 : 1);
    const int slot = wide ? rules::narrowed_slot(words[0], words[1]) : words[0];
    if (!rules::is_in_cache(slot, slots.count)) return;
    const rules::PageRow place = rules::page_row(slot, slots.page_size);
    for (int64_t column = lane_index(); column < extent.column; column += 32) {
      store_from_float(cache.data, cache.dtype, index_of(cache, place.page, row.head, place.row, column),
                       load_as_float(fresh.data, fresh.dtype, index_of(fresh, row, column)));
    }
  }
};

}  // namespace

void append_rows(const Strided& fresh, const core::Axes& extent, const Slots& slots, const Strided& cache,
                 Stream stream) {
  launch(entry_point_of<AppendRows>(), AppendRows::grid(whole_rows(extent)), stream, fresh, extent, slots, cache);
}

void copy_padded(std::span<const PaddedCopy> copies, Stream stream) {
  constexpr int kElements = CopyPadded::kThreads * CopyPadded::kInFlight;
  static_assert(core::kMaxHeadDim <= kElements);
  CopyPadded::Jobs jobs{};
  Grid grid{0, static_cast<int>(copies.size())};
  for (size_t index = 0; index < copies.size(); ++index) {
    const core::Axes& extent = copies[index].extent;
    const int rows = std::min<int>(kElements / extent.column, CopyPadded::kThreads);
    jobs.at(index) = {copies[index], make_divisor(extent.column), rows};
    grid.blocks = std::max(grid.blocks, divide_up(extent.batch * extent.head * extent.row, rows));
  }
  if (!copies.empty()) launch(entry_point_of<CopyPadded>(), grid, stream, jobs);
}

}  // namespace anyattn::cuda
