// Forward's producer fills the pipelines of Q, K and V. `Body` is the kernel, which gives its sizes and its shared
// memory.
#pragma once

#include "cuda/sm90/pipeline.cuh"
#include "cuda/sm90/tile.cuh"
#include "cuda/tile/key_finder.cuh"

namespace anyattn::cuda::sm90 {

// TMA never fills Q's spare rows, whose scores have a say in how their warp sums the others'. The whole block calls
// this.
template <class Body>
ANYATTN_DEVICE void zero_spare_queries(const Params& params, const Divisor& tile_queries,
                                       typename Body::Shared& shared) {
  const int used = tile_queries.value * params.packed_heads.value;
  if (__builtin_expect(used >= Body::kQueries, 1)) return;
  for (auto& tile : shared.q) tile.zero_rows_from(used);
  ptx::fence_async();
}

template <class Body>
struct ProducerOfQueries {
  const Params& params;
  const TensorMaps& maps;
  typename Body::Shared& shared;
  const SchedulerArguments& scheduling;
  unsigned q_count = 0;

  // A single stage of Q empties late, so K goes ahead, and Q waits in the L2 cache.
  ANYATTN_DEVICE void before_first_keys(const WorkTile& work) {
    if (Body::kQueryStages > 1) return load_q(work);
    if (ptx::elect_one()) shared.q[0].prefetch_packed(maps.q, q_box(work));
  }

  ANYATTN_DEVICE void after_first_keys(const WorkTile& work) {
    if (Body::kQueryStages == 1) load_q(work);
  }

  ANYATTN_DEVICE Box q_box(const WorkTile& work) const {
    return box_of<Side::queries>(params, params.q, work.sequence, work.head, work.first);
  }

  ANYATTN_DEVICE void load_q(const WorkTile& work) {
    ptx::Barrier& full = shared.q_pipeline.acquire(q_count);
    if (ptx::elect_one()) {
      full.arrive_expecting(sizeof shared.q[0] / Body::kQueries * scheduling.schedule.tile_size.value *
                            params.packed_heads.value);
      shared.q[shared.q_pipeline.stage(q_count)].load_packed(maps.q, q_box(work), full);
    }
    ++q_count;
  }
};

// One warp has TMA load whole tiles: K_j and then V_(j-1), in the order in which the consumers need them.
template <class Body>
struct ProducerOfWholeTiles : ProducerOfQueries<Body> {
  using ProducerOfQueries<Body>::params, ProducerOfQueries<Body>::maps, ProducerOfQueries<Body>::shared;
  static constexpr int kKeys = Body::kKeys;

  unsigned j = 0;
  Box v_box{};  // These two describe V_(j-1), which is still to be loaded.
  int v_unused = 0;

  ANYATTN_DEVICE unsigned run() {
    shared.scheduler.template produce<Side::keys, kKeys, modifies_scores(Body::kVariant)>(
        params, this->scheduling, [&](const auto&... each) { load(each...); });
    if (Body::kDelaysValues && j > 0) load_v(j - 1, v_unused);
    return j;
  }

  ANYATTN_DEVICE void load(const WorkTile& work, const TileInfo& info, bool is_first, int unused) {
    if (is_first) this->before_first_keys(work);
    Box k_box = box_of<Side::keys>(params, params.k, work.sequence, work.kv_head, info.first);
    load_kv(shared.k, shared.k_pipeline, j, maps.k, k_box, 0, 0, &info);
    if (Body::kDelaysValues && j > 0) load_v(j - 1, v_unused);
    if (is_first) this->after_first_keys(work);
    v_box = box_of<Side::keys>(params, params.v, work.sequence, work.kv_head, info.first);
    v_unused = unused;
    if (!Body::kDelaysValues) load_v(j, unused);
    ++j;
#pragma unroll 1
    for (int tile = 1; tile <= info.unmasked_after; ++tile, ++j) {
      k_box = k_box.below(kKeys);
      load_kv(shared.k, shared.k_pipeline, j, maps.k, k_box, 0, 0);
      if (Body::kDelaysValues) load_v(j - 1, 0);
      v_box = v_box.below(kKeys);
      if (!Body::kDelaysValues) load_v(j, 0);
    }
  }

  ANYATTN_DEVICE void load_v(unsigned count, int unused) const {
    load_kv(shared.v, shared.v_pipeline, count, maps.v, v_box, Body::first_column(), unused);
  }

  template <class Tile, class Stages>
  ANYATTN_DEVICE void load_kv(Tile* tiles, Stages& pipeline, unsigned count, const CUtensorMap& map, const Box& box,
                              int column, int unused, const TileInfo* info = nullptr) const {
    ptx::Barrier& full = pipeline.acquire(count);
    ptx::Barrier& landed = shared.filter.barrier_for(unused, full);
    const unsigned stage = pipeline.stage(count);
    if (ptx::elect_one()) {
      if (info != nullptr) shared.infos[stage] = *info;
      landed.arrive_expecting(sizeof tiles[0]);
      tiles[stage].load(map, box, landed, 0, column);
    }
    shared.filter.hand_on(tiles[stage], unused, full);
  }
};

// Pages come in pieces, so one warp loads Q and K, and another V. Each looks up a tile's pages before it waits for the
// stage. With TMA each lane then loads one piece; otherwise the warp gathers the rows.
template <class Body>
struct ProducerOfPieces : ProducerOfQueries<Body> {
  using ProducerOfQueries<Body>::params, ProducerOfQueries<Body>::maps, ProducerOfQueries<Body>::shared;
  static constexpr int kKeys = Body::kKeys;

