// Where the sequences of a batch may differ widely, a small kernel lists forward's work tiles from the lengths on the
// device, and gives each sequence's keys as many splits as they earn.
#pragma once

#include <algorithm>
#include <cstdint>

#include "cuda/params.hpp"

namespace anyattn::cuda {

// This sums up the tiles of queries of one head, or of one set of packed heads.
struct Demand {
  float tiles;
  float keys;  // This sums the keys that each tile meets.
  float longest;
};

struct SplitRule {
  static constexpr int kMostRounds = 4;

  float slots;  // The GPU runs so many of a Demand's tiles at once.
  int fewest_keys;
  int most_more;  // Splitting may add this many tiles.

  // Gives the most keys that a split takes.
  [[nodiscard]] constexpr int split_size(const Demand& demand) const {
    const float size =
        std::max({balanced_size(demand), static_cast<float>(fewest_keys), demand.keys / static_cast<float>(most_more)});
    return static_cast<int>(std::min(size, 0x1p30F)) + 1;
  }

 private:
  [[nodiscard]] constexpr float balanced_size(const Demand& demand) const {
    const auto whole = [](float value) { return static_cast<float>(static_cast<int64_t>(value)); };
    // Tiles of one length end together if they nearly fill some rounds.
    for (int most = 1; most <= kMostRounds && demand.longest * demand.tiles < 1.1F * demand.keys; ++most) {
      const float splits = std::max(whole(static_cast<float>(most) * slots / demand.tiles), 1.0F);
      const float rounds = splits * demand.tiles / slots;
      if (rounds >= 0.85F * whole(rounds + 0.999F)) return demand.longest / splits;
    }
    // A few tiles still fit into one round if each has a short last split. Many even out if the splits are short.
    return demand.keys / (3 * demand.tiles <= slots ? slots - demand.tiles : 3 * slots);
  }
};

// This is a row of q whose keys are split.
struct alignas(16) SplitRow {
  int batch_index;
  int row;
  int first_part;
  int parts;  // An entry with none stands for no row.
};

struct WorkList {
  static constexpr int kTileBytes = 80;

  SplitRule rule;
  Divisor tile_size;
  int capacity;
  WorkTile* tiles;
  SplitRow* split_rows;
  int* split_row_count;
};

}  // namespace anyattn::cuda
