// Writes the inputs of a case into their images.
#include <algorithm>
#include <utility>

#include "testkit/harness/buffer_layout.hpp"
#include "testkit/harness/page_table.hpp"

namespace anyattn::testkit {
namespace {

// Writes the first `rows` of a span, in every head, up to `columns`. An axis of extent 1 may stand for many.
void write_used(const Placement& placement, Image& image, const Array<float>& values, const Span& span, int64_t rows,
                int64_t columns) {
  const Index& extents = placement.operand().extents;
  for (int64_t head = 0; head < extents[1]; ++head) {
    for (int64_t row = 0; row < std::min(rows, extents[2]); ++row) {
      Index start = span.index(head, row);
      if (extents[0] == 1) start[0] = 0;
      if (columns > 0) placement.write_row(image, start, &values[start], std::min(columns, extents[3]));
    }
  }
}

Image image_of(const Placement& placement, const Array<int32_t>& numbers) {
  Image image = placement.filled(kPoison);
  for (int64_t row = 0; row < row_count(numbers.extents()); ++row) {
    for (Index at = row_start(numbers.extents(), row); at[3] < numbers.extents()[3]; ++at[3])
      placement.write_element(image, at, &numbers[at]);
  }
  return image;
}

// Writes the keys or the values of one sequence and KV head. `pages` is absent for a contiguous cache.
void write_cache_rows(const Placement& placement, Image& image, const Array<float>& values, const Inputs& inputs,
                      const Sequence& sequence, int64_t head, const Array<int32_t>& pages) {
  const auto [page_count, heads, page_size, columns] = placement.operand().extents;
  const std::vector<bool> matters = keys_with_influence(inputs, sequence, head);
  for (int64_t key = 0; key < sequence.keys.capacity; ++key) {
    if (!matters[key] && !sequence.is_bad) continue;
    const Index at = sequence.keys.index(head, key);
    const std::vector<std::byte> row =
        encoded(placement.operand().encoding, {&values[at], static_cast<size_t>(columns)});
    if (!pages) {
      placement.write_bytes(image, at, row);
      continue;
    }
    placement.write_bytes(image, {pages[{at[0], 0, key / page_size, 0}], head, key % page_size, 0}, row);
    if (!sequence.is_bad) continue;
    for (const int64_t page : {int64_t{0}, page_count - 1})
      placement.write_bytes(image, {page, head, key % page_size, 0}, row);
  }
}

}  // namespace

void BufferLayout::add_cache_images(const Inputs& inputs, const std::vector<Sequence>& sequences,
                                    Images& images) const {
  const PageTable table = spec_.paging ? page_table_of(spec_, inputs, sequences) : PageTable();
  if (spec_.paging) images["page_table"] = image_of(placements_.at("page_table"), table.listed);
  for (const auto& [name, values] : {std::pair{"k", &inputs.k}, {"v", &inputs.v}}) {
    if (!spec_.storage_for(name).alias.empty()) continue;
    const Placement& placement = placements_.at(name);
    Image& image = images[name] = placement.filled(kPoison);
    for (const Sequence& sequence : sequences) {
      for (int64_t head = 0; head < values->extents()[1]; ++head)
        write_cache_rows(placement, image, *values, inputs, sequence, head, table.pages);
    }
  }
}

void BufferLayout::add_scale_images(const Inputs& inputs, Images& images) const {
  for (const ScaledOperand& operand : kScaledOperands) {
    if (!(inputs.*operand.scales)) continue;
    const Placement& placement = placements_.at(operand.scales_name);
    placement.write(images[operand.scales_name] = placement.filled(kPoison), inputs.*operand.scales);
  }
}

void BufferLayout::add_integer_images(const Lengths& lengths, Images& images) const {
  for (const auto& [name, values] : kIntegerOperands) {
    if (!placements_.contains(name)) continue;
    Image& target = images[name] = placements_.at(name).filled(kPoison);
    for (Index index{}; const int32_t value : lengths.*values) {
      placements_.at(name).write_element(target, index, &value);
      ++index[0];
    }
  }
}

Images BufferLayout::images_of(const Inputs& inputs) const {
  Images images;
  const auto image = [&](const char* name) -> Image& { return images[name] = placements_.at(name).filled(kPoison); };
  const std::vector<Sequence> sequences = sequences_of(inputs);
  const auto add_rows = [&](const char* name, const Array<float>& values, int64_t Span::* rows) {
    if (!placements_.contains(name) || !spec_.storage_for(name).alias.empty()) return;
    Image& target = image(name);
    const bool per_pair = &values == &inputs.mask || &values == &inputs.bias;
    for (const Sequence& sequence : sequences) {
      const Span& span = sequence.queries;
      write_used(placements_.at(name), target, values, span, sequence.is_bad ? span.capacity : span.*rows,
                 per_pair && !sequence.is_bad ? sequence.keys.length : values.extents()[3]);
    }
  };
  add_rows("q", inputs.q, &Span::length);
  add_cache_images(inputs, sequences, images);
  add_rows("d_out", inputs.d_out, &Span::length);
  add_rows("mask", inputs.mask, &Span::length);
  add_rows("bias", inputs.bias, &Span::length);
  // The lse of an unused row is the sink, so its gradient counts.
  add_rows("d_lse", inputs.d_lse, inputs.sinks ? &Span::capacity : &Span::length);

  if (inputs.alibi_slopes) placements_.at("alibi_slopes").write(image("alibi_slopes"), inputs.alibi_slopes);
  if (inputs.sinks) placements_.at("sinks").write(image("sinks"), inputs.sinks);
  if (spec_.device_seed) placements_.at("seed").write_element(image("seed"), {}, &inputs.options.seed);
  if (inputs.key_indices) images["key_indices"] = image_of(placements_.at("key_indices"), inputs.key_indices.given());
  if (inputs.relative_bias) placements_.at("relative_bias").write(image("relative_bias"), inputs.relative_bias);
  for (const auto& [name, numbers] : {std::pair{"key_ranges", &inputs.key_ranges},
                                      {"block_mask", &inputs.block_mask},
                                      {"block_patterns", &inputs.block_patterns}}) {
    if (*numbers) images[name] = image_of(placements_.at(name), *numbers);
  }
  add_integer_images(inputs.lengths, images);
  add_scale_images(inputs, images);
  return images;
}

}  // namespace anyattn::testkit
