#include "cuda/decode/instances.hpp"
#include "cuda/decode/splits.cuh"
#include "cuda/instance.cuh"

namespace anyattn::cuda::decode {

// Fills SplitKv's tables from the lengths on the device, in one block.
struct PlanSplits : DependentLaunch {
  static constexpr int kThreads = 256;
  static constexpr int kBlocksPerSm = 1;

  ANYATTN_DEVICE static void run(const Params& params, const SplitKv& split_kv) {
    ptx::wait_for_earlier_kernels();
    // The rows outside every varlen sequence need zeros.
    const int gap = params.cu_seqlens_q.data != nullptr ? 1 : 0;
    const int each = (params.batch + 2 * gap + kThreads - 1) / kThreads;
    const int first = static_cast<int>(threadIdx.x) * each - gap;
    const int end = min(first + each, params.batch + gap);
    const bool bad_offsets = has_bad_offsets(params);
    const auto keys_of = [&](int batch_index) {
      return keys_to_split(params, split_kv, sequence_of(params, batch_index, bad_offsets));
    };

    int64_t thread_keys = 0;
    for (int batch_index = first; batch_index < end; ++batch_index) thread_keys += keys_of(batch_index);
    const int64_t all_keys = sums(thread_keys).all;
    int thread_items = 0;
    for (int batch_index = first; batch_index < end; ++batch_index)
      thread_items += split_kv.splits_for(keys_of(batch_index), all_keys);
    const Sums items = sums(thread_items);

    int item = items.before;
    for (int batch_index = first; batch_index < end; ++batch_index) {
      if (is_in_batch(params, batch_index)) split_kv.first_item[batch_index] = item;
      const int count = split_kv.splits_for(keys_of(batch_index), all_keys);
      for (int index = 0; index < count; ++index)
        split_kv.splits[item++] = {batch_index, index, count, bad_offsets ? 1 : 0};
    }
    for (item = items.all + threadIdx.x; item < split_kv.items; item += kThreads) split_kv.splits[item] = {};
  }

  struct Sums {
    int64_t before;  // This sums the earlier threads' values.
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

EntryPoint plan_splits_kernel() { return entry_point_of<PlanSplits>(); }

}  // namespace anyattn::cuda::decode
