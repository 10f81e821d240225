#include "cpu/merge.hpp"

#include <algorithm>
#include <array>
#include <atomic>
#include <cmath>

#include "core/rounding.hpp"
#include "cpu/backend.hpp"
#include "cpu/call.hpp"
#include "cpu/float_mode.hpp"
#include "cpu/pool.hpp"

namespace anyattn::cpu {
namespace {

constexpr int kColumnsAtOnce = 512;
constexpr int64_t kElementsPerTask = 1 << 15;

struct Place {
  int64_t entry;
  int64_t head;
  int64_t row;
};

float& lse_at(const core::MergePart& part, Place place) {
  return *Tensor(part.lse).at<float>(place.entry, place.head, place.row);
}

Matrix out_at(const core::MergePart& part, Place place, Range columns) {
  return Tensor(part.out).block(place.entry, place.head, place.row, 1, columns);
}

void merge_row(const core::Merge& merge, const Routines& routines, Place place) {
  float maximum = kHidden;
  for (const core::MergePart& part : merge.parts) maximum = std::max(maximum, lse_at(part, place));
  const auto weight_of = [&](float lse) { return lse == kHidden ? 0 : std::exp(lse - maximum); };
  float sum = 0;
  for (const core::MergePart& part : merge.parts) sum += weight_of(lse_at(part, place));

  const int width = static_cast<int>(merge.whole.out.layout.extent.column);
  for (int block = 0; block < divide_up(width, kColumnsAtOnce); ++block) {
    const Range columns = block_of(block, kColumnsAtOnce, width);
    alignas(kCacheLineBytes) std::array<float, kColumnsAtOnce> values;
    alignas(kCacheLineBytes) std::array<float, kColumnsAtOnce> total;
    std::fill_n(total.begin(), round_up(length_of(columns), kCacheLineFloats), 0.0F);
    for (const core::MergePart& part : merge.parts) {
      const float lse = lse_at(part, place);
      if (lse == kHidden) continue;
      routines.load(out_at(part, place, columns), {values.data(), 0});
      routines.add_scaled(values.data(), weight_of(lse) / sum, total.data(), length_of(columns));
    }
    routines.store({total.data(), 0}, kUnscaled, out_at(merge.whole, place, columns));
  }
  if (merge.whole.lse.layout) lse_at(merge.whole, place) = maximum + std::log(sum);
}

}  // namespace

void merge_parts(const core::Merge& merge, const Routines& routines) {
  const core::Axes& extent = merge.whole.out.layout.extent;
  const int64_t rows = extent.batch * extent.head * extent.row;
  const int64_t rows_per_task = kElementsPerTask / (extent.column + 1) + 1;
  std::atomic<int64_t> next = 0;
  run_on_pool(static_cast<int>(std::min<int64_t>(rows / rows_per_task, num_threads())), [&](int /*thread*/) {
    const FloatMode mode;
    for (int64_t first = next.fetch_add(rows_per_task); first < rows; first = next.fetch_add(rows_per_task)) {
      for (int64_t row = first; row < std::min(first + rows_per_task, rows); ++row) {
        merge_row(merge, routines, {row / extent.row / extent.head, row / extent.row % extent.head, row % extent.row});
      }
    }
  });
}

}  // namespace anyattn::cpu
