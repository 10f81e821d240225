// This kernel fills parts of tensors with zeros, in aligned vectors wherever their rows allow.
#include <algorithm>
#include <array>

#include "core/rounding.hpp"
#include "cuda/host/binding.hpp"
#include "cuda/instance.cuh"
#include "cuda/passes/passes.hpp"
#include "cuda/tile/sequence.cuh"

namespace anyattn::cuda {
namespace {

// A thread takes one vector's worth of a row. Each row of the grid does one job.
struct FillWithZeros : DependentLaunch {
  static constexpr int kThreads = 512;
  static constexpr int kBlocksPerSm = 4;

  struct Job {
    Strided to;
    unsigned count;  // This counts the threads.
    int columns;
    Divisor vectors, rows, heads;
  };
  using Jobs = std::array<Job, kMostZeroings>;

  ANYATTN_DEVICE static void run(const Jobs& jobs) {
    const Job& job = jobs[blockIdx.y];
    const unsigned index = blockIdx.x * kThreads + threadIdx.x;
    ptx::wait_for_earlier_kernels();
    if (index >= job.count) return;
    if (job.to.dtype == core::DType::f32) {
      fill<uint32_t>(job, index);
    } else {
      fill<uint16_t>(job, index);
    }
  }

  template <class Bits>
  ANYATTN_DEVICE static void fill(const Job& job, unsigned index) {
    constexpr int kVector = 16 / sizeof(Bits);
    const Quotient in_row = divide(index, job.vectors);
    const Quotient in_head = divide(in_row.quotient, job.rows);
    const Quotient pair = divide(in_head.quotient, job.heads);
    Bits* const row = &element<Bits>(job.to, pair.quotient, pair.remainder, in_head.remainder);
    const int first =
        in_row.remainder * kVector - static_cast<int>(reinterpret_cast<uintptr_t>(row) % 16 / sizeof(Bits));
    if (job.to.column == 1 && first >= 0 && first + kVector <= job.columns) {
      *reinterpret_cast<uint4*>(row + first) = {};
      return;
    }
    for (int column = max(first, 0); column < min(first + kVector, job.columns); ++column)
      row[column * job.to.column] = 0;
  }
};

FillWithZeros::Job job_of(Zeroing zeroing) {
  auto& [to, extent] = zeroing;
  if (to.row == extent.column * to.column) extent = {extent.batch, extent.head, 1, extent.row * extent.column};
  // A row that begins within a vector may touch one more.
  const int64_t vectors =
      std::min(divide_up(extent.column * size_of(to.dtype), int64_t{core::kVectorBytes}) + 1, extent.column);
  return {to,
          static_cast<unsigned>(extent.batch * extent.head * extent.row * vectors),
          static_cast<int>(extent.column),
          make_divisor(vectors),
          make_divisor(extent.row),
          make_divisor(extent.head)};
}

}  // namespace

void fill_with_zeros(std::span<const Zeroing> all, Stream stream) {
  FillWithZeros::Jobs jobs{};
  Grid grid{0, static_cast<int>(all.size())};
  for (size_t index = 0; index < all.size(); ++index) {
    jobs.at(index) = job_of(all[index]);
    grid.blocks = std::max(grid.blocks, divide_up(int64_t{jobs[index].count}, FillWithZeros::kThreads));
  }
  if (!all.empty()) launch(entry_point_of<FillWithZeros>(), grid, stream, jobs);
}

}  // namespace anyattn::cuda
