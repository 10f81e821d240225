// Validates the operands of attention.
#include <algorithm>
#include <array>
#include <utility>

#include "core/error.hpp"
#include "core/format_check.hpp"
#include "core/problem.hpp"
#include "core/rounding.hpp"
#include "core/tensor_check.hpp"
#include "rules/tile_mask.h"
#include "rules/visibility.h"

namespace anyattn::core {
namespace {

constexpr AxisOrder kPerSequence{std::span(kAxes).first(1), "batch"};
constexpr AxisOrder kPerHead{std::span(kAxes).subspan(1, 1), "heads"};
constexpr AxisOrder kPerSequenceAndHead{std::span(kAxes).first(2), "batch, heads"};
constexpr AxisOrder kOffsets{std::span(kAxes).first(1), "sequences + 1"};
constexpr std::array kTableAxes = {&Axes::batch, &Axes::row};
constexpr AxisOrder kPageTable{kTableAxes, "batch, pages"};
constexpr std::array kPatternAxes = {&Axes::batch, &Axes::row, &Axes::column};
constexpr AxisOrder kPatterns{kPatternAxes, "patterns, 64 rows, 2 words"};
constexpr std::array kDistanceAxes = {&Axes::head, &Axes::column};
constexpr AxisOrder kPerDistance{kDistanceAxes, "heads, distances"};

int checked_count(const char* operand, const char* what, int64_t count) {
  if (count >= rules::kPositionLimit) refuse("{} has {} {}, but the limit is 2^30 - 1", operand, what, count);
  return static_cast<int>(count);
}

void require_listed_dtype(const NamedTensor& given, detail::DTypes dtypes) {
  switch (dtypes) {
    case detail::DTypes::floats: break;  // The other operands decide which it may be.
    case detail::DTypes::f32: require_dtype(given, {DType::f32}); break;
    case detail::DTypes::i32: require_dtype(given, {DType::i32}); break;
    case detail::DTypes::i64: require_dtype(given, {DType::i64}); break;
    case detail::DTypes::boolean: require_dtype(given, {DType::boolean}); break;
  }
}

// Fills a Problem step by step; each step relies on the ones before it.
class Validator {
 public:
  Validator(Problem& problem, const anyattn_options& options, const anyattn_operands& operands)
      : problem_(problem), options_(options), operands_(operands) {}

  void run() {
    for (const OperandTraits& traits : kOperands) {
      if (!has(traits.operand)) continue;
      require_well_formed(given(traits.operand));
      require_listed_dtype(given(traits.operand), traits.dtypes);
      if (traits.access(problem_.pass) == Access::written) require_distinct_elements(given(traits.operand));
    }
    read_sizes();
    read_dtypes();
    read_sequences();
    read_results();
    read_score_operands();
    if (has(Operand::key_ranges)) read_key_ranges();
    if (has(Operand::block_mask) || has(Operand::block_patterns)) read_block_mask();
    if (has(Operand::relative_bias)) read_relative_bias();
    read_scales();
    if (has(Operand::key_indices)) read_key_indices();
    if (problem_.pass == Pass::backward) read_gradients();
  }

 private:
  [[nodiscard]] NamedTensor given(Operand operand) const {
    return {traits_of(operand).name, operands_.*traits_of(operand).field};
  }

  [[nodiscard]] bool has(Operand operand) const {
    return traits_of(operand).access(problem_.pass) != Access::unused && given(operand).present();
  }

  [[nodiscard]] AxisOrder query_order() const { return matrix_order(options_.layout, has(Operand::cu_seqlens_q)); }
  [[nodiscard]] AxisOrder key_order() const { return matrix_order(options_.layout, has(Operand::cu_seqlens_k)); }

  const Axes& read(Operand operand, const AxisOrder& order) {
    problem_.tensors[operand] = logical_layout(given(operand), order);
    return problem_[operand].extent;
  }

  void read(Operand operand, const AxisOrder& order, const Axes& extent, std::string_view source) {
    problem_.tensors[operand] = logical_layout(given(operand), order, extent, source);
  }

  void read_like(Operand operand, const AxisOrder& order, Operand model) {
    read(operand, order, problem_[model].extent, traits_of(model).name);
    require_dtype(given(operand), {problem_[model].dtype});
  }

  void read_gradient(Operand operand, const AxisOrder& order) {
    read_like(operand, order, *traits_of(operand).gradient_of);
  }

