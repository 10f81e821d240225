#include <array>
#include <numeric>

#include "core/error.hpp"
#include "cuda/host/runtime.hpp"
#include "cuda/sm90/arguments.hpp"

namespace anyattn::cuda::sm90 {
namespace {

// Every matrix that TMA loads has 16-bit elements, as box_at also assumes. The map has an axis along
// `packed_heads` unless that is 0.
CUtensorMap make_map(const Matrix& matrix, int rows, int columns, int box_rows, int packed_heads = 0) {
  CUtensorMap map{};
  if (matrix.data == nullptr) return map;
  constexpr cuuint64_t kElementBytes = 2;
  constexpr cuuint64_t kOne = 1;
  constexpr size_t kMostAxes = 5;
  std::array<cuuint64_t, kMostAxes> sizes{};
  std::array<cuuint64_t, kMostAxes> strides{};
  std::array<cuuint32_t, kMostAxes> box{};
  cuuint32_t axes = 0;
  const auto add_axis = [&](cuuint64_t size, cuuint64_t stride, cuuint32_t box_size) {
    sizes[axes] = size;
    strides[axes] = stride;
    box[axes++] = box_size;
  };
  add_axis(columns, kElementBytes, kPanelColumns);
  if (packed_heads != 0) add_axis(packed_heads, matrix.head * kElementBytes, packed_heads);
  add_axis(rows, matrix.row * kElementBytes, box_rows);
  add_axis(kOne << (kLog2CoarseStep - kLog2FineStep), kOne << kLog2FineStep, 1);
  add_axis(kOne << (64 - kLog2CoarseStep), kOne << kLog2CoarseStep, 1);
  const std::array<cuuint32_t, kMostAxes> steps{1, 1, 1, 1, 1};
  static const auto encode = driver_function<decltype(cuTensorMapEncodeTiled)>("cuTensorMapEncodeTiled");
  const CUresult status = encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, axes, matrix.data, sizes.data(), &strides[1],
                                 box.data(), steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                                 CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    throw core::Error(ANYATTN_DEVICE_ERROR,
                      fmt::format("CUDA failed while encoding a tensor map: error {}", static_cast<int>(status)));
  }
  return map;
}

}  // namespace

TensorMaps make_tensor_maps(const Params& params, const Tiling& tiling, bool packs_heads) {
  const bool paged = params.pages.table.data != nullptr;
  const int keys = paged ? static_cast<int>(params.pages.size.value) : params.kv_len;
  const int key_box = paged ? std::gcd(keys, tiling.block_kv) : tiling.block_kv;
  // A piece of a page must be whole groups of the swizzle's eight rows.
  const bool gathers = key_box % 8 != 0 || params.unaligned_k.columns != 0 || params.unaligned_v.columns != 0;
  const auto packed = static_cast<int>(params.packed_heads.value);
  const auto stored = [&](int columns) {
    return tiling.kv_format == core::Format::f32 ? columns_of_planes(columns) : columns;
  };
  const int head_dim = stored(params.head_dim);
  const int value_dim = stored(params.value_dim);
  const CUtensorMap q = make_map(params.q, params.q_len, head_dim, tiling.block_q / packed, packs_heads ? packed : 0);
  // Kernels prefetch the maps of k and v before they look whether they need them, so those must be valid.
  return {q,
          gathers ? q : make_map(params.k, keys, head_dim, key_box),
          gathers ? q : make_map(params.v, keys, value_dim, key_box),
          make_map(params.d_out, params.q_len, value_dim, tiling.block_q),
          key_box,
          gathers};
}

}  // namespace anyattn::cuda::sm90
