#include "cuda/decode/instances.hpp"
#include "cuda/decode/splits.cuh"
#include "cuda/instance.cuh"

namespace anyattn::cuda::decode {

// Fills Sharing's tables from the lengths on the device, in one block.
struct PlanSplits {
  static constexpr int kThreads = 256;
  static constexpr int kBlocksPerSm = 1;
  static constexpr bool kStartsEarly = true;

  ANYATTN_DEVICE static void run(const Params& params, const Sharing& sharing) {
    ptx::let_next_kernel_start();
    ptx::await_earlier_kernels();
    const int gap = params.cu_seqlens_q.data != nullptr ? 1 : 0;  // packed rows outside every sequence need zeros
    const int each = (params.batch + 2 * gap + kThreads - 1) / kThreads;
    const int first = static_cast<int>(threadIdx.x) * each - gap;
    const int end = min(first + each, params.batch + gap);
    const bool bad_offsets = has_bad_offsets(params);
    const auto keys_of = [&](int entry) {
      return keys_to_split(params, sharing, sequence_of(params, entry, bad_offsets));
    };

    int64_t own_keys = 0;
    for (int entry = first; entry < end; ++entry) own_keys += keys_of(entry);
    const int64_t all_keys = sums(own_keys).all;
    int own_items = 0;
    for (int entry = first; entry < end; ++entry) own_items += sharing.splits_for(keys_of(entry), all_keys);
    const Sums items = sums(own_items);

    int item = items.before;
    for (int entry = first; entry < end; ++entry) {
      if (is_real_entry(params, entry)) sharing.first_item[entry] = item;
      const int count = sharing.splits_for(keys_of(entry), all_keys);
      for (int index = 0; index < count; ++index) sharing.splits[item++] = {entry, index, count, bad_offsets ? 1 : 0};
    }
    for (item = items.all + threadIdx.x; item < sharing.items; item += kThreads) sharing.splits[item] = {};
  }

  struct Sums {
    int64_t before;  // of the earlier threads' values
    int64_t all;
  };

  ANYATTN_DEVICE static Sums sums(int64_t value) {
    __shared__ int64_t of_warp[kThreads / 32];
    int64_t running = value;
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      const int64_t earlier = __shfl_up_sync(kWholeWarp, running, distance);
      if (lane_index() >= distance) running += earlier;
    }
    __syncthreads();
    if (lane_index() == 31) of_warp[threadIdx.x / 32] = running;
    __syncthreads();
    Sums result{running - value, 0};
#pragma unroll
    for (unsigned warp = 0; warp < kThreads / 32; ++warp) {
      if (warp < threadIdx.x / 32) result.before += of_warp[warp];
      result.all += of_warp[warp];
    }
    return result;
  }
};

Entry plan_splits_kernel() { return entry_of<PlanSplits>(); }

}  // namespace anyattn::cuda::decode
