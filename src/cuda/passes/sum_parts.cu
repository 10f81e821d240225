#include "cuda/passes/passes.hpp"
#include "cuda/passes/warp_per_item.cuh"

namespace anyattn::cuda {
namespace {

template <class T>
struct SumParts : WarpPerItem {
  ANYATTN_DEVICE static void run(const Matrix& from, const int& parts, const Matrix& whole, const core::Axes& extent) {
    const core::Axes at = item(whole_rows(extent));
    if (at.batch >= extent.batch) return;
    const float* const source =
        static_cast<const float*>(from.data) + at.batch * from.batch + at.head * parts * from.head + at.row * from.row;
    T* const target = static_cast<T*>(whole.data) + at.batch * whole.batch + at.head * whole.head + at.row * whole.row;
    for (int column = 4 * lane_index(); column < extent.column; column += 4 * 32) {
      float4 sum{};
#pragma unroll 2
      for (int part = 0; part < parts; ++part) {
        const float4 term = *reinterpret_cast<const float4*>(source + part * from.head + column);
        sum = {sum.x + term.x, sum.y + term.y, sum.z + term.z, sum.w + term.w};
      }
      store_four(target + column, sum);
    }
  }
};

}  // namespace

void sum_parts(const Matrix& from, const core::Axes& extent, int parts, const Matrix& whole, core::DType compute_type,
               Stream stream) {
  const core::Axes summed{extent.batch, extent.head / parts, extent.row, extent.column};
  launch(entry_point_for<SumParts>(compute_type), WarpPerItem::grid(whole_rows(summed)), stream, from, parts, whole,
         summed);
}

}  // namespace anyattn::cuda
