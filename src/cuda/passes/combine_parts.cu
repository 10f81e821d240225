// These kernels combine f32 partial results, in a fixed order. A team of lanes takes four columns of a row, and each
// lane some of the parts, so that even a few rows of many parts keep the GPU's loads going.
#include <algorithm>
#include <array>
#include <limits>

#include "core/error.hpp"
#include "core/rounding.hpp"
#include "cuda/host/binding.hpp"
#include "cuda/instance.cuh"
#include "cuda/passes/passes.hpp"
#include "cuda/tile/fragment.cuh"
#include "cuda/tile/sequence.cuh"
#include "rules/softmax.h"

namespace anyattn::cuda {
namespace {

struct Teams {
  unsigned count;
  int in_warp;  // A team's lanes lie this far apart.
  Divisor vectors, rows, heads;
};

struct CombineParts : DependentLaunch {
  static constexpr int kWarps = 8;
  static constexpr int kThreads = 32 * kWarps;
  static constexpr int kBlocksPerSm = 4;

  // This is one lane's share of the work.
  struct Lane {
    int batch_index, head, row, column;
    int first_part, part_step;
    bool leads;  // It writes the team's result.

    ANYATTN_DEVICE Lane(const Teams& teams, unsigned block) {
      const unsigned team = (block * kWarps + threadIdx.x / 32) * teams.in_warp + (lane_index() & (teams.in_warp - 1));
      const Quotient vector = divide(min(team, teams.count - 1), teams.vectors);
      const Quotient in_head = divide(vector.quotient, teams.rows);
      const Quotient pair = divide(in_head.quotient, teams.heads);
      batch_index = pair.quotient, head = pair.remainder, row = in_head.remainder, column = 4 * vector.remainder;
      first_part = lane_index() >> (__ffs(teams.in_warp) - 1);
      part_step = 32 >> (__ffs(teams.in_warp) - 1);
      leads = first_part == 0 && team < teams.count;
    }

    ANYATTN_DEVICE void write(const Combining& parts, float4 sum) const {
      const Strided& to = parts.whole;
      const int64_t index = index_of(to, batch_index, head, row, column);
      if (parts.in_vectors)
        return with_float_type(to.dtype, [&]<class T>(T) { store_four(static_cast<T*>(to.data) + index, sum); });
      const float values[4] = {sum.x, sum.y, sum.z, sum.w};
#pragma unroll
      for (int n = 0; n < 4; ++n) {
        if (column + n < parts.extent.column) store_from_float(to.data, to.dtype, index + n * to.column, values[n]);
      }
    }
  };

  ANYATTN_DEVICE static float team_sum(const Teams& teams, float value) {
    for (int distance = teams.in_warp; distance < 32; distance *= 2)
      value += __shfl_xor_sync(kWholeWarp, value, distance);
    return value;
  }

  ANYATTN_DEVICE static float4 team_sum(const Teams& teams, float4 sum) {
    return {team_sum(teams, sum.x), team_sum(teams, sum.y), team_sum(teams, sum.z), team_sum(teams, sum.w)};
  }

  ANYATTN_DEVICE static void add(float4& sum, float weight, const float4& term) {
    sum = {fmaf(weight, term.x, sum.x), fmaf(weight, term.y, sum.y), fmaf(weight, term.z, sum.z),
           fmaf(weight, term.w, sum.w)};
  }
};

// Each row of the grid does one sum.
struct SumParts : CombineParts {
  struct Sum {
    Combining parts;
    Teams teams;
  };
  using Sums = std::array<Sum, kMostSums>;

  ANYATTN_DEVICE static void run(const Sums& sums) {
    const auto& [parts, teams] = sums[blockIdx.y];
    const Lane lane(teams, blockIdx.x);
    const float* const first = static_cast<const float*>(parts.from.data) + lane.batch_index * parts.from.batch +
                               lane.head * parts.from.head + lane.row * parts.from.row;
    ptx::wait_for_earlier_kernels();
    if (blockIdx.x * kWarps * teams.in_warp >= teams.count) return;
    float4 sum{};
#pragma unroll 4
    for (int part = lane.first_part; part < parts.count; part += lane.part_step)
      add(sum, 1, __ldcs(reinterpret_cast<const float4*>(first + part * parts.part_stride + lane.column)));
    sum = team_sum(teams, sum);
    if (lane.leads) lane.write(parts, sum);
  }
};

// Each part is a normalised O, which counts by its share of the row's sum.
struct CombineSplits : CombineParts {
  static constexpr int kBlocksPerSm = 3;
  static constexpr int kAtOnce =
      8;  // A lane loads so many parts together, since waits for memory take most of the time.

