#include "cuda/passes/passes.hpp"
#include "cuda/passes/warp_per_item.cuh"
#include "rules/softmax.h"

namespace anyattn::cuda {
namespace {

// Each part is the softmax state {lse, 1}, and all are rescaled to the highest lse at once.
struct Merge : WarpPerItem {
  ANYATTN_DEVICE static void run(const MergeParts& parts, const MergePart& whole, const core::Axes& extent) {
    const core::Axes row = item(whole_rows(extent));
    if (row.batch >= extent.batch) return;
    float lses[MergeParts::kMost];
    float highest = -kInfinity;
#pragma unroll
    for (int part = 0; part < MergeParts::kMost; ++part) {
      const Strided& lse = parts.at[part].lse;
      lses[part] = part < parts.count ? load_as_float(lse.data, core::DType::f32, index_of(lse, row)) : -kInfinity;
      highest = fmaxf(highest, lses[part]);
    }
    float factors[MergeParts::kMost];
    float total = 0;
#pragma unroll
    for (int part = 0; part < MergeParts::kMost; ++part) {
      factors[part] = rules::rescale_factor(lses[part], highest);
      total += factors[part];
    }
    for (int64_t column = lane_index(); column < extent.column; column += 32) {
      float sum = 0;
#pragma unroll
      for (int part = 0; part < MergeParts::kMost; ++part) {
        const Strided& out = parts.at[part].out;
        if (lses[part] != -kInfinity)
          sum += factors[part] * load_as_float(out.data, out.dtype, index_of(out, row, column));
      }
      store_from_float(whole.out.data, whole.out.dtype, index_of(whole.out, row, column), total == 0 ? 0 : sum / total);
    }
    __syncwarp();  // Every lane must have read the lse that this may replace.
    if (lane_index() == 0 && whole.lse.data != nullptr) {
      store_from_float(whole.lse.data, core::DType::f32, index_of(whole.lse, row), highest + rules::log(total));
    }
  }
};

}  // namespace

void merge_parts(const MergeParts& parts, const MergePart& whole, const core::Axes& extent, Stream stream) {
  launch(entry_point_of<Merge>(), Merge::grid(whole_rows(extent)), stream, parts, whole, extent);
}

}  // namespace anyattn::cuda
