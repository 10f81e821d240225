// Decode packs the query heads of a GQA group into one matrix, whose row n is query n / group size of head n % group
// size. It uses split-KV: each sequence's keys are split among as many blocks as its length earns.
#pragma once

#include <algorithm>
#include <cstdint>

namespace anyattn::cuda::decode {

struct alignas(16) Split {
  int batch_index;
  int index;
  int count;  // The sequence has this many splits. It is 0 in a spare Split.
  int bad_offsets;
};

struct SplitKv {
  static constexpr int kMostRounds = 8;

  int items;  // This counts the splits of the whole batch, spare ones included.
  // These tables are made on the device where lengths differ. Without them, every sequence has items / batch splits.
  Split* splits;
  int* first_item;  // Each sequence has one.

  int blocks_at_once;  // The GPU can give this many blocks to one KV head's row tile, over the whole batch.
  int row_warps;       // Each takes 16 rows, and a block's other warps take other keys or columns.
  int row_tiles;
  int planned_rows;  // A sequence that turns out to have more packed rows is not split.
  int fewest_keys;   // A split has about this many at least.
  bool v_within_k;

  // Each item, KV head and planned row has a SoftmaxState and a row of unnormalised O.
  float* partial_states;
  float* partial_values;

  // Gives enough splits to fill the GPU. Where they stay long, it fills the GPU several times, so that the last round
  // is short.
  [[nodiscard]] constexpr int splits_for(int keys, int64_t all_keys) const {
    constexpr float kLong = 2048;
    const float one_round = static_cast<float>(all_keys) / static_cast<float>(blocks_at_once);
    const float size =
        std::max(std::min(one_round, std::max(one_round / kMostRounds, +kLong)), static_cast<float>(fewest_keys));
    return std::max(static_cast<int>((static_cast<float>(keys) / size) + 0.25F), 1);
  }
};

}  // namespace anyattn::cuda::decode
