// Refuses bad lengths, varlen offsets, page numbers, key indices and blocks, where the host can read them.
#include "rules/indices.h"

#include "core/error.hpp"
#include "core/problem.hpp"
#include "rules/sequence.h"
#include "rules/tile_mask.h"

namespace anyattn::core {
namespace {

// These operands say where one side's sequences lie.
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
    if (is_known(Operand::kv_starts)) check_starts();
    if (is_known(Operand::block_mask)) check_blocks();
    if (!is_known(Operand::page_table) && !is_known(Operand::key_indices)) return;
    for (int sequence = 0; sequence < problem_.batch; ++sequence) {
      if (is_known(Operand::page_table)) check_pages(sequence);
      if (is_known(Operand::key_indices)) check_key_indices(sequence);
    }
  }

 private:
  [[nodiscard]] bool is_known(Operand operand) const { return buffers_[operand].handle != nullptr; }
  [[nodiscard]] bool is_unknown(Operand operand) const { return problem_[operand] && !is_known(operand); }

  [[nodiscard]] int at(Operand operand, int sequence, int column = 0) const {
    const Axes& stride = problem_[operand].stride;
    return buffers_[operand].pointer<const int32_t>()[sequence * stride.batch + column * stride.row];
  }

  void check_offsets(const Side& side) const {
    const std::string_view name = traits_of(side.offsets).name;
    int sum = 0;
    for (int index = 0; index <= problem_.batch; ++index) {
      sum = rules::add_to_offset_sum(sum, at(side.offsets, index), side.total);
    }
    if (rules::offsets_are_lengths(at(side.offsets, 0), sum, side.total)) {
      refuse("{} starts at {} and sums to {}'s {} rows, so it holds lengths; give their running sum, starting from 0",
             name, at(side.offsets, 0), side.tensor, side.total);
    }
    for (int index = 0, previous = 0; index <= problem_.batch; previous = at(side.offsets, index++)) {
      const int offset = at(side.offsets, index);
      if (!rules::is_bad_offset(previous, offset, side.total)) continue;
      const std::string fact = fmt::format("{}[{}] is {}", name, index, offset);
      if (offset > side.total) refuse("{}, but {} has only {} rows", fact, side.tensor, side.total);
      if (index == 0) refuse("{}, but must be 0 or more", fact);
      refuse("{}, after {}, but offsets must not decrease", fact, previous);
    }
  }

  // With unknown offsets, all that can be said is that a sequence fits the tensor.
  [[nodiscard]] int capacity(const Side& side, int sequence) const {
    return is_known(side.offsets) ? at(side.offsets, sequence + 1) - at(side.offsets, sequence) : side.total;
  }

  void check_lengths(const Side& side) const {
    for (int sequence = 0; sequence < problem_.batch; ++sequence) {
      const int length = at(side.lengths, sequence);
      if (!rules::is_bad_length(length, capacity(side, sequence))) continue;
      refuse("{}[{}] is {}, but must be from 0 to {}, which is all that {} holds for that sequence",
             traits_of(side.lengths).name, sequence, length, capacity(side, sequence),
             problem_.has(Feature::paged) && side.lengths == Operand::kv_lengths ? "page_table" : side.tensor);
    }
  }

  [[nodiscard]] int length(const Side& side, int sequence) const {
    return is_known(side.lengths) ? at(side.lengths, sequence) : capacity(side, sequence);
  }

  void check_starts() const {
    for (int sequence = 0; sequence < problem_.batch; ++sequence) {
      const int start = at(Operand::kv_starts, sequence);
      const int keys = length(keys_, sequence);
      if (!rules::is_bad_length(start, keys)) continue;
      refuse("kv_starts[{}] is {}, but must be from 0 to the sequence's {} keys", sequence, start, keys);
    }
  }

  [[nodiscard]] bool knows_length(const Side& side) const {
    return is_known(side.lengths) || !(is_unknown(side.lengths) || is_unknown(side.offsets));
  }

  void check_pages(int sequence) const {
    if (!knows_length(queries_) || !knows_length(keys_)) return;
    if (is_unknown(Operand::kv_starts) || is_unknown(Operand::q_offsets)) return;
    rules::SequenceArguments given =
        rules::default_arguments({0, length(queries_, sequence)}, {0, length(keys_, sequence)},
                                 problem_.q_offset || is_known(Operand::q_offsets), problem_.q_offset.value_or(0));
    if (is_known(Operand::kv_starts)) given.kv_start = at(Operand::kv_starts, sequence);
    if (is_known(Operand::q_offsets)) given.q_offset = at(Operand::q_offsets, sequence);
    const rules::Range used = rules::pages_in_use(
        rules::band_of(given, false, problem_.window_left, problem_.window_right), problem_.page_size);
    for (int column = used.lo; column < used.hi; ++column) {
      const int page = at(Operand::page_table, sequence, column);
      if (!rules::is_bad_page(page, problem_.page_count)) continue;
      refuse("page_table[{}][{}] is {}, but k's pages are 0 to {}", sequence, column, page, problem_.page_count - 1);
    }
  }

  // With unknown lengths of the keys, all that can be said is that an index lies in the tensor.
  void check_key_indices(int sequence) const {
    if (is_unknown(queries_.offsets) || is_unknown(queries_.lengths)) return;
    const TensorLayout& layout = problem_[Operand::key_indices];
    const int begin = is_known(queries_.offsets) ? at(queries_.offsets, sequence) : 0;
    const int keys = length(keys_, sequence);
    for (int64_t head = 0; head < layout.extent.head; ++head) {
      for (int row = 0; row < length(queries_, sequence); ++row) {
        const int32_t* const list = buffers_[Operand::key_indices].pointer<const int32_t>() +
                                    sequence * layout.stride.batch + head * layout.stride.head +
                                    (begin + row) * layout.stride.row;
        for (int64_t column = 0; column < layout.extent.column; ++column) {
          const int index = list[column * layout.stride.column];
          if (!rules::is_bad_key_index(index, keys)) continue;
          refuse("key_indices holds {} for query {} of sequence {}, which has only {} keys", index, row, sequence,
                 keys);
        }
      }
    }
  }

  void check_blocks() const {
    const Axes& extent = problem_[Operand::block_mask].extent;
    const Axes& stride = problem_[Operand::block_mask].stride;
    const auto* const entries = buffers_[Operand::block_mask].pointer<const int32_t>();
    for (int64_t line = 0; extent.column > 0 && line < extent.batch * extent.head * extent.row; ++line) {
      const int64_t pair = line / extent.row;
      const int64_t row = line % extent.row;
      const int64_t first = pair / extent.head * stride.batch + pair % extent.head * stride.head + row * stride.row;
      for (int64_t column = 0; column < extent.column; ++column) {
        const int entry = entries[first + column * stride.column];
        if (!rules::is_bad_block(entry, problem_.pattern_count)) continue;
        refuse(
            "block_mask holds {} for block ({}, {}), but that is neither hidden (-1), visible (-2) nor one of the "
            "{} in block_patterns",
            entry, row, column, problem_.pattern_count);
      }
    }
  }

  const Problem& problem_;
  const Buffers& buffers_;
  Side queries_{Operand::cu_seqlens_q, Operand::q_lengths, "q", problem_.q_len};
  Side keys_{Operand::cu_seqlens_k, Operand::kv_lengths, "k", problem_.kv_len};
};

}  // namespace

void Problem::require_good_indices(const Buffers& buffers) const { IndexCheck(*this, buffers).run(); }

}  // namespace anyattn::core
