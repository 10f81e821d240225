#include "cuda/host/merge.hpp"

#include "cuda/host/binding.hpp"
#include "cuda/passes/passes.hpp"

namespace anyattn::cuda {
namespace {

MergePart bound_part(const core::MergePart& part) {
  return {strided(part.out.buffer.pointer(), part.out.layout), strided(part.lse.buffer.pointer(), part.lse.layout)};
}

// A launch takes only so many parts; `running` carries the earlier ones' result into the next.
void merge_in_rounds(const core::Merge& merge, const MergePart& running, Stream stream) {
  const core::Axes& extent = merge.whole.out.layout.extent;
  MergeParts parts{};
  for (const core::MergePart& part : merge.parts) {
    if (parts.count == MergeParts::kMost) {
      merge_parts(parts, running, extent, stream);
      parts = {{running}, 1};
    }
    parts.at[parts.count++] = bound_part(part);
  }
  merge_parts(parts, bound_part(merge.whole), extent, stream);
}

}  // namespace

void run_merge(core::Device& device, const core::Merge& merge, Stream stream) {
  const core::Axes& extent = merge.whole.out.layout.extent;
  if (merge.parts.size() <= MergeParts::kMost) {
    merge_in_rounds(merge, {}, stream);
    return;
  }
  const core::TensorLayout out = core::dense_layout(core::DType::f32, extent);
  const core::TensorLayout lse = core::dense_layout(core::DType::f32, {extent.batch, extent.head, extent.row, 1});
  device.with_scratch(
      (out.element_count() + lse.element_count()) * sizeof(float), stream.handle, [&](core::Buffer scratch) {
        auto* const values = scratch.pointer<float>();
        merge_in_rounds(merge, {strided(values, out), strided(values + out.element_count(), lse)}, stream);
      });
}

}  // namespace anyattn::cuda
