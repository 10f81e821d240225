#include <array>
#include <numeric>

#include "core/error.hpp"
#include "cuda/host/runtime.hpp"
#include "cuda/sm90/arguments.hpp"

namespace anyattn::cuda::sm90 {
namespace {

// Every format that an sm90 instance declares has 16-bit elements, as box_at also assumes.
CUtensorMap make_map(const Matrix& matrix, int rows, int columns, int box_rows) {
  CUtensorMap map{};
  if (matrix.data == nullptr) return map;
  constexpr cuuint64_t kElementBytes = 2;
  constexpr cuuint64_t kOne = 1;
  const std::array sizes{static_cast<cuuint64_t>(columns), static_cast<cuuint64_t>(rows),
                         kOne << (kLog2CoarseStep - kLog2FineStep), kOne << (64 - kLog2CoarseStep)};
  const std::array strides{static_cast<cuuint64_t>(matrix.row) * kElementBytes, kOne << kLog2FineStep,
                           kOne << kLog2CoarseStep};
  const std::array<cuuint32_t, 4> box{kPanelColumns, static_cast<cuuint32_t>(box_rows), 1, 1};
  const std::array<cuuint32_t, 4> steps{1, 1, 1, 1};
  static const auto encode = driver_function<decltype(cuTensorMapEncodeTiled)>("cuTensorMapEncodeTiled");
  const CUresult status =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, sizes.size(), matrix.data, sizes.data(), strides.data(), box.data(),
             steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    throw core::Error(ANYATTN_DEVICE_ERROR,
                      fmt::format("CUDA failed while encoding a tensor map: error {}", static_cast<int>(status)));
  }
  return map;
}

}  // namespace

TensorMaps make_tensor_maps(const Params& params, const Tiling& tiling) {
  const bool paged = params.pages.table.data != nullptr;
  const int keys = paged ? static_cast<int>(params.pages.size.value) : params.kv_len;
  const int key_box = paged ? std::gcd(keys, tiling.block_kv) : tiling.block_kv;
  return {make_map(params.q, params.q_len, params.head_dim, tiling.block_q),
          make_map(params.k, keys, params.head_dim, key_box), make_map(params.v, keys, params.value_dim, key_box),
          make_map(params.d_out, params.q_len, params.value_dim, tiling.block_q), key_box};
}

}  // namespace anyattn::cuda::sm90