  void read_sizes() {
    if (has(Operand::cu_seqlens_k) && !has(Operand::cu_seqlens_q)) refuse("cu_seqlens_k is given without cu_seqlens_q");
    const Axes& q = read(Operand::q, query_order());
    if (has(Operand::cu_seqlens_q) && !has(Operand::cu_seqlens_k) && given(Operand::k).tensor.rank == 3) {
      refuse("k has the 3 axes of a varlen batch, but cu_seqlens_k is missing");
    }
    const Axes& k = read(Operand::k, key_order());
    const Axes& v = read(Operand::v, key_order());
    if (k.batch != v.batch) refuse("k has batch {}, which differs from v's {}", k.batch, v.batch);
    if (k.head != v.head) refuse("k has {} heads, which differs from v's {}", k.head, v.head);
    if (k.row != v.row) refuse("k has length {}, which differs from v's {}", k.row, v.row);
    const auto [k_format, k_dim] = checked_format(given(Operand::k), "k", options_.k_format);
    const auto [v_format, v_dim] = checked_format(given(Operand::v), "v", options_.v_format);
    if (k_dim != q.column) {
      const FormatTraits& traits = traits_of(k_format);
      refuse("k has head dim {}{}, which differs from q's {}", k_dim,
             traits.has_blocks() ? fmt::format(" in {} bytes of {}", k.column, traits.name) : "", q.column);
    }
    if (k.head == 0 ? q.head != 0 : q.head < k.head || q.head % k.head != 0) {
      refuse("k has {} heads, which does not divide q's {}", k.head, q.head);
    }
    if (q.column < 1 || q.column > kMaxHeadDim) refuse("q has head dim {}, outside 1 to {}", q.column, kMaxHeadDim);
    if (v_dim < 1 || v_dim > kMaxValueDim) refuse("v has head dim {}, outside 1 to {}", v_dim, kMaxValueDim);
    problem_.batch = checked_count("q", "batch", q.batch);
    problem_.heads = checked_count("q", "head count", q.head);
    problem_.kv_heads = static_cast<int>(k.head);
    problem_.q_len = checked_count("q", "length", q.row);
    problem_.kv_len = checked_count("k", "length", k.row);
    problem_.head_dim = static_cast<int>(q.column);
    problem_.value_dim = static_cast<int>(v_dim);
    problem_.k_format = k_format;
    problem_.v_format = v_format;
  }

  void read_dtypes() {
    const NamedTensor q = given(Operand::q);
    const DType k = problem_[Operand::k].dtype;
    problem_.compute_type = k;
    if (problem_.pass == Pass::backward) {
      require_plain_formats();
      require_dtype(q, {k}, " in backward, as k is");
    } else if (q.dtype() == DType::e4m3) {
      for (const Operand operand : {Operand::k, Operand::v}) require_dtype(given(operand), {DType::e4m3}, ", as q is");
      problem_.compute_type = DType::bf16;
    } else if (!is_float(k)) {
      require_dtype(q, {DType::f32, DType::f16, DType::bf16});
      problem_.compute_type = q.dtype() == DType::f32 ? DType::f16 : q.dtype();
    } else if (problem_.k_format == problem_.v_format) {
      require_dtype(q, {DType::f32, k}, ", as k is");
    } else {
      require_dtype(q, {DType::f32, DType::f16, DType::bf16});
      // f16 could not hold the values of a wider v.
      const bool holds_v = k != DType::f16 || traits_of(problem_.v_format).is_quantised();
      if (!holds_v || (q.dtype() != k && q.dtype() != DType::f32)) problem_.compute_type = DType::f32;
    }
  }

  void require_plain_formats() const {
    for (const auto& [name, format] : {std::pair{"k", problem_.k_format}, std::pair{"v", problem_.v_format}}) {
      if (traits_of(format).is_quantised())
        refuse("{} is {}, but a quantised operand serves forward only", name, traits_of(format).name);
    }
    require_dtype(given(Operand::v), {problem_[Operand::k].dtype}, " in backward, as k is");
  }

  // This is the type that forward's out and bias may have beside f32 and the compute type.
  [[nodiscard]] DType type_of_queries() const {
    return is_float(problem_[Operand::q].dtype) ? problem_[Operand::q].dtype : problem_.compute_type;
  }

