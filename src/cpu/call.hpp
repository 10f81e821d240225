// A Call holds one run's operands, and finds the sequences and the GQA groups in them.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <span>

#include "core/rounding.hpp"
#include "cpu/config.hpp"
#include "rules/visibility.h"

namespace anyattn::cpu {

using core::Feature;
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
  [[nodiscard]] Element* at(int64_t batch, int64_t head = 0, int64_t row = 0, int64_t column = 0) const {
    const int64_t offset = batch * stride.batch + head * stride.head + row * stride.row + column * stride.column;
    return reinterpret_cast<Element*>(data + offset * element_bytes);
  }

  [[nodiscard]] Matrix block(int64_t batch, int64_t head, int64_t first_row, int rows, Range keys) const {
    return {at(batch, head, first_row, keys.lo), dtype, rows, length_of(keys), stride.row, stride.column};
  }

  [[nodiscard]] Matrix rows(int64_t batch, int64_t head, int64_t first, int count) const {
    return block(batch, head, first, count, {0, columns});
  }

  std::byte* data = nullptr;
  DType dtype = DType::none;
  int element_bytes = 0;
  int columns = 0;
  core::Axes stride{0, 0, 0, 0};
};

// A sequence owns `rows` of q and `keys` of k and v, padding included, and its band counts from the start of both. The
// rows of a varlen batch that lie outside every sequence form two gaps, whose bands are empty.
struct Sequence {
  int batch_index = 0;
  Range rows{};
  Range keys{};
  rules::Band band{};
  bool is_gap = false;
};

// A query's row counts from the start of its sequence.
struct Query {
  int head;
  int row;
};

// A strip is a few dozen consecutive queries of a GqaGroup, which are the rows of one tile of S.
using Strip = std::span<const Query>;

inline int height_of(Strip strip) { return static_cast<int>(strip.size()); }
inline Range rows_of(Strip strip) { return {strip.front().row, strip.back().row + 1}; }

// These are the queries that a GqaGroup numbers from lo to below hi.
struct QueryRange {
  int64_t lo;
  int64_t hi;

  [[nodiscard]] int64_t size() const { return hi - lo; }
};

// A group is the query heads of one sequence that read one KV head. As in packed GQA, its queries are numbered row by
// row with the heads side by side, so that one panel of K serves them all and neighbours see nearly the same keys.
struct GqaGroup {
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

  [[nodiscard]] Strip list(QueryRange queries, Query* buffer) const;

  // Estimates how many pairs of a query and a key are visible, which measures work.
  [[nodiscard]] double pairs(QueryRange queries) const;

  [[nodiscard]] Matrix query_rows(const Tensor& tensor, int head, Range rows) const {
    return tensor.rows(sequence.batch_index, head, sequence.rows.lo + rows.lo, length_of(rows));
  }

  [[nodiscard]] Matrix key_rows(const Tensor& tensor, Range keys) const {
    return tensor.rows(sequence.batch_index, kv_head, sequence.keys.lo + keys.lo, length_of(keys));
  }

  [[nodiscard]] float* floats(const Tensor& tensor, Query query) const {
    return tensor.at<float>(sequence.batch_index, query.head, sequence.rows.lo + query.row);
  }

  // Visits each head with its rows in the strip, and the place of the first. The next is `heads` further on.
  template <class Visit>
  void for_each_head(Strip strip, const Visit& visit) const {
    for (int first = 0; first < std::min(heads, height_of(strip)); ++first) {
      const auto [head, first_row] = strip[first];
      visit(head, Range{first_row, first_row + divide_up(height_of(strip) - first, heads)}, first);
    }
  }

  // Visits those rows of a tensor.
  template <class Visit>
  void for_each_head(const Tensor& tensor, Strip strip, Range columns, const Visit& visit) const {
    for_each_head(strip, [&](int head, Range rows, int first) {
      visit(tensor.block(sequence.batch_index, head, sequence.rows.lo + rows.lo, length_of(rows), columns), first);
    });
  }

  // Visits the strip's rows of each head, with the rows of `tile` that belong to them.
  template <class Visit>
  void for_each_head(const Tensor& tensor, Strip strip, Range columns, Tile tile, const Visit& visit) const {
    for_each_head(tensor, strip, columns, [&](const Matrix& part, int first) {
      visit(part, Tile{tile.row(first), tile.stride * heads});
    });
  }

