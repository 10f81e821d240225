#pragma once

#include <atomic>
#include <cstdint>
#include <span>

#include "cpu/arena.hpp"
#include "cpu/call.hpp"
#include "cpu/key_gradient.hpp"
#include "cpu/kv_loader.hpp"
#include "cpu/relative_bias_gradient.hpp"
#include "cpu/row_statistics.hpp"
#include "cpu/scores.hpp"

namespace anyattn::cpu {

// A block of keys goes through its queries downwards. It waits for the earlier blocks only where it touches dQ.
struct alignas(kCacheLineBytes) Progress {
  static constexpr int64_t kFinished = -1;

  std::atomic<int64_t> own{INT64_MAX};  // This is the lowest query that the block has passed.
  std::atomic<int64_t> all{INT64_MAX};  // The earlier blocks are known to have passed this one too.
};

// A task is one block of keys against some of the queries that see it.
struct BackwardTask {
  Range block;
  QueryRange queries;
  bool computes_dq = true;   // A row's blocks must add to its dQ in order.
  bool computes_dkv = true;  // This needs all of the block's queries.

  // In a wavefront, the task waits for the earlier blocks' progress and reports its own.
  std::span<const Progress> earlier{};  // NOLINT(readability-redundant-member-init): -Wextra wants the initialiser.
  Progress* progress = nullptr;

  // If this is given, dS is added to it. It is f32 with contiguous rows, and broadcasts along the batch.
  const Tensor* dbias = nullptr;

  // If these are given, the diagonals of dS are added to them.
  const SequenceDiagonalSums* diagonal_sums = nullptr;

  // If the thread's next task is known, the last strip prefetches what that begins with.
  const GqaGroup* next_group = nullptr;
  Range next_block{};
};

class BackwardMainloop {
 public:
  // The matrices of one tile last until the next is computed. P has had dropout applied.
  struct TileMatrices {
    Matrix q;
    Matrix d_out;
    Matrix p;
    Tile ds;
  };

  // `dq_accumulator` is f32 with contiguous rows, and may be dq itself. `row_factors` is for RowStatistics.
  BackwardMainloop(const Call& call, const Tensor& dq_accumulator, const Tensor& row_factors, Arena& arena);

  void run(const GqaGroup& group, const BackwardTask& task);

  // Passes a checkpoint, and takes the last strip off `queries`.
  [[nodiscard]] TileInfo take_tile(const GqaGroup& group, Range block, QueryRange& queries) const;

  // Computes dS for each visible run of the strip's block, beginning with `tile`, and visits it with its matrices.
  template <class Visit>
  void for_each_run(TileInfo tile, Prefetcher* prefetcher, const Visit& visit) {
    if (is_empty(tile.keys)) return;
    const Matrix d_out = call_.load_strip(Operand::d_out, tile.group, tile.strip, d_out_);
    statistics_.load(tile.group, tile.strip, d_out);
    const Matrix q = call_.load_strip(Operand::q, tile.group, tile.strip, q_);
    for (; !is_empty(tile.keys); scores_.advance(tile)) visit(tile, compute_ds(tile, q, d_out, prefetcher));
  }

  [[nodiscard]] const TileMask& tile_mask() const { return scores_.tile_mask(); }
  [[nodiscard]] RowStatistics& statistics() { return statistics_; }

 private:
  // If the block does not stay in the cache, each GEMM prefetches the part of it that the next GEMM needs.
  void prefetch_part(const Lines& part, Prefetcher* prefetcher) const {
    if (outgrows_cache_ && prefetcher != nullptr) prefetcher->add(part);
  }

  void prefetch_strip(const GqaGroup& group, QueryRange queries, Prefetcher& prefetcher) const;
  void prefetch_next_task(const BackwardTask& task, Prefetcher& prefetcher) const;
  [[nodiscard]] TileMatrices compute_ds(const TileInfo& tile, const Matrix& q, const Matrix& d_out,
                                        Prefetcher* prefetcher);
  void multiply_gradients(const TileInfo& tile, const TileMatrices& matrices, const BackwardTask& task,
                          Update dq_update, Prefetcher& prefetcher);
  void add_to_dbias(const TileInfo& tile, Tile ds, const Tensor& dbias) const;
  void add_to_dq(const TileInfo& tile) const;

  const Call& call_;
  const Routines& routines_;
  const GemmRoutines& gemm_;
  const Tensor& dq_accumulator_;
  bool outgrows_cache_;
  Query* queries_;
  Tile q_;
  Tile d_out_;
  Tile ds_;  // This holds dP first.
  Scores scores_;
  KvLoader kt_;
  KvLoader vt_;
  KvLoader k_;
  RowStatistics statistics_;
  Tile dq_;
  KeyGradient dk_;
  KeyGradient dv_;
  BlockDiagonalSums diagonal_sums_;
  std::byte* strip_pack_buffer_;  // This takes Q or dO.
  std::byte* tile_pack_buffer_;   // This takes P or dS.
};

}  // namespace anyattn::cpu
