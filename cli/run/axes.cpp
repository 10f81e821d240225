#include "cli/run/axes.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <iterator>

#include "cli/failure.hpp"

namespace anyattn::cli {
namespace {

// In transformers, the first axis of this mask is the batch, however many it has.
bool is_attention_mask(const Sources::Source& source) { return source.entry.name.spelling == "attention_mask"; }

// These broadcast over the batch, the heads and the queries.
bool broadcasts(Operand operand) {
  return operand == Operand::mask || operand == Operand::bias || operand == Operand::key_ranges ||
         operand == Operand::block_mask;
}

// Returns whether some tensor begins with a batch axis of this extent.
bool has_batch_of(const Sources& sources, int64_t batch) {
  return std::ranges::any_of(kRoles, [&](const Role& role) {
    const Sources::Source* source = sources.find(role.operand);
    if (source == nullptr || role.operand == Operand::key_indices || role.operand == Operand::block_patterns)
      return false;
    const Shape& shape = source->tensor.shape;
    const bool starts_with_batch = broadcasts(role.operand)
                                       ? shape.size() == 4 || (shape.size() == 2 && is_attention_mask(*source))
                                       : role.dtypes() == DTypes::i32 && !shape.empty();
    return starts_with_batch && batch > 1 && shape.front() == batch;
  });
}

// Slopes, sinks and scales are often kept ready to broadcast over the scores, as H × 1 × 1 or 1 × H × 1 × 1.
Shape per_head_shape(Shape shape) {
  if (shape.size() > 2 && shape.back() == 1 && shape[shape.size() - 2] == 1) shape.resize(shape.size() - 2);
  if (shape.size() == 2 && shape.front() == 1) shape.erase(shape.begin());
  return shape.empty() ? Shape{1} : shape;
}

}  // namespace

MissingAxes::MissingAxes(const Sources& sources, Layout layout, Console& console)
    : layout_(layout), q_(sources.find(Operand::q)->tensor.shape) {
  const bool is_varlen =
      sources.find(Operand::cu_seqlens_q) != nullptr || sources.find(Operand::cu_seqlens_k) != nullptr;
  if (is_varlen || (q_.size() != 2 && q_.size() != 3)) return;
  for (const Operand operand : {Operand::k, Operand::v}) {
    const Sources::Source& other = *sources.find(operand);
    if (other.tensor.shape.size() == q_.size()) continue;
    refuse(
        "{}: {} has shape {} and q has {}, so it is unclear which axes are left out; give them as many axes, or add "
        "cu_seqlens_q",
        other.entry.origin(), role_of(operand).name(), shape_text(other.tensor.shape), shape_text(q_));
  }
  lacks_heads_ = q_.size() == 2 || has_batch_of(sources, q_.front());
  lacks_batch_ = q_.size() == 2 || !lacks_heads_;
  if (q_.size() == 3) {
    const char* without_batch = layout == Layout::bhsd
                                    ? "heads (or batch), length, head dim; for length first, pass --layout bshd"
                                    : "length, heads, head dim";
    console.notice(
        fmt::format("reading the axes of q, k and v as {}", lacks_heads_ ? "batch, length, head dim" : without_batch));
  }
  q_ = with_missing(q_, 4, head_axis());
}

// A shape of another rank than q's suggests is left alone, for the library to refuse.
Shape MissingAxes::with_missing(Shape shape, size_t rank, size_t heads_at) const {
  if (shape.size() + static_cast<size_t>(lacks_batch_) + static_cast<size_t>(lacks_heads_) != rank) return shape;
  if (lacks_batch_) shape.insert(shape.begin(), 1);
  if (lacks_heads_) shape.insert(std::next(shape.begin(), heads_at), 1);
  return shape;
}

Shape MissingAxes::score_shape(const Sources::Source& source) const {
  Shape shape = source.tensor.shape;
  if (q_.size() != 4 || (shape.size() != 2 && shape.size() != 3) || shape.front() != q_.front()) return shape;
  const bool is_batch_first = is_attention_mask(source) || (shape.size() == 3 && lacks_heads_);
  if (!is_batch_first || shape.front() == 1) return shape;
  // NumPy would align the first of three axes with the heads, and the first of two with the queries.
  const bool has_three = shape.size() == 3;
  if (shape.front() == q_[has_three ? head_axis() : 3 - head_axis()]) {
    refuse("the first axis of shape {} may be the batch or the {}; save it with four axes: batch, heads, queries, keys",
           shape_text(shape), has_three ? "heads" : "queries");
  }
  shape.insert(shape.begin() + 1, 4 - shape.size(), 1);
  return shape;
}

Shape MissingAxes::restored(const Role& role, const Sources::Source& source) const {
  const Shape& shape = source.tensor.shape;
  if (shape.size() > ANYATTN_MAX_RANK) refuse("shape {} has more than 4 axes", shape_text(shape));
  if (broadcasts(role.operand)) return score_shape(source);
  if (role.operand == Operand::alibi_slopes || role.operand == Operand::sinks || is_scale(role.operand))
    return per_head_shape(shape);
  if (role.operand == Operand::relative_bias && shape.size() == 1) return {1, shape.front()};
  if (role.operand == Operand::d_lse) return with_missing(shape, 3, 1);
  if (role.operand == Operand::key_indices) return with_missing(shape, 4, 1);
  if (role.dtypes() == DTypes::floats) return with_missing(shape, 4, head_axis());
  return shape.empty() ? Shape{1} : shape;
}

Shape MissingAxes::lse_as_stored(Shape shape) const {
  if (lacks_heads_) shape.erase(shape.begin() + 1);
  if (lacks_batch_) shape.erase(shape.begin());
  return shape;
}

}  // namespace anyattn::cli
