#pragma once

#include <algorithm>
#include <numeric>

#include "core/rounding.hpp"
#include "cpu/arena.hpp"
#include "cpu/backward_mainloop.hpp"
#include "cpu/call.hpp"
#include "cpu/scheduler.hpp"

namespace anyattn::cpu {

// dbias is dS, and where it cannot be fused it takes a sweep of its own. A task owns a tile of dbias and sums over the
// axes that the bias broadcasts along, so the order of the sum is fixed and it needs no memory beyond the tile.
class BiasGradient {
 public:
  BiasGradient(const Call& call, BackwardMainloop& mainloop, Arena& arena)
      : call_(call),
        extent_(call.problem[Operand::dbias].extent),
        mainloop_(mainloop),
        dbias_(arena.tile(call[Operand::dbias] ? kTaskRows : 0, call.block_kv)) {}

  void run(Scheduler& scheduler) {
    if (!call_[Operand::dbias]) return;
    const core::Problem& problem = call_.problem;
    const int rows = static_cast<int>(extent_.row);
    const int keys = static_cast<int>(extent_.column);
    const double pairs = 1.0 * problem.batch * problem.heads * problem.q_len * problem.kv_len;
    const double pairs_per_element = pairs / static_cast<double>(problem[Operand::dbias].element_count());
    for (int64_t matrix = 0; matrix < extent_.batch * extent_.head; ++matrix) {
      for (int row_block = 0; row_block < divide_up(rows, kTaskRows); ++row_block) {
        for (int key_block = 0; key_block < divide_up(keys, call_.block_kv); ++key_block) {
          const Task task{static_cast<int>(matrix / extent_.head), static_cast<int>(matrix % extent_.head),
                          block_of(row_block, kTaskRows, rows), block_of(key_block, call_.block_kv, keys)};
          // This sweep runs two of backward's five GEMMs.
          const double cost = 0.4 * pairs_per_element * length_of(task.rows) * length_of(task.keys);
          if (scheduler.claims(cost + 1)) compute(task);
        }
      }
    }
  }

 private:
  // This many rows repay the packing of a block of keys.
  static constexpr int kTaskRows = 192;

  // The members are indices into dbias.
  struct Task {
    int batch_index;
    int head;
    Range rows;
    Range keys;
  };

  // Gives the indices of the scores that add to `indices` on an axis of dbias.
  static Range summed(int64_t extent, Range indices, int all) {
    return extent == 1 ? Range{0, all} : overlap(indices, {0, all});
  }

  void compute(const Task& task) {
    std::fill(dbias_.data, dbias_.row(length_of(task.rows)), 0.0F);
    const Range batch = summed(extent_.batch, {task.batch_index, task.batch_index + 1}, call_.problem.batch);
    const Range heads = summed(extent_.head, {task.head, task.head + 1}, call_.problem.heads);
    for (int batch_index = batch.lo; batch_index < batch.hi; ++batch_index) {
      const Sequence sequence = call_.sequence_at(batch_index);
      for (int head = heads.lo; head < heads.hi; ++head) add_head(call_.single_head(sequence, head), task);
    }
    call_.routines.store(
        dbias_, kUnscaled,
        call_[Operand::dbias].block(task.batch_index, task.head, task.rows.lo, length_of(task.rows), task.keys));
  }

  void add_head(const GqaGroup& head, const Task& task) {
    const rules::Band& band = head.sequence.band;
    const Range rows = summed(extent_.row, task.rows, band.rows);
    const Range blocks = rules::tiles_touching(summed(extent_.column, task.keys, band.keys), call_.block_kv);
    for (int index = blocks.lo; index < blocks.hi; ++index) {
      const Range block = block_of(index, call_.block_kv, band.keys);
      for (QueryRange rest = head.queries_of(overlap(rows, rules::rows_of_any_key(band, block))); rest.size() > 0;) {
        mainloop_.for_each_run(mainloop_.take_tile(head, block, rest), nullptr,
                               [&](const TileInfo& tile, const auto& matrices) { add_tile(tile, matrices.ds, task); });
      }
    }
  }

  void add_tile(const TileInfo& tile, Tile ds, const Task& task) {
    for (int row = 0; row < tile.rows(); ++row) {
      float* const sums = dbias_.row(extent_.row == 1 ? 0 : tile.strip[row].row - task.rows.lo);
      if (extent_.column == 1) {
        *sums += std::reduce(ds.row(row), ds.row(row) + tile.columns());
      } else {
        call_.routines.add_scaled(ds.row(row), 1, sums + (tile.keys.lo - task.keys.lo), tile.columns());
      }
    }
  }

  const Call& call_;
  const core::Axes& extent_;
  BackwardMainloop& mainloop_;
  Tile dbias_;
};

}  // namespace anyattn::cpu
