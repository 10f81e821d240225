// One run's operands, and the sequences and rows that they hold.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>

#include "core/problem.hpp"
#include "core/rounding.hpp"
#include "cpu/routines.hpp"
#include "rules/visibility.h"

namespace anyattn::cpu {

using core::Operand;

constexpr int length_of(Range range) { return std::max(range.hi - range.lo, 0); }
constexpr bool is_empty(Range range) { return range.hi <= range.lo; }
constexpr Range overlap(Range a, Range b) { return {std::max(a.lo, b.lo), std::min(a.hi, b.hi)}; }
constexpr Range block_of(int index, int size, int limit) { return {index * size, std::min((index + 1) * size, limit)}; }

struct Tensor {
  Tensor() = default;
  Tensor(const core::TensorLayout& layout, std::byte* memory)
      : data(memory),
        dtype(layout.dtype),
        element_bytes(core::size_of(dtype)),
        columns(static_cast<int>(layout.extent.column)),
        stride(layout.stride) {}

  explicit Tensor(const core::BoundTensor& bound) : Tensor(bound.layout, bound.buffer.pointer()) {}

  explicit operator bool() const { return dtype != DType::none; }

  template <class Element = std::byte>
  [[nodiscard]] Element* at(int64_t entry, int64_t head = 0, int64_t row = 0, int64_t column = 0) const {
    const int64_t offset = entry * stride.batch + head * stride.head + row * stride.row + column * stride.column;
    return reinterpret_cast<Element*>(data + offset * element_bytes);
  }

  [[nodiscard]] Matrix block(int64_t entry, int64_t head, int64_t first_row, int rows, Range keys) const {
    return {at(entry, head, first_row, keys.lo), dtype, rows, length_of(keys), stride.row, stride.column};
  }

  [[nodiscard]] Matrix rows(int64_t entry, int64_t head, int64_t first, int count) const {
    return block(entry, head, first, count, {0, columns});
  }

  std::byte* data = nullptr;
  DType dtype = DType::none;
  int element_bytes = 0;
  int columns = 0;
  core::Axes stride;
};

// A batch entry, a packed sequence, or the packed rows that belong to no sequence.
struct Sequence {
  int entry = 0;
  Range rows{};        // where it lies in q, with its padding
  Range keys{};        // likewise in k
  rules::Band band{};  // counts from the start of both
  bool is_gap = false;
};

// A row within its sequence.
struct Query {
  int head;
  int row;
};

// Consecutive queries of a HeadGroup.
using Strip = std::span<const Query>;

inline int height_of(Strip strip) { return static_cast<int>(strip.size()); }

// Queries of a HeadGroup by number: [lo, hi).
struct QueryRange {
  int64_t lo;
  int64_t hi;

  [[nodiscard]] int64_t size() const { return hi - lo; }
};

// The query heads of one sequence that read one KV head. Its queries are numbered row by row, with the heads side by
// side, so that they share packed keys and neighbours see nearly the same ones.
struct HeadGroup {
  Sequence sequence;
  int kv_head;
  int first_head;
  int heads;

  [[nodiscard]] QueryRange queries_of(Range rows) const {
    return {int64_t{rows.lo} * heads, (int64_t{rows.lo} + length_of(rows)) * heads};
  }

  [[nodiscard]] Range rows_of(QueryRange queries) const {
    return {static_cast<int>(queries.lo / heads), static_cast<int>(divide_up(queries.hi, heads))};
  }

  [[nodiscard]] Strip list(QueryRange queries, Query* room) const;

  // Roughly the pairs of a query and a key that are visible, which measures work.
  [[nodiscard]] double pairs(QueryRange queries) const;

  [[nodiscard]] Matrix row(const Tensor& tensor, Query query) const {
    return tensor.rows(sequence.entry, query.head, sequence.rows.lo + query.row, 1);
  }

  // Visits the strip's rows of each head, with the place of the first in the strip; the next is `heads` further on.
  template <class Visit>
  void for_each_head(const Tensor& tensor, Strip strip, Range columns, const Visit& visit) const {
    for (int first = 0; first < std::min(heads, height_of(strip)); ++first) {
      const int count = divide_up(height_of(strip) - first, heads);
      visit(tensor.block(sequence.entry, strip[first].head, sequence.rows.lo + strip[first].row, count, columns),
            first);
    }
  }

  // The strip's rows as f32: where they lie, if that will do, and otherwise converted into `room`.
  [[nodiscard]] Matrix rows_as_f32(const Routines& routines, const Tensor& tensor, Strip strip, Tile room) const;

  void expect(const Tensor& tensor, Range rows, Lookahead& lookahead) const;

  [[nodiscard]] float* floats(const Tensor& tensor, Query query) const {
    return tensor.at<float>(sequence.entry, query.head, sequence.rows.lo + query.row);
  }

  [[nodiscard]] Matrix key_rows(const Tensor& tensor, Range keys) const {
    return tensor.rows(sequence.entry, kv_head, sequence.keys.lo + keys.lo, length_of(keys));
  }
};

class Call {
 public:
  Call(const core::Problem& problem, const core::Buffers& buffers);

  const Tensor& operator[](Operand operand) const { return tensors_[operand]; }

  // Only for a batch that is not packed.
  [[nodiscard]] Sequence entry(int index) const { return sequence_after({}, index); }

  // Together the sequences cover each row and key once.
  template <class Visit>
  void for_each_sequence(const Visit& visit) const {
    Sequence sequence = leading_gap();
    if (problem_.has(core::Feature::varlen)) visit(sequence);
    for (int index = 0; index < problem_.batch; ++index) {
      sequence = sequence_after(sequence, index);
      visit(sequence);
    }
    if (problem_.has(core::Feature::varlen)) visit(trailing_gap(sequence));
  }

  template <class Visit>
  void for_each_group(const Visit& visit) const {
    const int size = problem_.group_size();
    for_each_sequence([&](const Sequence& sequence) {
      for (int head = 0; head < problem_.kv_heads; ++head) visit(HeadGroup{sequence, head, head * size, size});
    });
  }

  // One query head on its own.
  [[nodiscard]] HeadGroup head(const Sequence& sequence, int index) const {
    return {sequence, index / problem_.group_size(), index, 1};
  }

 private:
  [[nodiscard]] int integer(Operand operand, int index, int otherwise) const;
  [[nodiscard]] Sequence leading_gap() const;
  [[nodiscard]] Sequence sequence_after(const Sequence& previous, int index) const;
  [[nodiscard]] Sequence trailing_gap(const Sequence& last) const;

  const core::Problem& problem_;
  core::PerOperand<Tensor> tensors_;
};

}  // namespace anyattn::cpu