  bool of_values;
  unsigned j = 0;

  ANYATTN_DEVICE unsigned run() {
    shared.scheduler.template produce<Side::keys, kKeys, modifies_scores(Body::kVariant)>(
        params, this->scheduling, [&](const auto&... each) { load(each...); }, of_values);
    return j;
  }

  ANYATTN_DEVICE void load(const WorkTile& work, const TileInfo& info, bool is_first, int unused) {
    if (is_first && !of_values) this->before_first_keys(work);
#pragma unroll 1
    for (int tile = 0; tile <= info.unmasked_after; ++tile, ++j) {
      const int first = info.first + tile * kKeys;
      if (of_values) {
        load_kv<true>(shared.v, shared.v_pipeline, work, first, unused, info, false);
      } else {
        load_kv<false>(shared.k, shared.k_pipeline, work, first, 0, info, tile == 0);
        if (is_first && tile == 0) this->after_first_keys(work);
      }
    }
  }

  template <bool kValues, class Tile, class Stages>
  ANYATTN_DEVICE void load_kv(Tile* tiles, Stages& pipeline, const WorkTile& work, int first, int unused,
                              const TileInfo& info, bool has_info) const {
    const Matrix& matrix = kValues ? params.v : params.k;
    const int column = kValues ? Body::first_column() : 0;
    Tile& tile = tiles[pipeline.stage(j)];
    const auto acquire = [&]() -> ptx::Barrier& {
      ptx::Barrier& full = pipeline.acquire(j);
      if (has_info && ptx::elect_one()) shared.infos[pipeline.stage(j)] = info;
      return full;
    };
    if (maps.gathers) {
      constexpr int kRows = kKeys % 32 == 0 ? 32 : 16;
      const rules::Range usable{first_key_in_use(params, work.sequence), work.sequence.band.keys};
      // The tile past the end, which a work tile gets if it sees nothing, is all zeros.
      const bool exists = first < usable.hi;
      const int columns = !exists ? 0 : kValues ? params.value_dim : params.head_dim;
      // These copies spare the loop its reads of shared memory.
      Sequence sequence{work.sequence.batch_index};
      sequence.kv_begin = work.sequence.kv_begin;
      const int kv_head = work.kv_head;
      const auto find = [&](int row) {
        return exists ? find_nearest_key(params, sequence, usable, first + row + lane_index()) : FoundKey{};
      };
      FoundKey found = find(0);
      ptx::Barrier& full = acquire();
#pragma unroll 1
      for (int row = 0; row < kKeys; row += kRows) {
        const auto* const start = found.template any_row_in<uint16_t>(params, matrix, kv_head);
        found = find(row + kRows);
        tile.template gather_kv<kRows, (Body::kProducerRegisters < 32 ? 2 : 4), false>(
            row, start, column, columns, kValues ? params.unaligned_v : params.unaligned_k);
      }
      return arrive_after_gather(full);
    }
    const int piece = lane_index() * maps.page_piece;
    const Box box =
        paged_box_of(params, matrix, work.sequence, work.kv_head, first + min(piece, kKeys - maps.page_piece));
    ptx::Barrier& full = acquire();
    ptx::Barrier& landed = shared.filter.barrier_for(unused, full);
    if (ptx::elect_one()) landed.arrive_expecting(sizeof tile);
    __syncwarp();
    if (piece < kKeys) tile.load(kValues ? maps.v : maps.k, box, landed, piece, column);
    __syncwarp();
    if (kValues) shared.filter.hand_on(tile, unused, full);
  }
};

// Every warp of the producer's warpgroup may call this. The one that loads V gets the count of its tiles, and the
// others get -1.
template <class Body>
ANYATTN_DEVICE int64_t produce_for_forward(const Params& params, const KernelArguments& arguments,
                                           typename Body::Shared& shared, int warp) {
  const ProducerOfQueries<Body> queries{params, arguments.maps, shared, arguments.scheduler};
  if constexpr (Body::kMayHavePieces) {
    if (__builtin_expect(is_paged(params) | arguments.maps.gathers, 0)) {
      if (warp != kProducerWarp && warp != kValueWarp) return -1;
      const int64_t count = ProducerOfPieces<Body>{queries, warp == kValueWarp}.run();
      return warp == kValueWarp ? count : -1;
    }
  }
  return warp == kProducerWarp ? int64_t{ProducerOfWholeTiles<Body>{queries}.run()} : -1;
}

}  // namespace anyattn::cuda::sm90
