#include "cpu/call.hpp"

#include "rules/sequence.h"

namespace anyattn::cpu {

Strip HeadGroup::list(QueryRange queries, Query* room) const {
  Query next{first_head + static_cast<int>(queries.lo % heads), static_cast<int>(queries.lo / heads)};
  const std::span strip(room, queries.size());
  for (Query& query : strip) {
    query = next;
    if (++next.head == first_head + heads) next = {first_head, next.row + 1};
  }
  return strip;
}

Matrix HeadGroup::rows_as_f32(const Routines& routines, const Tensor& tensor, Strip strip, Tile room) const {
  Matrix result = room.matrix(height_of(strip), tensor.columns);
  for_each_head(tensor, strip, {0, tensor.columns}, [&](const Matrix& part, int first) {
    if (heads == 1 && part.is_dense_f32()) {
      result = part;
    } else {
      routines.load(part, {room.row(first), room.stride * heads});
    }
  });
  return result;
}

void HeadGroup::expect(const Tensor& tensor, Range rows, Lookahead& lookahead) const {
  for (int head = first_head; head < first_head + std::min(heads, Lookahead::kCapacity); ++head) {
    lookahead.add(tensor.rows(sequence.entry, head, sequence.rows.lo + rows.lo, length_of(rows)));
  }
}

double HeadGroup::pairs(QueryRange queries) const {
  const Range rows = overlap(rows_of(queries), rules::rows_of_any_key(sequence.band, {0, sequence.band.keys}));
  if (is_empty(rows)) return 0;
  const int middle_keys = length_of(rules::keys_of_row(sequence.band, rows.lo + length_of(rows) / 2));
  return static_cast<double>(std::min(queries.size(), queries_of(rows).size())) * middle_keys;
}

Call::Call(const core::Problem& problem, const core::Buffers& buffers) : problem_(problem) {
  for (const core::OperandTraits& traits : core::kOperands) {
    tensors_[traits.operand] = {problem[traits.operand], buffers[traits.operand].pointer()};
  }
}

int Call::integer(Operand operand, int index, int otherwise) const {
  return tensors_[operand] ? *tensors_[operand].at<int32_t>(index) : otherwise;
}

Sequence Call::leading_gap() const {
  return {.rows = rules::varlen_rows(0, integer(Operand::cu_seqlens_q, 0, 0), problem_.q_len),
          .keys = rules::varlen_rows(0, integer(Operand::cu_seqlens_k, 0, 0), problem_.kv_len),
          .is_gap = true};
}

Sequence Call::sequence_after(const Sequence& previous, int index) const {
  const auto extent = [&](Operand offsets, Range before, int total) {
    return rules::varlen_rows(tensors_[offsets] ? before.hi : 0, integer(offsets, index + 1, total), total);
  };
  const auto used = [&](Operand lengths, Range all) {
    return rules::clamped(integer(lengths, index, length_of(all)), 0, length_of(all));
  };
  const Range rows = extent(Operand::cu_seqlens_q, previous.rows, problem_.q_len);
  const Range keys = extent(Operand::cu_seqlens_k, previous.keys, problem_.kv_len);
  const int used_rows = used(Operand::q_lengths, rows);
  const int used_keys = used(Operand::kv_lengths, keys);
  const int offset = integer(Operand::q_offsets, index, problem_.q_offset.value_or(used_keys - used_rows));
  return {index, rows, keys,
          rules::make_band(used_rows, used_keys, offset, problem_.window_left, problem_.window_right)};
}

Sequence Call::trailing_gap(const Sequence& last) const {
  const Range keys = tensors_[Operand::cu_seqlens_k] ? Range{last.keys.hi, problem_.kv_len} : Range{0, 0};
  return {.rows = {last.rows.hi, problem_.q_len}, .keys = keys, .is_gap = true};
}

}  // namespace anyattn::cpu
