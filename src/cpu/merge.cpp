// This merges results that were computed over disjoint keys, for anyattn_merge.
#include <algorithm>
#include <array>
#include <atomic>

#include "core/rounding.hpp"
#include "cpu/backend.hpp"
#include "cpu/call.hpp"
#include "cpu/float_mode.hpp"
#include "cpu/pool.hpp"
#include "rules/softmax.h"

namespace anyattn::cpu {
namespace {

constexpr int kColumnsAtOnce = 512;
constexpr int64_t kElementsPerTask = 1 << 15;

// Merges some columns of one row, and writes the row's lse too.
void merge_row(const core::Merge& merge, const Routines& routines, int64_t batch, int64_t head, int64_t row,
               Range columns) {
  const auto lse_of = [&](const core::MergePart& part) { return Tensor(part.lse).at<float>(batch, head, row); };
  const auto out_of = [&](const core::MergePart& part) { return Tensor(part.out).block(batch, head, row, 1, columns); };
  const int count = length_of(columns);
  alignas(kCacheLineBytes) std::array<float, kColumnsAtOnce> o;
  alignas(kCacheLineBytes) std::array<float, kColumnsAtOnce> part_o;

  rules::SoftmaxState state{kHidden, 0};
  for (const core::MergePart& part : merge.parts) {
    const rules::SoftmaxState part_state{*lse_of(part), 1};
    if (part_state.max == kHidden) continue;
    if (state.sum == 0) {
      state = part_state;
      routines.load(out_of(part), {o.data(), 0});
      continue;
    }
    const rules::SoftmaxMerge merged = rules::merge_softmax(state, part_state);
    state = merged.state;
    if (merged.a_factor != 1) routines.scale(o.data(), count, merged.a_factor);
    routines.load(out_of(part), {part_o.data(), 0});
    routines.add_scaled(part_o.data(), merged.b_factor, o.data(), count);
  }
  if (state.sum == 0) std::fill_n(o.begin(), round_up(count, kCacheLineFloats), 0.0F);

  const rules::SoftmaxResult result = rules::finish_softmax(state, kHidden);
  routines.store({o.data(), 0}, {&result.factor, 0}, out_of(merge.whole));
  if (merge.whole.lse.layout) *lse_of(merge.whole) = result.lse;
}

}  // namespace

void merge_parts(const core::Merge& merge, const Routines& routines) {
  const core::Axes& extent = merge.whole.out.layout.extent;
  const int width = static_cast<int>(extent.column);
  // A row without columns may still have an lse to write.
  const int blocks = std::max(divide_up(width, kColumnsAtOnce), merge.whole.lse.layout ? 1 : 0);
  if (blocks == 0) return;
  const int64_t rows = extent.batch * extent.head * extent.row;
  const int64_t rows_per_task = kElementsPerTask / (extent.column + 1) + 1;
  std::atomic<int64_t> next = 0;
  const auto job = [&](int /*thread*/) {
    const FloatMode mode;
    for (int64_t first = next.fetch_add(rows_per_task); first < rows; first = next.fetch_add(rows_per_task)) {
      for (int64_t row = first; row < std::min(first + rows_per_task, rows); ++row) {
        const int64_t matrix = row / extent.row;
        for (int block = 0; block < blocks; ++block) {
          merge_row(merge, routines, matrix / extent.head, matrix % extent.head, row % extent.row,
                    block_of(block, kColumnsAtOnce, width));
        }
      }
    }
  };
  run_on_pool(static_cast<int>(std::min<int64_t>(rows / rows_per_task, num_threads())), std::cref(job));
}

}  // namespace anyattn::cpu
