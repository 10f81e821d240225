// This is FlashAttention's backward pass for one block of keys. Its K, V, dK and dV stay in the cache while the strips
// of queries pass, so a task reads each row of Q, O and dO once, and adds to each row of dQ once.
#include "cpu/backward_mainloop.hpp"

#include <algorithm>
#include <utility>

#include "cpu/pool.hpp"
#include "os/machine.hpp"

namespace anyattn::cpu {
namespace {

// Tells whether the f32 rows in use exceed the cache, as they do for a wide head. A key has K, K^T, V^T, dK and dV, and
// a query of this strip or the next has Q, O, dO and dQ.
bool outgrows_cache(const Call& call) {
  const core::Problem& problem = call.problem;
  const int64_t keys = std::min(call.block_kv, problem.expected_kv_len);
  const int64_t queries = std::min(int64_t{2} * call.block_q, int64_t{problem.expected_q_len} * problem.group_size());
  const int64_t row_bytes = int64_t{sizeof(float)} * (problem.head_dim + problem.value_dim) / 2;
  return !call.routines.gemm.packs_a && (5 * keys + 4 * queries) * row_bytes > os::second_level_cache_bytes();
}

// Tells whether the block adds to the strip's dQ, or must begin or end the sum of one of its rows.
bool touches_dq(const TileInfo& tile) {
  const rules::Band& band = tile.group.sequence.band;
  return !is_empty(tile.keys) || rules::keys_of_row(band, tile.strip.back().row).lo >= tile.block.lo ||
         rules::keys_of_row(band, tile.strip.front().row).hi <= tile.block.hi;
}

void wait_for_earlier_blocks(const BackwardTask& task, int64_t query) {
  for (auto block = task.earlier.rbegin(); block != task.earlier.rend(); ++block) {
    wait_until([&] {
      checkpoint();
      return block->own.load(std::memory_order_acquire) <= query;
    });
    if (block->all.load(std::memory_order_acquire) <= query) return;
  }
}

void report_progress(const BackwardTask& task, int64_t query, bool has_waited) {
  if (task.progress == nullptr) return;
  if (has_waited) task.progress->all.store(query, std::memory_order_release);
  task.progress->own.store(query, std::memory_order_release);
}

}  // namespace

BackwardMainloop::BackwardMainloop(const Call& call, const Tensor& dq_accumulator, const Tensor& row_factors,
                                   Arena& arena)
    : call_(call),
      routines_(call.routines),
      gemm_(routines_.gemm),
      dq_accumulator_(dq_accumulator),
      outgrows_cache_(outgrows_cache(call)),
      queries_(arena.array<Query>(call.block_q)),
      q_(arena.tile(call.block_q, call.problem.head_dim)),
      d_out_(arena.tile(call.block_q, call.problem.value_dim)),
      ds_(arena.tile(call.block_q, call.block_kv)),
      scores_(call, call.block_q, arena),
      kt_(call, Operand::k, call.problem.k_format, Transpose::yes, arena),
      vt_(call, Operand::v, call.problem.v_format, Transpose::yes, arena),
      k_(call, Operand::k, call.problem.k_format, Transpose::no, arena),
      statistics_(call, row_factors, scores_, kt_, arena),
      dq_(arena.tile(call.block_q, call.problem.head_dim)),
      dk_(call, call.problem.head_dim, arena),
      dv_(call, call.problem.value_dim, arena),
      diagonal_sums_(call, arena),
      strip_pack_buffer_(arena.pack_buffer(call.block_q, std::max(call.problem.head_dim, call.problem.value_dim))),
      tile_pack_buffer_(arena.pack_buffer(call.block_q, call.block_kv)) {}

void BackwardMainloop::run(const GqaGroup& group, const BackwardTask& task) {
  // The prologue empties dK and dV.
  dk_.begin(task.block);
  dv_.begin(task.block);
  const bool sums_diagonals = task.diagonal_sums != nullptr;
  if (sums_diagonals) diagonal_sums_.begin(group, task.queries, task.block);

  // The main loop runs the five GEMMs for each strip, and prefetches the next strip meanwhile.
  for (QueryRange rest = task.queries; rest.size() > 0;) {
    const TileInfo tile = take_tile(group, task.block, rest);
    if (!is_empty(tile.keys)) {
      Prefetcher prefetcher;
      if (rest.size() > 0) {
        prefetch_strip(group, rest, prefetcher);
      } else if (task.next_group != nullptr) {
        prefetch_next_task(task, prefetcher);
      }
      Update dq_update = Update::overwrite;
      for_each_run(tile, &prefetcher, [&](const TileInfo& run, const TileMatrices& matrices) {
        if (task.dbias != nullptr) add_to_dbias(run, matrices.ds, *task.dbias);
        if (sums_diagonals) diagonal_sums_.add(run, matrices.ds);
        multiply_gradients(run, matrices, task, std::exchange(dq_update, Update::add), prefetcher);
      });
    }
    // In a wavefront, the earlier blocks must add to these rows of dQ first.
    const bool adds = task.computes_dq && touches_dq(tile);
    if (adds) {
      wait_for_earlier_blocks(task, rest.hi);
      add_to_dq(tile);
    }
    report_progress(task, rest.hi, adds);
  }
  if (sums_diagonals) {
    // The next block has rows of dQ that this one lacks, and need not wait with it.
    report_progress(task, 0, false);
    wait_for_earlier_blocks(task, Progress::kFinished);
    diagonal_sums_.add_to(*task.diagonal_sums, group);
  }
  report_progress(task, Progress::kFinished, sums_diagonals);

  // The epilogue writes dK and dV. The scale is applied only now, to dK here and to dQ in add_to_dq.
  if (task.computes_dkv) {
    dk_.store(call_.problem.scale, group.key_rows(call_[Operand::dk], task.block));
    dv_.store(1, group.key_rows(call_[Operand::dv], task.block));
  }
}

// Takes the last strip of `queries`.
void BackwardMainloop::prefetch_strip(const GqaGroup& group, QueryRange queries, Prefetcher& prefetcher) const {
  const Range rows = group.rows_of({std::max(queries.hi - call_.block_q, queries.lo), queries.hi});
  group.prefetch(dq_accumulator_, rows, prefetcher);
  for (const Operand operand : {Operand::q, Operand::d_out, Operand::out})
    group.prefetch(call_[operand], rows, prefetcher);
}

void BackwardMainloop::prefetch_next_task(const BackwardTask& task, Prefetcher& prefetcher) const {
  const GqaGroup& group = *task.next_group;
  for (const Operand operand : {Operand::dk, Operand::dv})
    prefetcher.add(group.key_rows(call_[operand], task.next_block));
  prefetch_strip(group, group.queries_of(rules::rows_of_any_key(group.sequence.band, task.next_block)), prefetcher);
  vt_.prefetch(group, task.next_block, prefetcher);
  kt_.prefetch(group, task.next_block, prefetcher);
}

BackwardMainloop::TileMatrices BackwardMainloop::compute_ds(const TileInfo& tile, const Matrix& q, const Matrix& d_out,
                                                            Prefetcher* prefetcher) {
  // GEMM 1 computes S = Q K^T.
  const Panel kt = kt_.panel(tile, call_.block_q);
  prefetch_part(vt_.panel_lines(), prefetcher);
  scores_.multiply(tile, gemm_.pack_a(q, strip_pack_buffer_), kt, prefetcher);
  const ScoreTile s = scores_.modify(tile);

  // GEMM 2 computes dP = dO V^T.
  const Panel vt = vt_.panel(tile, call_.block_q);
  prefetch_part(dv_.lines(), prefetcher);
  const Tile dp = ds_;
  const GemmShape shape{s.rows, s.keys, d_out.columns};
  gemm_.multiply({gemm_.pack_a(d_out, strip_pack_buffer_), vt, shape, dp, Update::overwrite, prefetcher});
  scores_.apply_dropout(tile, dp);

  // P = exp(S - lse) replaces S, and dS = P * (dP - delta) replaces dP.
  routines_.softmax_backward(s, dp, statistics_.lse(), statistics_.delta());
  const Tile p = s.values;
  statistics_.renormalise(tile, p, ds_);
  scores_.apply_dropout(tile, p);
  return {q, d_out, p.matrix(s.rows, s.keys), ds_};
}

void BackwardMainloop::multiply_gradients(const TileInfo& tile, const TileMatrices& matrices, const BackwardTask& task,
                                          Update dq_update, Prefetcher& prefetcher) {
  scores_.modify_backward(tile, matrices.ds);
  const Matrix ds = matrices.ds.matrix(tile.rows(), tile.columns());

  if (task.computes_dkv) {
    // GEMM 3 computes dV += P^T dO.
    prefetch_part(dk_.lines(), &prefetcher);
    dv_.add(tile, matrices.p, matrices.d_out, tile_pack_buffer_, prefetcher);

    // GEMM 4 computes dK += dS^T Q.
    prefetch_part(k_.panel_lines(), &prefetcher);
    dk_.add(tile, ds, matrices.q, tile_pack_buffer_, prefetcher);
  }
  if (task.computes_dq) {
    // GEMM 5 computes the product in dQ += dS K, and add_to_dq adds it.
    const Panel k = k_.panel(tile, task.queries.size());
    prefetch_part(kt_.panel_lines(), &prefetcher);
    const GemmShape shape{ds.rows, call_.problem.head_dim, ds.columns};
    gemm_.multiply({gemm_.pack_a(ds, tile_pack_buffer_), k, shape, dq_, dq_update, &prefetcher});
  }
}

void BackwardMainloop::add_to_dbias(const TileInfo& tile, Tile ds, const Tensor& dbias) const {
  tile.group.for_each_head(dbias, tile.strip, tile.keys, ds,
                           [&](const Matrix& part, Tile rows) { routines_.add_tile(rows, part); });
}

// A row's first block starts its sum and its last one writes dq, so nothing has to run before or after the blocks.
void BackwardMainloop::add_to_dq(const TileInfo& tile) const {
  const GqaGroup& group = tile.group;
  const Range columns{0, call_.problem.head_dim};
  const auto place_of = [&](Query query) {
    const Range seen = rules::keys_of_row(group.sequence.band, query.row);
    return std::pair(seen.lo >= tile.block.lo, seen.hi <= tile.block.hi);
  };
  // Both ends of a row's keys rise with the row, so the rows that are treated alike form at most three runs.
  for (Strip rest = tile.strip; !rest.empty();) {
    const auto place = place_of(rest.front());
    const Strip run(rest.begin(),
                    std::ranges::partition_point(rest, [&](Query each) { return place_of(each) == place; }));
    const Tile dq = dq_.from(tile.rows() - height_of(rest), 0);
    rest = rest.subspan(run.size());
    const auto [is_first, is_last] = place;
    if (is_empty(tile.keys)) {
      if (!is_first && !is_last) continue;
      std::fill(dq.data, dq.row(height_of(run)), 0.0F);
    }
    group.for_each_head(dq_accumulator_, run, columns, dq, [&](const Matrix& sums, Tile rows) {
      if (is_first && !is_last) routines_.store(rows, kUnscaled, sums);
      if (!is_first) routines_.add_tile(rows, sums);
      if (!is_first && is_last) routines_.load(sums, rows);
    });
    if (!is_last) continue;
    group.for_each_head(call_[Operand::dq], run, columns, dq, [&](const Matrix& result, Tile rows) {
      routines_.store(rows, {&call_.problem.scale, 0}, result);
    });
  }
}

TileInfo BackwardMainloop::take_tile(const GqaGroup& group, Range block, QueryRange& queries) const {
  checkpoint();
  const int64_t end = queries.hi;
  queries.hi -= scores_.strip_height(group, {std::max(end - call_.block_q, queries.lo), end}, block);
  return scores_.visible_tile(group, group.list({queries.hi, end}, queries_), block);
}

}  // namespace anyattn::cpu
