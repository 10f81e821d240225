// How decode shares out its work. The query heads of a KV head are folded into one matrix, whose row n is query
// n / group size of head n % group size; and each sequence's keys are split among as many blocks as its length earns.
#pragma once

#include <algorithm>
#include <cstdint>

namespace anyattn::cuda::decode {

struct alignas(16) Split {
  int entry;
  int index;
  int count;  // of the entry's splits; 0: this one is spare
  int bad_offsets;
};

struct Sharing {
  static constexpr int kMostRounds = 8;

  int items;  // splits over the whole batch, spare ones included
  // Made on the device where lengths differ. Without them, every entry has items / batch.
  Split* splits;
  int* first_item;  // for each entry

  int blocks_at_once;  // that the GPU can give one KV head's row tile, over the whole batch
  int row_warps;       // each takes 16 rows; a block's other warps take other keys or columns
  int row_tiles;
  int planned_rows;  // folded; a sequence that turns out to have more is not split
  bool v_within_k;

  // For each item, KV head and planned row.
  float* partial_totals;  // pairs
  float* partial_values;

  // Enough to fill the GPU; and, where splits stay long, to fill it several times, so that the last round is short.
  [[nodiscard]] constexpr int splits_for(int keys, int64_t all_keys) const {
    constexpr float kShortest = 128;
    constexpr float kLong = 2048;
    const float one_round = static_cast<float>(all_keys) / static_cast<float>(blocks_at_once);
    const float size = std::max(std::min(one_round, std::max(one_round / kMostRounds, +kLong)), +kShortest);
    return std::max(static_cast<int>((static_cast<float>(keys) / size) + 0.25F), 1);
  }
};

}  // namespace anyattn::cuda::decode
