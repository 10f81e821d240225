#pragma once

#include <atomic>
#include <cstdint>

#include "cpu/arena.hpp"
#include "cpu/call.hpp"
#include "cpu/key_gradient.hpp"
#include "cpu/kv_loader.hpp"
#include "cpu/row_statistics.hpp"
#include "cpu/scores.hpp"

namespace anyattn::cpu {

// This is the lowest query whose dQ a block of keys has added to. A block goes through its queries downwards.
struct alignas(kCacheLineBytes) Progress {
  std::atomic<int64_t> query{INT64_MAX};
};

// A task is one block of keys against some of the queries that see it.
struct BackwardTask {
  Range block;
  QueryRange queries;
  bool computes_dq = true;   // A row's blocks must add to its dQ in order.
  bool computes_dkv = true;  // This needs all of the block's queries.

  // In a wavefront, the task waits for the previous block's progress and reports its own.
  const Progress* previous = nullptr;
  Progress* progress = nullptr;

  // If this is given, dS is added to it. It is f32 with contiguous rows, and broadcasts along the batch.
  const Tensor* dbias = nullptr;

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

  // The tile must have keys.
  [[nodiscard]] TileMatrices compute_ds(const TileInfo& tile, Prefetcher* prefetcher = nullptr);

  [[nodiscard]] RowStatistics& statistics() { return statistics_; }

 private:
  // If the block does not stay in the cache, each GEMM prefetches the part of it that the next GEMM needs.
  void prefetch_part(const Lines& part, Prefetcher* prefetcher) const {
    if (outgrows_cache_ && prefetcher != nullptr) prefetcher->add(part);
  }

  void prefetch_strip(const GqaGroup& group, QueryRange queries, Prefetcher& prefetcher) const;
  void prefetch_next_task(const BackwardTask& task, Prefetcher& prefetcher) const;
  void multiply_gradients(const TileInfo& tile, const TileMatrices& matrices, const BackwardTask& task,
                          Prefetcher& prefetcher);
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
  std::byte* strip_pack_buffer_;  // This takes Q or dO.
  std::byte* tile_pack_buffer_;   // This takes P or dS.
};

}  // namespace anyattn::cpu
