#include "testkit/harness/rearranged.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cstring>

namespace anyattn::testkit {
namespace {

Case rearranged_case(const Case& original, const Inputs& inputs, const Arrangement& arrangement) {
  const std::vector<Sequence> sequences = sequences_of(inputs);
  Case spec = original;
  spec.lengths = {};
  for (const Chunk& chunk : arrangement.chunks) {
    const Sequence& sequence = sequences[chunk.batch_index];
    const auto position = static_cast<int32_t>(sequence.offset + chunk.first);
    // As in chunked prefill, a causal cache holds nothing past the chunk yet.
    const int64_t keys = original.options.causal ? position + chunk.rows : sequence.keys.length;
    spec.lengths.q_lengths.push_back(chunk.rows);
    spec.lengths.kv_lengths.push_back(static_cast<int32_t>(keys));
    if (!original.options.causal) spec.lengths.q_offsets.push_back(position);
  }
  spec.sizes.batch = static_cast<int>(arrangement.chunks.size());
  spec.sizes.q_len = std::ranges::max(spec.lengths.q_lengths);
  spec.sizes.kv_len = std::ranges::max(spec.lengths.kv_lengths) + arrangement.spare_keys;
  spec.options.threads = arrangement.threads;
  if (arrangement.is_varlen) {
    spec.options.layout = Layout::bshd;
    spec.options.max_seqlen_q = spec.sizes.q_len;
    spec.options.max_seqlen_k = std::ranges::max(spec.lengths.kv_lengths);
    spec = varlen(spec, spec.lengths.q_lengths, {});
    spec.lengths.q_lengths.clear();
  } else if (spec.sizes.batch == 1 && arrangement.spare_keys == 0) {
    spec.lengths.q_lengths.clear();
    spec.lengths.kv_lengths.clear();
  }
  return arrangement.page_size == 0 ? spec : paged(spec, {.size = arrangement.page_size});
}

template <class Value>
void copy_row(const Array<Value>& from, const Index& source, Array<Value>& to, const Index& target, int64_t columns) {
  std::copy_n(&from[source], columns, &to[target]);
}

void copy_chunk(const Inputs& from, const Chunk& chunk, Inputs& to, const Sequence& sequence) {
  for (int64_t head = 0; head < to.q.extents()[1]; ++head) {
    for (int64_t row = 0; row < chunk.rows; ++row) {
      const Index source{chunk.batch_index, head, chunk.first + row, 0};
      const Index target = sequence.queries.index(head, row);
      copy_row(from.q, source, to.q, target, to.q.extents()[3]);
      if (from.key_ranges) copy_row(from.key_ranges, source, to.key_ranges, target, to.key_ranges.extents()[3]);
      if (from.mask) copy_row(from.mask, source, to.mask, target, sequence.keys.length);
      if (from.bias) copy_row(from.bias, source, to.bias, target, sequence.keys.length);
    }
  }
  for (int64_t head = 0; head < to.k.extents()[1]; ++head) {
    for (const auto array : {&Inputs::k, &Inputs::v}) {
      copy_row(from.*array, {chunk.batch_index, head, 0, 0}, to.*array, sequence.keys.index(head, 0),
               sequence.keys.length * (to.*array).extents()[3]);
    }
  }
}

KeyLists moved_lists(const KeyLists& lists, const std::vector<Chunk>& chunks, const std::vector<Sequence>& sequences,
                     Index extents) {
  const Array<int32_t>& from = lists.given();
  extents[1] = from.extents()[1];
  extents[3] = from.extents()[3];
  Array<int32_t> to(extents);
  for (const Sequence& sequence : sequences) {
    const Chunk& chunk = chunks[sequence.number];
    for (int64_t head = 0; head < extents[1]; ++head) {
      std::copy_n(&from[{chunk.batch_index, head, chunk.first, 0}], chunk.rows * extents[3],
                  &to[sequence.queries.index(head, 0)]);
    }
  }
  return KeyLists(std::move(to));
}

}  // namespace

Rearranged::Rearranged(const Case& original, const Inputs& inputs, const Arrangement& arrangement)
    : arrangement_(arrangement), spec_(rearranged_case(original, inputs, arrangement)), layout_(spec_) {
  Inputs moved;
  moved.options = spec_.options;
  moved.lengths = spec_.lengths;
  moved.q = Array<float>(spec_.query_extents(spec_.sizes.head_dim));
  moved.k = Array<float>(spec_.key_extents(spec_.sizes.head_dim));
  moved.v = Array<float>(spec_.key_extents(spec_.sizes.value_dim));
  if (inputs.mask) moved.mask = Array<float>(spec_.pair_extents(kAllAxes));
  if (inputs.bias) moved.bias = Array<float>(spec_.pair_extents(kAllAxes));
  if (spec_.ranges) moved.key_ranges = Array<int32_t>(spec_.range_extents(*spec_.ranges));
  moved.relative_bias = inputs.relative_bias;
  moved.alibi_slopes = inputs.alibi_slopes;
  moved.sinks = inputs.sinks;
  sequences_ = sequences_of(moved);
  for (const Sequence& sequence : sequences_) copy_chunk(inputs, arrangement.chunks[sequence.number], moved, sequence);
  for (const ScaledOperand& operand : kScaledOperands) {
    if (!(inputs.*operand.scales)) continue;
    Array<float>& scales = moved.*operand.scales = Array<float>(spec_.scale_extents(spec_.scale_axes(operand)));
    scales.generate(
        [&](const Index& at) { return operand.scale(inputs, arrangement.chunks[at[0]].batch_index, at[1]); });
  }
  if (inputs.key_indices)
    moved.key_indices = moved_lists(inputs.key_indices, arrangement.chunks, sequences_, moved.q.extents());
  images_ = layout_.images_of(moved);
}

Options Rearranged::options_for(const std::string& kernel) const {
  Options options = spec_.options;
  options.kernel = kernel;
  return options;
}

Plan Rearranged::plan(const Device& device, const std::string& kernel) const {
  return {device, Pass::forward, options_for(kernel), layout_.operands(nullptr)};
}

Images Rearranged::run(Target& target, const Settings& settings, Outcome& outcome) const {
  const Options options = options_for(outcome.kernel);
  const Plan plan = this->plan(target.device(), outcome.kernel);
  const auto launch = [&](void* buffer, const Launch& where) {
    settings.launch(plan, outcome, options, layout_.operands(buffer), where);
  };
  return target.execute({layout_, {&images_}, plan.workspace_bytes(), 1, launch}, outcome);
}

void Rearranged::compare(const Images& outputs, const BufferLayout& original, const Images& original_outputs,
                         Outcome& outcome) const {
  for (const auto& [name, image] : outputs) {
    const Array<float> here = layout_[name].read(image).values;
    const Array<float> there = original[name].read(original_outputs.at(name)).values;
    std::vector<Index> differing;
    for (const Sequence& sequence : sequences_) {
      const Chunk& chunk = arrangement_.chunks[sequence.number];
      for (int64_t number = 0; number < here.extents()[1] * chunk.rows; ++number) {
        const Index source{chunk.batch_index, number / chunk.rows, chunk.first + number % chunk.rows, 0};
        const float* row = &here[sequence.queries.index(source[1], number % chunk.rows)];
        if (std::memcmp(row, &there[source], here.extents()[3] * sizeof(float)) != 0) differing.push_back(source);
      }
    }
    if (differing.empty()) continue;
    const Index& first = differing.front();
    outcome.fail(fmt::format("{}: {} rows have other bits {} ({}), the first being [{}, {}, {}]", name,
                             differing.size(), arrangement_.name, describe(spec_), first[0], first[1], first[2]));
  }
}

}  // namespace anyattn::testkit
