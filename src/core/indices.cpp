#include "core/indices.hpp"

#include <optional>

#include "core/error.hpp"
#include "rules/indices.h"

namespace anyattn::core {
namespace {

// The operands that say where one side's sequences lie.
struct Side {
  Operand offsets;
  Operand lengths;
  const char* tensor;
  int total;
};

class IndexCheck {
 public:
  IndexCheck(const Problem& problem, const Buffers& buffers) : problem_(problem), buffers_(buffers) {}

  void run() const {
    for (const Side& side : {queries_, keys_}) {
      if (is_known(side.offsets)) check_offsets(side);
      if (is_known(side.lengths)) check_lengths(side);
    }
    if (!is_known(Operand::page_table)) return;
    for (int entry = 0; entry < problem_.batch; ++entry) check_pages(entry);
  }

 private:
  [[nodiscard]] bool is_known(Operand operand) const { return buffers_[operand].handle != nullptr; }
  [[nodiscard]] bool is_unknown(Operand operand) const { return problem_[operand] && !is_known(operand); }

  [[nodiscard]] int at(Operand operand, int entry, int column = 0) const {
    const Axes& stride = problem_[operand].stride;
    return buffers_[operand].pointer<const int32_t>()[entry * stride.batch + column * stride.row];
  }

  void check_offsets(const Side& side) const {
    const char* const name = traits_of(side.offsets).name;
    int sum = 0;
    for (int index = 0; index <= problem_.batch; ++index) {
      sum = rules::add_to_offset_sum(sum, at(side.offsets, index), side.total);
    }
    if (rules::offsets_are_lengths(at(side.offsets, 0), sum, side.total)) {
      refuse(name, " starts at ", at(side.offsets, 0), " and sums to ", side.tensor, "'s ", side.total,
             " rows, so it holds lengths; give their running sum, starting from 0");
    }
    for (int index = 0, previous = 0; index <= problem_.batch; previous = at(side.offsets, index++)) {
      const int offset = at(side.offsets, index);
      if (!rules::is_bad_offset(previous, offset, side.total)) continue;
      const std::string fact = text(name, "[", index, "] is ", offset);
      if (offset > side.total) refuse(fact, ", but ", side.tensor, " has only ", side.total, " rows");
      if (index == 0) refuse(fact, ", but must be 0 or more");
      refuse(fact, ", after ", previous, ", but offsets must not decrease");
    }
  }

  // With unknown offsets, all that can be said is that a sequence fits the tensor.
  [[nodiscard]] int capacity(const Side& side, int entry) const {
    return is_known(side.offsets) ? at(side.offsets, entry + 1) - at(side.offsets, entry) : side.total;
  }

  void check_lengths(const Side& side) const {
    for (int entry = 0; entry < problem_.batch; ++entry) {
      const int length = at(side.lengths, entry);
      if (!rules::is_bad_length(length, capacity(side, entry))) continue;
      refuse(traits_of(side.lengths).name, "[", entry, "] is ", length, ", but must be from 0 to ",
             capacity(side, entry), ", which is all that ",
             problem_.has(Feature::paged) && side.lengths == Operand::kv_lengths ? "page_table" : side.tensor,
             " holds for that sequence");
    }
  }

  [[nodiscard]] std::optional<int> length(const Side& side, int entry) const {
    if (is_known(side.lengths)) return at(side.lengths, entry);
    if (is_unknown(side.lengths) || is_unknown(side.offsets)) return std::nullopt;
    return capacity(side, entry);
  }

  void check_pages(int entry) const {
    const std::optional<int> rows = length(queries_, entry);
    const std::optional<int> keys = length(keys_, entry);
    if (!rows || !keys || is_unknown(Operand::q_offsets)) return;
    const int offset =
        is_known(Operand::q_offsets) ? at(Operand::q_offsets, entry) : problem_.q_offset.value_or(*keys - *rows);
    const rules::Range used = rules::pages_in_use(
        rules::make_band(*rows, *keys, offset, problem_.window_left, problem_.window_right), problem_.page_size);
    for (int column = used.lo; column < used.hi; ++column) {
      const int page = at(Operand::page_table, entry, column);
      if (!rules::is_bad_page(page, problem_.page_count)) continue;
      refuse("page_table[", entry, "][", column, "] is ", page, ", but k's pages are 0 to ", problem_.page_count - 1);
    }
  }

  const Problem& problem_;
  const Buffers& buffers_;
  Side queries_{Operand::cu_seqlens_q, Operand::q_lengths, "q", problem_.q_len};
  Side keys_{Operand::cu_seqlens_k, Operand::kv_lengths, "k", problem_.kv_len};
};

}  // namespace

void require_good_indices(const Problem& problem, const Buffers& buffers) { IndexCheck(problem, buffers).run(); }

void require_good_slots(const BoundTensor& slots, int slot_count) {
  const auto& [dtype, aligned, extent, stride] = slots.layout;
  for (int64_t entry = 0; entry < extent.batch; ++entry) {
    for (int64_t row = 0; row < extent.row; ++row) {
      const int64_t index = entry * stride.batch + row * stride.row;
      const int64_t slot =
          dtype == DType::i32 ? slots.buffer.pointer<int32_t>()[index] : slots.buffer.pointer<int64_t>()[index];
      if (slot >= slot_count) refuse("slots holds ", slot, ", but k_cache has only ", slot_count, " slots");
    }
  }
}

}  // namespace anyattn::core