  void prefetch(const Tensor& tensor, Range rows, Prefetcher& prefetcher) const;
};

// A tile of S is a strip against a block of keys. Only `keys` are multiplied, which are one visible run of the block.
// With key_indices the strip is the heads of one row, and `block` and `keys` are places in `listed`.
struct TileInfo {
  const GqaGroup& group;
  Strip strip;
  Range block;
  Range keys;
  std::span<const int> listed{};  // NOLINT(readability-redundant-member-init): -Wextra wants the initialiser.
  WordFlags flags{0, kAllWords};  // These count from the block's start. Only the runs after `keys` are still visible.

  [[nodiscard]] bool is_listed() const { return !listed.empty(); }
  [[nodiscard]] int rows() const { return height_of(strip); }
  [[nodiscard]] int columns() const { return length_of(keys); }
  [[nodiscard]] int skipped_keys() const { return keys.lo - block.lo; }

  // Marks the words of `keys` in which the masks and the bias must be read.
  [[nodiscard]] uint32_t masked_words() const {
    return flags.masked &
           rules::bits_of_range(rules::tiles_touching({skipped_keys(), keys.hi - block.lo}, kWordKeys), 0);
  }

  [[nodiscard]] Range keys_of_words(Range words) const {
    return overlap(keys, {block.lo + words.lo * kWordKeys, block.lo + words.hi * kWordKeys});
  }
};

class Call : public Config {
 public:
  Call(const Config& config, const core::Buffers& buffers);

  const Tensor& operator[](Operand operand) const { return tensors_[operand]; }

  // The batch must not be varlen.
  [[nodiscard]] Sequence sequence_at(int batch_index) const { return sequence_after({}, batch_index); }

  // Visits the sequences and gaps that own any row or key. Together they cover each of those once.
  template <class Visit>
  void for_each_sequence(const Visit& visit) const {
    const auto visit_unless_empty = [&](const Sequence& sequence) {
      if (!is_empty(sequence.rows) || !is_empty(sequence.keys)) visit(sequence);
    };
    Sequence sequence = leading_gap();
    visit_unless_empty(sequence);
    for (int batch_index = 0; batch_index < problem.batch; ++batch_index) {
      sequence = sequence_after(sequence, batch_index);
      visit_unless_empty(sequence);
    }
    if (problem.has(Feature::varlen)) visit_unless_empty(trailing_gap(sequence));
  }

  template <class Visit>
  void for_each_group(const Visit& visit) const {
    for_each_sequence([&](const Sequence& sequence) {
      for (int head = 0; head < problem.kv_heads; ++head) visit(group_of(sequence, head));
    });
  }

  [[nodiscard]] GqaGroup group_of(const Sequence& sequence, int kv_head) const {
    return {sequence, kv_head, kv_head * problem.group_size(), problem.group_size()};
  }

  // These give nothing past the batch's end. They find no sequence of a varlen batch, which must be walked.
  [[nodiscard]] std::optional<GqaGroup> group_at(int batch_index, int kv_head) const;
  [[nodiscard]] std::optional<GqaGroup> group_after(const GqaGroup& group) const;

  [[nodiscard]] GqaGroup single_head(const Sequence& sequence, int head) const {
    return {sequence, head / problem.group_size(), head, 1};
  }

  // Gives the group's element of q_scales, k_scales or v_scales, or 1 if there is none.
  [[nodiscard]] float scale_of(Operand scales, const GqaGroup& group) const {
    const Tensor& tensor = tensors_[scales];
    return tensor && !group.sequence.is_gap ? *tensor.at<float>(group.sequence.batch_index, group.kv_head) : 1;
  }

  // Gives a strip's rows of q, out or d_out as f32: where they lie if that will do, and otherwise copied into `buffer`.
  [[nodiscard]] Matrix load_strip(Operand operand, const GqaGroup& group, Strip strip, Tile buffer) const;

  Tensor tile_flags;  // These lie in the workspace, for TileMask. Without them any tile may be partial.

 private:
  [[nodiscard]] int integer(Operand operand, int index, int if_absent) const;
  [[nodiscard]] Sequence leading_gap() const;
  [[nodiscard]] Sequence sequence_after(const Sequence& previous, int batch_index) const;
  [[nodiscard]] Sequence trailing_gap(const Sequence& last) const;

  core::PerOperand<Tensor> tensors_;
};

}  // namespace anyattn::cpu
