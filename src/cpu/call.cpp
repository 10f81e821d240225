#include "cpu/call.hpp"

#include "rules/sequence.h"

namespace anyattn::cpu {

Strip GqaGroup::list(QueryRange queries, Query* buffer) const {
  Query next{first_head + static_cast<int>(queries.lo % heads), static_cast<int>(queries.lo / heads)};
  const std::span strip(buffer, queries.size());
  for (Query& query : strip) {
    query = next;
    if (++next.head == first_head + heads) next = {first_head, next.row + 1};
  }
  return strip;
}

double GqaGroup::pairs(QueryRange queries) const {
  const Range rows = overlap(rows_of(queries), rules::rows_of_any_key(sequence.band, {0, sequence.band.keys}));
  if (is_empty(rows)) return 0;
  const int middle_keys = length_of(rules::keys_of_row(sequence.band, rows.lo + length_of(rows) / 2));
  return static_cast<double>(std::min(queries.size(), queries_of(rows).size())) * middle_keys;
}

void GqaGroup::prefetch(const Tensor& tensor, Range rows, Prefetcher& prefetcher) const {
  for (int head = first_head; head < first_head + std::min(heads, Prefetcher::kCapacity); ++head) {
    prefetcher.add(query_rows(tensor, head, rows));
  }
}

Call::Call(const Config& config, const core::Buffers& buffers) : Config(config) {
  for (const core::OperandTraits& traits : core::kOperands) {
    if (const core::TensorLayout& layout = problem[traits.operand]) {
      tensors_[traits.operand] = {layout, buffers[traits.operand].pointer()};
    }
  }
}

std::optional<GqaGroup> Call::group_at(int batch_index, int kv_head) const {
  if (batch_index == problem.batch || problem.has(Feature::varlen)) return std::nullopt;
  return group_of(sequence_at(batch_index), kv_head);
}

std::optional<GqaGroup> Call::group_after(const GqaGroup& group) const {
  if (group.kv_head + 1 < problem.kv_heads) return group_of(group.sequence, group.kv_head + 1);
  return group_at(group.sequence.batch_index + 1, 0);
}

Matrix Call::load_strip(Operand operand, const GqaGroup& group, Strip strip, Tile buffer) const {
  const Tensor& tensor = tensors_[operand];
  Matrix result = buffer.matrix(height_of(strip), tensor.columns);
  group.for_each_head(tensor, strip, {0, tensor.columns}, buffer, [&](const Matrix& part, Tile rows) {
    if (group.heads == 1 && part.is_dense_f32()) {
      result = part;
    } else {
      routines.load(part, rows);
    }
  });
  return result;
}

int Call::integer(Operand operand, int index, int if_absent) const {
  return tensors_[operand] ? *tensors_[operand].at<int32_t>(index) : if_absent;
}

Sequence Call::leading_gap() const {
  return {.rows = rules::varlen_rows(0, integer(Operand::cu_seqlens_q, 0, 0), problem.q_len),
          .keys = rules::varlen_rows(0, integer(Operand::cu_seqlens_k, 0, 0), problem.kv_len),
          .is_gap = true};
}

// The core has refused bad lengths and offsets, but the caller's memory may have changed since. Even then the sequences
// stay inside the tensors and apart, because each begins where the previous one ended.
Sequence Call::sequence_after(const Sequence& previous, int batch_index) const {
  const auto owned = [&](Operand offsets, Range before, int total) {
    return rules::varlen_rows(tensors_[offsets] ? before.hi : 0, integer(offsets, batch_index + 1, total), total);
  };
  rules::SequenceArguments given =
      rules::default_arguments(owned(Operand::cu_seqlens_q, previous.rows, problem.q_len),
                               owned(Operand::cu_seqlens_k, previous.keys, problem.kv_len),
                               problem.q_offset || tensors_[Operand::q_offsets], problem.q_offset.value_or(0));
  given.q_length = integer(Operand::q_lengths, batch_index, given.q_length);
  given.kv_length = integer(Operand::kv_lengths, batch_index, given.kv_length);
  given.kv_start = integer(Operand::kv_starts, batch_index, given.kv_start);
  given.q_offset = integer(Operand::q_offsets, batch_index, given.q_offset);
  return {batch_index, given.rows, given.keys,
          rules::band_of(given, rules::has_bad_length(given), problem.window_left, problem.window_right)};
}

Sequence Call::trailing_gap(const Sequence& last) const {
  const Range keys = tensors_[Operand::cu_seqlens_k] ? Range{last.keys.hi, problem.kv_len} : Range{0, 0};
  return {.rows = {last.rows.hi, problem.q_len}, .keys = keys, .is_gap = true};
}

}  // namespace anyattn::cpu
