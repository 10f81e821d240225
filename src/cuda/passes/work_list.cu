// One block makes the work list. Each thread plans a sequence, and then all share the writing.
#include "cuda/instance.cuh"
#include "cuda/passes/passes.hpp"
#include "cuda/tile/scheduler.cuh"

namespace anyattn::cuda {
namespace {

static_assert(sizeof(WorkTile) == WorkList::kTileBytes);

struct MakeWorkList : DependentLaunch {
  static constexpr int kWarps = 8;
  static constexpr int kThreads = 32 * kWarps;
  static constexpr int kBlocksPerSm = 1;

  struct Counts {
    int tiles, split_rows, parts;

    ANYATTN_DEVICE Counts operator+(const Counts& more) const {
      return {tiles + more.tiles, split_rows + more.split_rows, parts + more.parts};
    }
  };

  struct Planned {
    Sequence sequence;
    Divisor splits;
    Counts end;  // This counts what belongs to it and to the sequences before it.
  };

  struct Shared {
    Planned planned[kThreads];
    Demand demands[kWarps];
    Counts counts[kWarps];
  };

  ANYATTN_DEVICE static void run(const Params& params, const WorkList& list, const Counters& counters) {
    ptx::wait_for_earlier_kernels();
    if (threadIdx.x < counters.count) counters.data[threadIdx.x] = 0;
    const bool bad_offsets = has_bad_offsets(params);
    // The rows outside every varlen sequence need zeros.
    const int gap = params.cu_seqlens_q.data != nullptr ? 1 : 0;
    const int end = params.batch + gap;
    const auto sequence_at = [&](int index) {
      return index < end ? sequence_of(params, index, bad_offsets) : Sequence{};
    };

    Demand demand{};
    for (int index = threadIdx.x - gap; index < end; index += kThreads) {
      const Sequence sequence = sequence_at(index);
      const float keys = keys_of_longest_tile(sequence, list.tile_size.value);
      const float tiles = keys > 0 ? tiles_of(sequence, list) : 0;
      demand = {demand.tiles + tiles, demand.keys + tiles * keys, fmaxf(demand.longest, keys)};
    }
    const int split_size = list.rule.split_size(of_block(demand));

    Planned* const planned = shared_storage<Shared>().planned;
    Counts done{};
    for (int first = -gap; first < end; first += kThreads) {
      const Sequence sequence = sequence_at(first + threadIdx.x);
      const int splits = max(keys_of_longest_tile(sequence, list.tile_size.value) - 1, 0) / split_size + 1;
      const int rows = splits > 1 ? sequence.q_span : 0;
      const Counts so_far = running_sum({tiles_of(sequence, list) * splits, rows, rows * splits});
      planned[threadIdx.x] = {sequence, make_divisor(splits), done + so_far};
      __syncthreads();
      write(list, planned, done);
      done = planned[kThreads - 1].end;
    }
    for (int index = done.tiles + threadIdx.x; index < list.capacity; index += kThreads) list.tiles[index].idle = true;
    if (threadIdx.x == 0) *list.split_row_count = done.split_rows;
  }

  ANYATTN_DEVICE static int tiles_of(const Sequence& sequence, const WorkList& list) {
    return divide(sequence.q_span + list.tile_size.value - 1, list.tile_size).quotient;
  }

  ANYATTN_DEVICE static Demand of_block(const Demand& own) {
    auto& demands = shared_storage<Shared>().demands;
    const Demand of_warp{lanes_sum<32>(own.tiles), lanes_sum<32>(own.keys), lanes_max<32>(own.longest)};
    if (lane_index() == 0) demands[threadIdx.x / 32] = of_warp;
    __syncthreads();
    Demand all{};
    for (const Demand& each : demands)
      all = {all.tiles + each.tiles, all.keys + each.keys, fmaxf(all.longest, each.longest)};
    return all;
  }

  // Adds the earlier threads' counts to this one's.
  ANYATTN_DEVICE static Counts running_sum(Counts sum) {
    auto& counts = shared_storage<Shared>().counts;
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      const auto earlier = [&](int value) { return __shfl_up_sync(kWholeWarp, value, distance); };
      const Counts more{earlier(sum.tiles), earlier(sum.split_rows), earlier(sum.parts)};
      if (lane_index() >= distance) sum = sum + more;
    }
    if (lane_index() == 31) counts[threadIdx.x / 32] = sum;
    __syncthreads();
    for (unsigned warp = 0; warp < threadIdx.x / 32; ++warp) sum = sum + counts[warp];
    return sum;
  }

  ANYATTN_DEVICE static const Planned& owner_of(int index, const Planned* planned, int Counts::* kind) {
#pragma unroll
    for (int step = kThreads / 2; step > 0; step /= 2) {
      if (planned[step - 1].end.*kind <= index) planned += step;
    }
    return *planned;
  }

  // A sequence's last tile goes first, since under a causal mask it is the longest.
  ANYATTN_DEVICE static void write(const WorkList& list, const Planned* planned, const Counts& done) {
    const Counts end = planned[kThreads - 1].end;
    for (int index = done.tiles + threadIdx.x; index < end.tiles; index += kThreads) {
      const auto& [sequence, splits, own_end] = owner_of(index, planned, &Counts::tiles);
      const auto [tile, split] = divide(own_end.tiles - 1 - index, splits);
      const int first_part = own_end.parts - sequence.q_span * splits.value + split;
      list.tiles[index] = {
          sequence, 0,      0,         static_cast<int>(tile * list.tile_size.value), static_cast<int16_t>(split),
          false,    splits, first_part};
    }
    for (int index = done.split_rows + threadIdx.x; index < end.split_rows; index += kThreads) {
      const auto& [sequence, splits, own_end] = owner_of(index, planned, &Counts::split_rows);
      const int from_end = own_end.split_rows - index;
      const int parts = splits.value;
      list.split_rows[index] = {sequence.batch_index, sequence.q_begin + sequence.q_span - from_end,
                                own_end.parts - from_end * parts, parts};
    }
  }
};

}  // namespace

void make_work_list(const Params& params, const WorkList& list, const Counters& counters, Stream stream) {
  launch(entry_point_of<MakeWorkList>(), {1}, stream, params, list, counters);
}

}  // namespace anyattn::cuda