  void read_sequences() {
    const bool is_varlen = has(Operand::cu_seqlens_q);
    if (is_varlen) {
      const int64_t offsets = read(Operand::cu_seqlens_q, kOffsets).batch;
      if (offsets == 0) refuse("cu_seqlens_q is empty, but needs one more entry than there are sequences");
      problem_.batch = checked_count("cu_seqlens_q", "sequence count", offsets - 1);
    }
    if (has(Operand::page_table)) read_pages();
    const Operand keys = has(Operand::page_table) ? Operand::page_table : Operand::k;
    if (has(Operand::cu_seqlens_k)) {
      read_like(Operand::cu_seqlens_k, kOffsets, Operand::cu_seqlens_q);
    } else if (const int64_t batch = problem_[keys].extent.batch; batch != problem_.batch) {
      refuse("{} has batch {}, which differs from {}{}", given(keys).name, batch,
             is_varlen ? "cu_seqlens_q's " : "q's ", problem_.batch);
    }
    for (const Operand operand : {Operand::q_lengths, Operand::kv_lengths, Operand::kv_starts, Operand::q_offsets}) {
      if (has(operand)) read(operand, kPerSequence, {.batch = problem_.batch}, "the batch");
    }
  }

  void read_pages() {
    if (problem_.pass == Pass::backward) refuse("page_table is given, but a paged cache serves forward only");
    if (has(Operand::cu_seqlens_k)) refuse("page_table is given with cu_seqlens_k, but pages go with kv_lengths");
    const Axes& table = read(Operand::page_table, kPageTable);
    problem_.page_size = problem_.kv_len;
    problem_.page_count = checked_count("k", "page count", problem_[Operand::k].extent.batch);
    if (problem_.page_size == 0) refuse("k has page size 0, but a page needs at least one row");
    if (problem_.page_count == 0 && table.batch > 0 && table.row > 0)
      refuse("k has no pages, but page_table lists some");
    const int64_t columns = checked_count("page_table", "length", table.row);
    problem_.kv_len = checked_count("page_table", "a key count of", columns * problem_.page_size);
  }

  void read_results() {
    Axes extent = problem_[Operand::q].extent;
    extent.column = problem_.value_dim;
    const DType widest = problem_.pass == Pass::forward ? DType::f32 : problem_.compute_type;
    read(Operand::out, query_order(), extent, "q and v");
    require_dtype(given(Operand::out), {widest, problem_.compute_type, type_of_queries()});
    if (has(Operand::lse) || problem_.pass == Pass::backward) {
      read(Operand::lse, lse_order(has(Operand::cu_seqlens_q)), extent, "q");
    }
  }

  // Axes align from the last, as in NumPy.
  [[nodiscard]] AxisOrder broadcast_order(Operand operand) const {
    return {std::span(kAxes).last(given(operand).shape().size()), "batch, heads, queries, keys"};
  }

  [[nodiscard]] std::array<int64_t, 4> scores_shape(int64_t rows, int64_t columns) const {
    return {problem_.batch, problem_.heads, rows, columns};
  }

  void read_broadcast(Operand operand, std::span<const int64_t> full, const char* names) {
    const std::span<const int64_t> shape = given(operand).shape();
    const auto fits = [](int64_t extent, int64_t wanted) { return extent == 1 || extent == wanted; };
    if (shape.size() > full.size() || !std::ranges::equal(shape, full.last(shape.size()), fits)) {
      refuse("{} has shape {}, which does not broadcast to {}: {}", given(operand).name, shape_text(shape),
             shape_text(full), names);
    }
    read(operand, broadcast_order(operand));
  }

  void read_like_scores(Operand operand) {
    if (has(Operand::cu_seqlens_q)) refuse("{} cannot be used with a varlen batch", given(operand).name);
    read_broadcast(operand, scores_shape(problem_.q_len, problem_.kv_len), "batch, heads, queries, keys");
  }

  void read_score_operands() {
    if (has(Operand::mask)) read_like_scores(Operand::mask);
    if (has(Operand::bias)) {
      read_like_scores(Operand::bias);
      const DType any_cache = problem_.pass == Pass::forward ? DType::f16 : DType::f32;
      require_dtype(given(Operand::bias), {DType::f32, problem_.compute_type, type_of_queries(), any_cache});
    }
    const Axes heads{.batch = problem_.batch, .head = problem_.heads};
    if (has(Operand::alibi_slopes)) {
      const bool per_sequence = given(Operand::alibi_slopes).shape().size() > 1;
      read(Operand::alibi_slopes, per_sequence ? kPerSequenceAndHead : kPerHead, heads, "q");
    }
    if (has(Operand::sinks)) read(Operand::sinks, kPerHead, heads, "q's heads");
    if (has(Operand::seed)) {
      const size_t rank = given(Operand::seed).shape().empty() ? 0 : 1;
      read(Operand::seed, {std::span(kAxes).first(rank), "one element"}, {}, "a single number");
    }
  }

