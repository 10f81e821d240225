// This is FlashAttention's backward pass for one block of keys. Its K, V, dK and dV stay in the cache while the strips
// of queries pass, so a task reads each row of Q, O and dO once, and adds to each row of dQ once.
#include "cpu/backward_mainloop.hpp"

#include <algorithm>

#include "cpu/pool.hpp"

namespace anyattn::cpu {

BackwardMainloop::BackwardMainloop(const Call& call, const Tensor& dq_accumulator, const Tensor& row_factors,
                                   Arena& arena)
    : call_(call),
      routines_(call.routines),
      gemm_(routines_.gemm),
      dq_accumulator_(dq_accumulator),
      widest_dim_(std::max(call.problem.head_dim, call.problem.value_dim)),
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
      dkt_(arena.tile(call.problem.head_dim, call.block_kv)),
      dvt_(arena.tile(call.problem.value_dim, call.block_kv)),
      transpose_buffer_(arena.tile(Arena::kPadding, widest_dim_)),
      strip_pack_buffer_(arena.pack_buffer(call.block_q, widest_dim_)),
      transposed_pack_buffer_(arena.pack_buffer(widest_dim_, call.block_q)),
      tile_pack_buffer_(arena.pack_buffer(call.block_q, call.block_kv)) {}

void BackwardMainloop::run(const GqaGroup& group, const BackwardTask& task) {
  // The prologue zeroes dK and dV.
  if (task.computes_dkv) {
    std::fill(dkt_.data, dkt_.row(call_.problem.head_dim), 0.0F);
    std::fill(dvt_.data, dvt_.row(call_.problem.value_dim), 0.0F);
  }

  // The main loop runs the five GEMMs for each strip, and prefetches the next strip during the last three.
  for (QueryRange rest = task.queries; rest.size() > 0;) {
    const TileInfo tile = take_tile(group, task.block, rest);
    if (!is_empty(tile.keys)) {
      Prefetcher prefetcher;
      if (rest.size() > 0) {
        prefetch_strip(group, rest, prefetcher);
      } else if (task.next_group != nullptr) {
        prefetch_next_task(task, prefetcher);
      }
      const TileMatrices matrices = compute_ds(tile);
      if (task.dbias != nullptr) add_to_dbias(tile, matrices.ds, *task.dbias);
      multiply_gradients(tile, matrices, task, prefetcher);
    }
    // In a wavefront, the previous block must add to these rows of dQ first.
    if (task.previous != nullptr) {
      wait_until([&] {
        checkpoint();
        return task.previous->query.load(std::memory_order_acquire) <= rest.hi;
      });
    }
    if (task.computes_dq) add_to_dq(tile);
    if (task.progress != nullptr) task.progress->query.store(rest.hi, std::memory_order_release);
  }
  if (task.progress != nullptr) task.progress->query.store(0, std::memory_order_release);

  // The epilogue writes dK and dV. The scale is applied only now, to dK here and to dQ in add_to_dq.
  if (task.computes_dkv) {
    store_transposed(dkt_, call_.problem.scale, group.key_rows(call_[Operand::dk], task.block));
    store_transposed(dvt_, 1, group.key_rows(call_[Operand::dv], task.block));
  }
}

// Takes the last strip of `queries`.
void BackwardMainloop::prefetch_strip(const GqaGroup& group, QueryRange queries, Prefetcher& prefetcher) const {
  const Range rows = group.rows_of({std::max(queries.hi - call_.block_q, queries.lo), queries.hi});
  group.prefetch(dq_accumulator_, rows, prefetcher);
  for (const Operand operand : {Operand::q, Operand::d_out, Operand::out})
    group.prefetch(call_[operand], rows, prefetcher);
}

// What is added last is fetched first.
void BackwardMainloop::prefetch_next_task(const BackwardTask& task, Prefetcher& prefetcher) const {
  const GqaGroup& group = *task.next_group;
  for (const Operand operand : {Operand::dk, Operand::dv})
    prefetcher.add(group.key_rows(call_[operand], task.next_block));
  prefetch_strip(group, group.queries_of(rules::rows_of_any_key(group.sequence.band, task.next_block)), prefetcher);
  vt_.prefetch(group, task.next_block, prefetcher);
  kt_.prefetch(group, task.next_block, prefetcher);
}

BackwardMainloop::TileMatrices BackwardMainloop::compute_ds(const TileInfo& tile) {
  const Matrix d_out = call_.load_strip(Operand::d_out, tile.group, tile.strip, d_out_);
  statistics_.load(tile.group, tile.strip, d_out);
  const Matrix q = call_.load_strip(Operand::q, tile.group, tile.strip, q_);

  // GEMM 1 computes S = Q K^T.
  const Panel kt = kt_.panel(tile, call_.block_q);
  scores_.multiply(tile, gemm_.pack_a(q, strip_pack_buffer_), kt);
  const ScoreTile s = scores_.modify(tile);

  // GEMM 2 computes dP = dO V^T.
  const Panel vt = vt_.panel(tile, call_.block_q);
  const Tile dp = ds_;
  gemm_.multiply({gemm_.pack_a(d_out, strip_pack_buffer_), vt, {s.rows, s.keys, d_out.columns}, dp, Update::overwrite});
  scores_.apply_dropout(tile, dp);

  // P = exp(S - lse) replaces S, and dS = P * (dP - delta) replaces dP.
  routines_.softmax_backward(s, dp, statistics_.lse(), statistics_.delta());
  const Tile p = s.values;
  statistics_.renormalise(tile, p, ds_);
  scores_.apply_dropout(tile, p);
  return {q, d_out, p.matrix(s.rows, s.keys), ds_};
}

void BackwardMainloop::multiply_gradients(const TileInfo& tile, const TileMatrices& matrices, const BackwardTask& task,
                                          Prefetcher& prefetcher) {
  scores_.modify_backward(tile, matrices.ds);
  const Matrix ds = matrices.ds.matrix(tile.rows(), tile.columns());

  // dV and dK are held transposed, so that the keys lie along the vector lanes, as they do in P and dS. So this
  // computes C += X^T Y as C^T += Y^T X.
  const auto add_transposed = [&](Tile ct, const Matrix& x, const Matrix& y) {
    const Panel a = gemm_.pack_a(y.transposed(), transposed_pack_buffer_);
    const Panel b = gemm_.pack_b(x, tile_pack_buffer_);
    const GemmShape shape{y.columns, x.columns, x.rows};
    gemm_.multiply({a, b, shape, ct.from(0, tile.skipped_keys()), Update::add, &prefetcher});
  };
  if (task.computes_dkv) {
    // GEMM 3 computes dV += P^T dO.
    add_transposed(dvt_, matrices.p, matrices.d_out);

    // GEMM 4 computes dK += dS^T Q.
    add_transposed(dkt_, ds, matrices.q);
  }
  if (task.computes_dq) {
    // GEMM 5 computes the product in dQ += dS K, and add_to_dq adds it.
    const Panel k = k_.panel(tile, task.queries.size());
    const GemmShape shape{ds.rows, call_.problem.head_dim, ds.columns};
    gemm_.multiply({gemm_.pack_a(ds, tile_pack_buffer_), k, shape, dq_, Update::overwrite, &prefetcher});
  }
}

void BackwardMainloop::add_to_dbias(const TileInfo& tile, Tile ds, const Tensor& dbias) const {
  for (int row = 0; row < tile.rows(); ++row) {
    const Query query = tile.strip[row];
    routines_.add_scaled(ds.row(row), 1, dbias.at<float>(0, query.head, query.row, tile.keys.lo), tile.columns());
  }
}

// A row's first block starts its sum and its last one writes dq, so nothing has to run before or after the blocks.
void BackwardMainloop::add_to_dq(const TileInfo& tile) const {
  const GqaGroup& group = tile.group;
  const int head_dim = call_.problem.head_dim;
  for (int row = 0; row < tile.rows(); ++row) {
    const Query query = tile.strip[row];
    const Range seen = rules::keys_of_row(group.sequence.band, query.row);
    const bool is_first = seen.lo >= tile.block.lo;
    const bool is_last = seen.hi <= tile.block.hi;
    const Tile dq = dq_.from(row, 0);
    if (is_empty(tile.keys)) {
      if (!is_first && !is_last) continue;
      std::fill_n(dq.data, head_dim, 0.0F);
    }
    if (is_last) {
      if (!is_first) routines_.add_scaled(group.floats(dq_accumulator_, query), 1, dq.data, head_dim);
      routines_.store(dq, {&call_.problem.scale, 0}, group.row(call_[Operand::dq], query));
    } else if (is_first) {
      routines_.store(dq, kUnscaled, group.row(dq_accumulator_, query));
    } else {
      routines_.add_scaled(dq.data, 1, group.floats(dq_accumulator_, query), head_dim);
    }
  }
}

void BackwardMainloop::store_transposed(Tile accumulator, float factor, const Matrix& to) const {
  for (int first = 0; first < to.rows; first += Arena::kPadding) {
    const Matrix rows = to.slice(first, std::min(to.rows - first, Arena::kPadding));
    routines_.load(accumulator.from(0, first).matrix(rows.columns, round_up(rows.rows, kCacheLineFloats)).transposed(),
                   transpose_buffer_);
    routines_.store(transpose_buffer_, {&factor, 0}, rows);
  }
}

TileInfo BackwardMainloop::take_tile(const GqaGroup& group, Range block, QueryRange& queries) const {
  checkpoint();
  const int64_t end = queries.hi;
  queries.hi -= scores_.strip_height(group, {std::max(end - call_.block_q, queries.lo), end}, block);
  return scores_.visible_tile(group, group.list({queries.hi, end}, queries_), block);
}

}  // namespace anyattn::cpu
