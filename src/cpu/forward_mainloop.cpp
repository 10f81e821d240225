// This is FlashAttention's forward pass for one block of queries. Its O stays in the cache while the blocks of K and V
// pass, so a task reads each of those once and writes O once.
#include "cpu/forward_mainloop.hpp"

#include <algorithm>

#include "cpu/pool.hpp"

namespace anyattn::cpu {
namespace {

// With this many queries the decode GEMMs win only by streaming a long run of keys from memory.
bool is_short_sequence(int queries, int keys) { return queries > 12 && keys <= 64; }

}  // namespace

ForwardMainloop::ForwardMainloop(const Call& call, Arena& arena)
    : call_(call),
      routines_(call.routines),
      gemm_(routines_.gemm),
      queries_(arena.array<Query>(call.block_q)),
      q_(arena.tile(call.block_q, call.problem.head_dim)),
      lse_(arena.array<float>(call.block_q)),
      scores_(call, gemm_.forward_rows, arena),
      decode_scores_(call.decode_block_kv == call.block_kv
                         ? scores_
                         : Scores(call, gemm_.decode_rows, call.decode_block_kv, arena)),
      kt_(call, Operand::k, call.problem.k_format, Transpose::yes, arena),
      v_(call, Operand::v, call.problem.v_format, Transpose::no, arena),
      q_pack_buffer_(arena.pack_buffer(call.block_q, call.problem.head_dim)),
      p_pack_buffer_(arena.pack_buffer(gemm_.forward_rows, call.block_kv)) {}

void ForwardMainloop::run(const ForwardTask& task, const OnlineSoftmax& softmax) {
  // The prologue empties the softmax, and loads the rows of Q that lie within the sequence's length.
  std::fill_n(softmax.max, task.queries.size(), kHidden);
  std::fill_n(softmax.sum, task.queries.size(), 0.0F);
  if (is_empty(task.keys)) return;
  const GqaGroup& group = task.group;
  const QueryRange used{task.queries.lo, std::min(task.queries.hi, group.queries_of({0, group.sequence.band.rows}).hi)};
  const Matrix q_rows = call_.load_strip(Operand::q, group, group.list(used, queries_), q_);

  if (call_.problem.has(Feature::key_indices)) {
    run_listed({group, used, task.keys}, q_rows, softmax);
  } else if (suits_decode_gemms(q_rows.rows) && !is_short_sequence(q_rows.rows, length_of(task.keys))) {
    run_decode({group, used, task.keys}, q_rows, softmax);
  } else {
    run_prefill({group, used, task.keys, task.next_group}, q_rows, softmax);
  }
}

// The decode GEMMs sum in another order, so with them a row's bits would depend on how many queries came with it.
bool ForwardMainloop::suits_decode_gemms(int queries) const {
  return queries <= gemm_.decode_rows && !call_.problem.has(Feature::batch_invariant) && kt_.suits_decode_gemms() &&
         v_.suits_decode_gemms();
}

// Packs each block of K and V once, and passes the queries over it a strip at a time.
void ForwardMainloop::run_prefill(const ForwardTask& task, const Matrix& q_rows, const OnlineSoftmax& softmax) {
  const Panel q = gemm_.pack_a(q_rows, q_pack_buffer_);
  const Range blocks = rules::tiles_touching(task.keys, call_.block_kv);
  const auto visible_from = [&](int index) {
    return tile_mask().first_visible_block(task.group, task.group.rows_of(task.queries), {index, blocks.hi});
  };
  for (int index = visible_from(blocks.lo); index < blocks.hi;) {
    const Range block = block_of(index, call_.block_kv, task.keys.hi);
    index = visible_from(index + 1);
    Prefetcher prefetcher;
    prefetch_block(task, index, prefetcher);

    for (int first = 0, rows = 0; first < q_rows.rows; first += rows) {
      checkpoint();
      const int64_t next = task.queries.lo + first;
      rows = scores_.strip_height(task.group, {next, std::min(next + gemm_.forward_rows, task.queries.hi)}, block);
      TileInfo tile = scores_.visible_tile(task.group, Strip(queries_ + first, rows), block);
      for (; !is_empty(tile.keys); scores_.advance(tile))
        add_packed_tile(tile, q.from(first, 0), q_rows.rows, softmax.from(first), &prefetcher);
    }
  }
}

void ForwardMainloop::run_decode(const ForwardTask& task, const Matrix& q_rows, const OnlineSoftmax& softmax) const {
  const Strip strip(queries_, q_rows.rows);
  for (int first = task.keys.lo - task.keys.lo % call_.block_kv; first < task.keys.hi; first += call_.decode_block_kv) {
    checkpoint();
    const Range block{first, std::min(first + call_.decode_block_kv, task.keys.hi)};
    TileInfo tile = decode_scores_.visible_tile(task.group, strip, block);
    const Range next_keys{block.hi, block.hi + std::min(task.keys.hi - block.hi, kRowsOfNext)};
    for (; !is_empty(tile.keys); decode_scores_.advance(tile)) add_decode_tile(tile, q_rows, softmax, next_keys);
  }
}

// Only the heads of one row share a list of keys, so each row is a small task of its own. A microkernel may spoil
// the rows of O below its strip, so the rows must go in order: those below have met no key yet.
void ForwardMainloop::run_listed(const ForwardTask& task, const Matrix& q_rows, const OnlineSoftmax& softmax) {
  for (int first = 0, heads = 0; first < q_rows.rows; first += heads) {
    heads = std::min(task.group.first_head + task.group.heads - queries_[first].head, q_rows.rows - first);
    const Matrix q_heads = q_rows.slice(first, heads);
    const bool packs = !suits_decode_gemms(heads);
    const Panel q = packs ? gemm_.pack_a(q_heads, q_pack_buffer_) : Panel{};
    for (Range places = task.keys; !is_empty(places);) {
      checkpoint();
      TileInfo tile =
          (packs ? scores_ : decode_scores_).listed_tile(task.group, Strip(queries_ + first, heads), places);
      if (is_empty(tile.keys)) continue;
      if (!packs) {
        add_decode_tile(tile, q_heads, softmax.from(first), {});
        continue;
      }
      kt_.forget_panel();
      v_.forget_panel();
      for (int head = 0; head < heads; head += gemm_.forward_rows) {
        tile.strip = Strip(queries_ + first + head, std::min(heads - head, gemm_.forward_rows));
        add_packed_tile(tile, q.from(head, 0), heads, softmax.from(first + head), nullptr);
      }
    }
  }
}

// The panels of K and V serve `queries` queries in all.
void ForwardMainloop::add_packed_tile(const TileInfo& tile, const Panel& q, int queries, const OnlineSoftmax& softmax,
                                      Prefetcher* prefetcher) {
  // GEMM 1 computes S = Q K^T.
  scores_.multiply(tile, q, kt_.panel(tile, queries), prefetcher);
  const ScoreTile s = scores_.modify(tile);

  // The online softmax computes P = exp(S - max), and rescales O to the new max.
  const Panel p = online_softmax(tile, s, softmax);

  // GEMM 2 computes O += P V.
  const GemmShape shape{tile.rows(), softmax.value_dim, tile.columns()};
  gemm_.multiply({p, v_.panel(tile, queries), shape, softmax.o, Update::add, prefetcher});
}

// Takes the same steps for a few queries, but reads K and V where they lie.
void ForwardMainloop::add_decode_tile(const TileInfo& tile, const Matrix& q_rows, const OnlineSoftmax& softmax,
                                      Range next_keys) const {
  // GEMM 1 computes S = Q K^T.
  const Tile q{reinterpret_cast<float*>(q_rows.data), static_cast<ptrdiff_t>(q_rows.row_stride)};
  const RowList v = v_.list(tile);
  routines_.decode_qk({q, tile.rows(), kt_.list(tile), decode_scores_.products(), v});
  const ScoreTile s = decode_scores_.modify(tile);

  // The online softmax replaces S by P = exp(S - max), and rescales O to the new max.
  routines_.online_softmax(s, softmax);
  const Tile p = s.values;
  decode_scores_.apply_dropout(tile, p);

  // GEMM 2 computes O += P V.
  routines_.decode_pv({p, tile.rows(), v, softmax.o, kt_.list(tile.group, next_keys)});
}

void ForwardMainloop::epilogue(const ForwardTask& task, const OnlineSoftmax& softmax) const {
  const GqaGroup& group = task.group;
  const Strip all = group.list(task.queries, queries_);
  std::fill_n(lse_, all.size(), kHidden);
  if (const Tensor& sinks = call_[Operand::sinks]; sinks && !group.sequence.is_gap) {
    std::ranges::transform(all, lse_, [&](Query query) { return *sinks.at<float>(0, query.head); });
  }

  // With the sink counted as one more score, out = O / sum and lse = max + log(sum).
  routines_.finish_softmax(softmax, height_of(all), softmax_scale(), lse_);
  if (call_.problem.has(Feature::scales)) {
    routines_.scale(softmax.sum, height_of(all), call_.problem.v_scale * call_.scale_of(Operand::v_scales, group));
  }
  group.for_each_head(call_[Operand::out], all, {0, softmax.value_dim}, [&](const Matrix& out, int first) {
    routines_.store({softmax.o.row(first), softmax.o.stride * group.heads}, {softmax.sum + first, group.heads}, out);
  });
  if (const Tensor& lse = call_[Operand::lse]) {
    group.for_each_head(lse, all, {0, 1}, {lse_, 1}, [](const Matrix& part, Tile from) {
      for (int row = 0; row < part.rows; ++row)
        reinterpret_cast<float*>(part.data)[row * part.row_stride] = *from.row(row);
    });
  }
}

// Gives P as a panel, after dropout.
Panel ForwardMainloop::online_softmax(const TileInfo& tile, const ScoreTile& s, const OnlineSoftmax& softmax) const {
  if (!call_.problem.has(Feature::dropout)) return routines_.online_softmax_and_pack(s, softmax, p_pack_buffer_);
  routines_.online_softmax(s, softmax);
  scores_.apply_dropout(tile, s.values);
  return gemm_.pack_a(s.values.matrix(s.rows, s.keys), p_pack_buffer_);
}

// Past the task's last block, this fetches the rows of out that the epilogue will write.
void ForwardMainloop::prefetch_block(const ForwardTask& task, int index, Prefetcher& prefetcher) const {
  if (const Range block = block_of(index, call_.block_kv, task.keys.hi); is_empty(block)) {
    if (const GqaGroup* const next = task.next_group) {
      const rules::Band& band = next->sequence.band;
      const Range keys = rules::keys_of_any_row(band, {0, band.rows});
      const Range first = overlap(keys, block_of(keys.lo / call_.block_kv, call_.block_kv, keys.hi));
      v_.prefetch(*next, first, prefetcher);
      kt_.prefetch(*next, first, prefetcher);
      next->prefetch(call_[Operand::q], {0, band.rows}, prefetcher);
    }
    task.group.prefetch(call_[Operand::out], task.group.rows_of(task.queries), prefetcher);
  } else {
    v_.prefetch(task.group, block, prefetcher);
    kt_.prefetch(task.group, block, prefetcher);
  }
}

}  // namespace anyattn::cpu
