#include "cuda/passes/passes.hpp"
#include "cuda/passes/warp_per_item.cuh"

namespace anyattn::cuda {
namespace {

struct Merge : WarpPerItem {
  ANYATTN_DEVICE static void run(const MergeTerms& terms, const MergeTerm& whole, const core::Axes& extent) {
    const core::Axes row = item(whole_rows(extent));
    if (row.batch >= extent.batch) return;
    float lses[MergeTerms::kMost];
    float highest = -kInfinity;
#pragma unroll
    for (int term = 0; term < MergeTerms::kMost; ++term) {
      const Strided& lse = terms.at[term].lse;
      lses[term] = term < terms.count ? load_as_float(lse.data, core::DType::f32, index_of(lse, row)) : -kInfinity;
      highest = fmaxf(highest, lses[term]);
    }
    const float reference = highest == -kInfinity ? 0 : highest;
    float weights[MergeTerms::kMost];
    float total = 0;
#pragma unroll
    for (int term = 0; term < MergeTerms::kMost; ++term) {
      weights[term] = expf(lses[term] - reference);
      total += weights[term];
    }
    for (int64_t column = lane_index(); column < extent.column; column += 32) {
      float sum = 0;
#pragma unroll
      for (int term = 0; term < MergeTerms::kMost; ++term) {
        const Strided& out = terms.at[term].out;
        if (lses[term] != -kInfinity)
          sum += weights[term] * load_as_float(out.data, out.dtype, index_of(out, row, column));
      }
      store_from_float(whole.out.data, whole.out.dtype, index_of(whole.out, row, column), total == 0 ? 0 : sum / total);
    }
    __syncwarp();  // every lane has read the lse that this may replace
    if (lane_index() == 0 && whole.lse.data != nullptr) {
      store_from_float(whole.lse.data, core::DType::f32, index_of(whole.lse, row), reference + logf(total));
    }
  }
};

}  // namespace

void merge_terms(const MergeTerms& terms, const MergeTerm& whole, const core::Axes& extent, Stream stream) {
  launch(entry_of<Merge>(), Merge::grid(whole_rows(extent)), stream, terms, whole, extent);
}

}  // namespace anyattn::cuda