  void read_key_ranges() {
    const NamedTensor ranges = given(Operand::key_ranges);
    const int64_t bounds = ranges.shape().empty() ? 0 : ranges.shape().back();
    if (bounds == 0 || bounds % 2 != 0 || bounds / 2 > rules::kMostKeyRanges) {
      refuse("key_ranges has shape {}, but its last axis must hold a lo and a hi for each of 1 to {} ranges",
             shape_text(ranges.shape()), rules::kMostKeyRanges);
    }
    problem_.range_count = static_cast<int>(bounds / 2);
    if (has(Operand::cu_seqlens_q)) {
      read_broadcast(Operand::key_ranges, std::array<int64_t, 3>{problem_.heads, problem_.q_len, bounds},
                     "heads, total length, bounds");
    } else {
      read_broadcast(Operand::key_ranges, scores_shape(problem_.q_len, bounds), "batch, heads, queries, bounds");
    }
  }

  void read_block_mask() {
    if (!has(Operand::block_mask)) refuse("block_patterns is given without block_mask");
    if (has(Operand::cu_seqlens_q)) refuse("block_mask cannot be used with a varlen batch, but key_ranges can");
    const auto blocks = [](int length) { return divide_up(length, rules::kMaskBlock); };
    read_broadcast(Operand::block_mask, scores_shape(blocks(problem_.q_len), blocks(problem_.kv_len)),
                   "batch, heads, blocks of 64 queries, blocks of 64 keys");
    if (!has(Operand::block_patterns)) return;
    const int64_t count = read(Operand::block_patterns, kPatterns).batch;
    problem_.pattern_count = checked_count("block_patterns", "a pattern count of", count);
    read(Operand::block_patterns, kPatterns,
         {.batch = count, .row = rules::kMaskBlock, .column = rules::kMaskBlock / 32}, "blocks of 64 by 64 bits");
  }

  void read_relative_bias() {
    const int64_t distances = read(Operand::relative_bias, kPerDistance).column;
    if (distances % 2 == 0) {
      refuse("relative_bias has shape {}, but needs an odd number of columns, for the distances from -R to R",
             shape_text(given(Operand::relative_bias).shape()));
    }
    problem_.relative_radius = checked_count("relative_bias", "a column count of", distances) / 2;
    read(Operand::relative_bias, kPerDistance, {.head = problem_.heads, .column = distances}, "q's heads");
  }

  // Validating the options refuses a scale that its operand does not take.
  void read_scales() {
    for (const Operand operand : {Operand::q_scales, Operand::k_scales, Operand::v_scales}) {
      if (has(operand)) problem_.tensors[operand] = layout_of_scales(given(operand), problem_.batch, problem_.kv_heads);
    }
  }

  void read_key_indices() {
    if (problem_.pass == Pass::backward) refuse("key_indices is given, but it serves forward only");
    const AxisOrder order = has(Operand::cu_seqlens_q)
                                ? AxisOrder{std::span(kAxes).subspan(1), "KV heads or 1, total length, keys"}
                                : AxisOrder{kAxes, "batch, KV heads or 1, queries, keys"};
    Axes extent = read(Operand::key_indices, order);
    checked_count("key_indices", "a list length of", extent.column);
    extent.batch = problem_[Operand::q].extent.batch;
    if (extent.head != 1) extent.head = problem_.kv_heads;
    extent.row = problem_.q_len;
    read(Operand::key_indices, order, extent, "q and the KV heads");
  }

  void read_gradients() {
    read_gradient(Operand::d_out, query_order());
    read_gradient(Operand::dq, query_order());
    read_gradient(Operand::dk, key_order());
    read_gradient(Operand::dv, key_order());
    if (has(Operand::d_lse)) read_gradient(Operand::d_lse, lse_order(has(Operand::cu_seqlens_q)));
    if (has(Operand::dbias)) {
      if (!has(Operand::bias)) refuse("dbias is asked for, but there is no bias");
      const TensorLayout& bias = problem_[Operand::bias];
      read(Operand::dbias, broadcast_order(Operand::bias), bias.extent, "bias");
      require_dtype(given(Operand::dbias), {DType::f32, bias.dtype});
    }
    if (has(Operand::dsinks)) {
      if (!has(Operand::sinks)) refuse("dsinks is asked for, but there are no sinks");
      read_gradient(Operand::dsinks, kPerHead);
    }
    if (has(Operand::d_relative_bias)) {
      if (!has(Operand::relative_bias)) refuse("d_relative_bias is asked for, but there is no relative_bias");
      read_gradient(Operand::d_relative_bias, kPerDistance);
    }
  }

  Problem& problem_;
  const anyattn_options& options_;
  const anyattn_operands& operands_;
};

}  // namespace

void Problem::read_operands(const anyattn_options& options, const anyattn_operands& operands) {
  Validator(*this, options, operands).run();
}

}  // namespace anyattn::core
