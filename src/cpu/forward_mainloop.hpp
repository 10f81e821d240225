#pragma once

#include "cpu/arena.hpp"
#include "cpu/call.hpp"
#include "cpu/kv_loader.hpp"
#include "cpu/scores.hpp"

namespace anyattn::cpu {

// A task is a block of queries against a run of keys. Split-KV cuts that run only between blocks of keys. With
// key_indices, `keys` are places in each row's list.
struct ForwardTask {
  const GqaGroup& group;
  QueryRange queries;
  Range keys;
  const GqaGroup* next_group = nullptr;  // If the thread takes this next, the last block prefetches its start.
};

class ForwardMainloop {
 public:
  ForwardMainloop(const Call& call, Arena& arena);

  // Starts `softmax` anew, and passes the task's keys through it.
  void run(const ForwardTask& task, const OnlineSoftmax& softmax);

  // Adds the sinks to a softmax that has met all keys, and writes out and lse.
  void epilogue(const ForwardTask& task, const OnlineSoftmax& softmax) const;

  [[nodiscard]] const TileMask& tile_mask() const { return scores_.tile_mask(); }
  [[nodiscard]] float softmax_scale() const { return scores_.softmax_scale(); }

 private:
  void run_prefill(const ForwardTask& task, const Matrix& q_rows, const OnlineSoftmax& softmax);
  void run_decode(const ForwardTask& task, const Matrix& q_rows, const OnlineSoftmax& softmax) const;
  void run_listed(const ForwardTask& task, const Matrix& q_rows, const OnlineSoftmax& softmax);
  void add_packed_tile(const TileInfo& tile, const Panel& q, int queries, const OnlineSoftmax& softmax,
                       Prefetcher* prefetcher);
  void add_decode_tile(const TileInfo& tile, const Matrix& q_rows, const OnlineSoftmax& softmax, Range next_keys) const;
  [[nodiscard]] bool suits_decode_gemms(int queries) const;
  [[nodiscard]] Panel online_softmax(const TileInfo& tile, const ScoreTile& s, const OnlineSoftmax& softmax) const;
  void prefetch_block(const ForwardTask& task, int index, Prefetcher& prefetcher) const;

  const Call& call_;
  const Routines& routines_;
  const GemmRoutines& gemm_;
  Query* queries_;
  Tile q_;
  float* lse_;
  Scores scores_;
  Scores decode_scores_;  // It shares the memory of scores_, unless it takes more keys.
  KvLoader kt_;
  KvLoader v_;
  std::byte* q_pack_buffer_;
  std::byte* p_pack_buffer_;
};

}  // namespace anyattn::cpu
