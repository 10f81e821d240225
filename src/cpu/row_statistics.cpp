#include "cpu/row_statistics.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "cpu/pool.hpp"
#include "rules/score.h"

namespace anyattn::cpu {

RowStatistics::RowStatistics(const Call& call, const Tensor& factors, const Scores& scores, KvLoader& kt, Arena& arena)
    : call_(call),
      factors_(factors),
      scores_(scores),
      kt_(kt),
      lse_(arena.array<float>(call.block_q)),
      delta_(arena.array<float>(call.block_q)),
      strip_(arena.tile(call.block_q, std::max(call.problem.value_dim, factors ? call.problem.head_dim : 0))),
      spare_row_(arena.row(std::max(call.problem.value_dim, call.block_kv))),
      queries_(arena.array<Query>(call.block_q)),
      sums_(arena.array<double>(call.block_q)),
      q_pack_buffer_(arena.pack_buffer(factors ? call.block_q : 0, call.problem.head_dim)) {}

void RowStatistics::load(const GqaGroup& group, Strip strip, const Matrix& d_out) {
  load_lse(group, strip);
  find_missing_factors(group, strip);
  load_delta(group, strip, d_out);
}

void RowStatistics::load_lse(const GqaGroup& group, Strip strip) {
  group.for_each_head(call_[Operand::lse], strip, {0, 1}, {lse_, 1}, [](const Matrix& part, Tile to) {
    for (int row = 0; row < part.rows; ++row) *to.row(row) = reinterpret_cast<float*>(part.data)[row * part.row_stride];
  });
  has_coarse_lse_ = factors_ && std::any_of(lse_, lse_ + strip.size(), rules::is_coarse_lse);
}

void RowStatistics::load_delta(const GqaGroup& group, Strip strip, const Matrix& d_out) const {
  call_.routines.dot_rows(d_out, call_.load_strip(Operand::out, group, strip, strip_), delta_);
  if (const Tensor& d_lse = call_[Operand::d_lse]) {
    for (int row = 0; row < height_of(strip); ++row) delta_[row] -= *group.floats(d_lse, strip[row]);
  }
}

void RowStatistics::find_all_factors() {
  if (!factors_) return;
  call_.for_each_group([&](const GqaGroup& group) {
    const QueryRange all = group.queries_of({0, group.sequence.band.rows});
    for (int64_t first = 0; first < all.hi; first += call_.block_q) {
      const Strip strip = group.list({first, std::min(first + call_.block_q, all.hi)}, queries_);
      load_lse(group, strip);
      if (has_coarse_lse_) find_factors(group, strip);
    }
  });
}

void RowStatistics::find_missing_factors(const GqaGroup& group, Strip strip) const {
  const auto is_missing = [&](Query query) { return factor_of(group, query).load(std::memory_order_relaxed) == 0; };
  if (has_coarse_lse_ && std::ranges::any_of(strip, is_missing)) find_factors(group, strip);
}

// Sums each row's P over all its keys and its sink.
void RowStatistics::find_factors(const GqaGroup& group, Strip strip) const {
  const int keys = group.sequence.band.keys;
  const Panel q = call_.routines.gemm.pack_a(call_.load_strip(Operand::q, group, strip, strip_), q_pack_buffer_);
  std::fill_n(sums_, strip.size(), 0);
  for (int index = 0; index < divide_up(keys, call_.block_kv); ++index) {
    checkpoint();
    TileInfo tile = scores_.visible_tile(group, strip, block_of(index, call_.block_kv, keys));
    for (; !is_empty(tile.keys); scores_.advance(tile)) {
      scores_.multiply(tile, q, kt_.panel(tile, call_.block_q));
      const ScoreTile s = scores_.modify(tile);
      // Only P is wanted, so dS goes to the spare row, and any numbers serve as delta.
      call_.routines.softmax_backward(s, spare_row_, lse_, lse_);
      // Summing in the keys' order gives a row the same bits in any strip.
      for (int row = 0; row < s.rows; ++row) {
        sums_[row] = std::accumulate(s.values.row(row), s.values.row(row) + s.keys, sums_[row]);
      }
    }
  }
  for (int row = 0; row < height_of(strip); ++row) {
    const double sum = sums_[row] + sink_probability(strip[row].head, lse_[row]);
    const bool is_whole = rules::is_sum_of_whole_row(static_cast<float>(std::log(sum)), lse_[row]);
    factor_of(group, strip[row]).store(is_whole ? static_cast<float>(1 / sum) : 1, std::memory_order_relaxed);
  }
}

void RowStatistics::renormalise(const TileInfo& tile, Tile p, Tile ds) const {
  if (!has_coarse_lse_) return;
  for (int row = 0; row < tile.rows(); ++row) {
    if (!rules::is_coarse_lse(lse_[row])) continue;
    const float factor = factor_of(tile.group, tile.strip[row]).load(std::memory_order_relaxed);
    for (const Tile& values : {p, ds}) call_.routines.scale(values.row(row), tile.columns(), factor);
  }
}

float RowStatistics::sink_probability(int head, float lse) const {
  const Tensor& sinks = call_[Operand::sinks];
  return sinks ? std::exp(*sinks.at<float>(0, head) - lse) : 0;
}

// A sink is a key whose value row is zero, so its dP is 0.
float RowStatistics::sink_gradient(int head) {
  if (*call_[Operand::sinks].at<float>(0, head) == kHidden) return 0;
  double sum = 0;
  call_.for_each_sequence([&](const Sequence& sequence) {
    const GqaGroup group = call_.single_head(sequence, head);
    for (Query query{head, 0}; query.row < sequence.band.rows; ++query.row) {
      const Strip strip(&query, 1);
      load_lse(group, strip);
      float p = sink_probability(head, *lse_);
      if (has_coarse_lse_ && p != 0) {
        find_missing_factors(group, strip);
        p *= factor_of(group, query).load(std::memory_order_relaxed);
      }
      load_delta(group, strip, call_.load_strip(Operand::d_out, group, strip, spare_row_));
      sum += rules::score_gradient(p, 0, *delta_);
    }
    if (sequence.is_gap || !call_[Operand::d_lse]) return;
    // The lse of a row past the length is the sink itself.
    for (int row = sequence.band.rows; row < length_of(sequence.rows); ++row) {
      sum += *group.floats(call_[Operand::d_lse], {head, row});
    }
  });
  return static_cast<float>(sum);
}

}  // namespace anyattn::cpu