  ANYATTN_DEVICE static void run(const Combining& parts, const Teams& teams, const Matrix& states, const Strided& lse,
                                 const WorkList& list) {
    if (list.split_rows == nullptr) {
      const Lane lane(teams, blockIdx.x);
      const int first_part = (lane.batch_index * teams.rows.value + lane.row) * parts.count;
      ptx::wait_for_earlier_kernels();
      return combine(parts, teams, states, lse, lane, first_part, parts.count);
    }
    // The split rows stand in for the batch. A block reads its first before it knows how many there are.
    unsigned block = blockIdx.x;
    Lane lane(teams, block);
    ptx::wait_for_earlier_kernels();
    SplitRow row = list.split_rows[lane.batch_index];
    const int count = __ldca(list.split_row_count);
    while (__any_sync(kWholeWarp, lane.batch_index < count)) {
      const int row_parts = lane.batch_index < count ? row.parts : 0;
      lane.batch_index = row.batch_index;
      lane.row = row.row;
      combine(parts, teams, states, lse, lane, row.first_part, row_parts);
      if ((block += gridDim.x) * kWarps * teams.in_warp >= teams.count) return;
      lane = Lane(teams, block);
      if (lane.batch_index < count) row = list.split_rows[lane.batch_index];
    }
  }

  ANYATTN_DEVICE static void combine(const Combining& parts, const Teams& teams, const Matrix& states,
                                     const Strided& lse, const Lane& lane, int first_part, int count) {
    const auto first_of = [&](const Matrix& matrix) {
      return static_cast<const float*>(matrix.data) + lane.head * matrix.head + first_part * matrix.row;
    };
    float max = -kInfinity, total = 0;
    float4 sum{};
    const auto move_max = [&](float new_max) {
      const float factor = rules::rescale_factor(max, new_max);
      max = new_max, total *= factor, sum = {sum.x * factor, sum.y * factor, sum.z * factor, sum.w * factor};
    };
    for (int first = lane.first_part; first < count; first += kAtOnce * lane.part_step) {
      float2 of_part[kAtOnce];  // These are the max and the sum.
      float4 terms[kAtOnce];
      float new_max = max;
#pragma unroll
      for (int n = 0; n < kAtOnce; ++n) {
        const int part = first + n * lane.part_step;
        of_part[n] = {-kInfinity, 0}, terms[n] = {};
        if (part >= count) continue;
        of_part[n] = __ldca(reinterpret_cast<const float2*>(first_of(states)) + part);
        terms[n] =
            __ldcs(reinterpret_cast<const float4*>(first_of(parts.from) + part * parts.part_stride + lane.column));
      }
#pragma unroll
      for (const float2& state : of_part) new_max = fmaxf(new_max, state.x);
      move_max(new_max);
#pragma unroll
      for (int n = 0; n < kAtOnce; ++n) {
        const float weight = of_part[n].y * rules::rescale_factor(of_part[n].x, max);
        total += weight;
        add(sum, weight, terms[n]);
      }
    }
    float team_max = max;
    for (int distance = teams.in_warp; distance < 32; distance *= 2)
      team_max = fmaxf(team_max, __shfl_xor_sync(kWholeWarp, team_max, distance));
    move_max(team_max);
    total = team_sum(teams, total);
    sum = team_sum(teams, sum);
    if (!lane.leads || count == 0) return;
    const float factor = total == 0 ? 0 : ptx::reciprocal(total);
    lane.write(parts, {sum.x * factor, sum.y * factor, sum.z * factor, sum.w * factor});
    if (lse.data != nullptr && lane.column == 0)
      element<float>(lse, lane.batch_index, lane.head, lane.row) = max + rules::log(total);
  }
};

Teams teams_for(const Combining& parts, int at_once) {
  constexpr int64_t kEnoughLanes = 1 << 17;
  const core::Axes& extent = parts.extent;
  const int64_t vectors = divide_up(extent.column, 4);
  const int64_t count = extent.batch * extent.head * extent.row * vectors;
  if (count > std::numeric_limits<int32_t>::max())
    throw core::Error(ANYATTN_UNSUPPORTED, "the problem's partial results have 2^33 elements or more");
  // Two teams side by side read a whole sector of 32 bytes.
  int lanes = 1;
  while (lanes < 16 && at_once * lanes < parts.count && count * lanes < kEnoughLanes) lanes *= 2;
  return {static_cast<unsigned>(count), 32 / lanes, make_divisor(vectors), make_divisor(extent.row),
          make_divisor(extent.head)};
}

int64_t block_count(const Teams& teams) {
  return divide_up(int64_t{teams.count}, CombineParts::kWarps * teams.in_warp);
}

}  // namespace

void sum_parts(std::span<const Combining> all, Stream stream) {
  SumParts::Sums sums{};
  Grid grid{0, static_cast<int>(all.size())};
  for (size_t index = 0; index < all.size(); ++index) {
    sums.at(index) = {all[index], teams_for(all[index], 4)};
    grid.blocks = std::max(grid.blocks, block_count(sums[index].teams));
  }
  if (!all.empty()) launch(entry_point_of<SumParts>(), grid, stream, sums);
}

void combine_splits(const Combining& parts, const Matrix& states, const Strided& lse, const WorkList& list,
                    int64_t most_rows, Stream stream) {
  constexpr int64_t kMostListedBlocks = 384;
  Combining all = parts;
  if (most_rows > 0) all.extent = {most_rows, parts.extent.head, 1, parts.extent.column};
  const Teams teams = teams_for(all, CombineSplits::kAtOnce);
  const int64_t blocks = most_rows > 0 ? std::min(block_count(teams), kMostListedBlocks) : block_count(teams);
  launch(entry_point_of<CombineSplits>(), {blocks}, stream, parts, teams, states, lse, list);
}

}  // namespace anyattn::cuda
