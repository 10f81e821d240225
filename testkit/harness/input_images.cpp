// Writes the inputs of a case into their images.
#include <algorithm>
#include <utility>

#include "testkit/harness/buffer_layout.hpp"
#include "testkit/harness/page_table.hpp"

namespace anyattn::testkit {
namespace {

// Writes the rows of a span that `is_used` picks, in every head, up to `columns`. An axis of extent 1 may stand for
// many.
template <class IsUsed>
void write_used(const Placement& placement, Image& image, const Array<float>& values, const Span& span,
                const IsUsed& is_used, int64_t columns) {
  const Index& extents = placement.operand().extents;
  for (int64_t head = 0; head < extents[1]; ++head) {
    for (int64_t row = 0; row < std::min(span.capacity, extents[2]); ++row) {
      Index start = span.index(head, row);
      if (extents[0] == 1) start[0] = 0;
      if (columns > 0 && is_used(row)) placement.write_row(image, start, &values[start], std::min(columns, extents[3]));
    }
  }
}

}  // namespace

void BufferLayout::add_paged_images(const Inputs& inputs, const std::vector<Sequence>& sequences,
                                    Images& images) const {
  const PageTable table = page_table_of(spec_, inputs, sequences);
  Image& numbers = images["page_table"] = placements_.at("page_table").filled(kPoison);
  for (int64_t number = 0; number < row_count(table.listed.extents()); ++number) {
    const Index at = row_start(table.listed.extents(), number);
    placements_.at("page_table").write_element(numbers, at, &table.listed[at]);
  }
  for (const auto& [name, values] : {std::pair{"k", &inputs.k}, {"v", &inputs.v}}) {
    if (!spec_.storage_for(name).alias.empty()) continue;
    const Placement& placement = placements_.at(name);
    const auto [pages, heads, page_size, columns] = placement.operand().extents;
    Image& image = images[name] = placement.filled(kPoison);
    for (int64_t number = 0; number < row_count(values->extents()); ++number) {
      const Index at = row_start(values->extents(), number);
      const auto write_to = [&](int64_t page) {
        placement.write_row(image, {page, at[1], at[2] % page_size, 0}, &(*values)[at], columns);
      };
      const Sequence& sequence = sequences[at[0]];
      if (sequence.is_bad || is_in_use(inputs, sequence, at[2]))
        write_to(table.pages[{at[0], 0, at[2] / page_size, 0}]);
      if (!sequence.is_bad) continue;
      write_to(0);
      write_to(pages - 1);
    }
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
  const auto add_rows = [&](const char* name, const Array<float>& values, Span Sequence::* side, int64_t Span::* rows) {
    if (!placements_.contains(name) || !spec_.storage_for(name).alias.empty()) return;
    Image& target = image(name);
    const bool per_pair = &values == &inputs.mask || &values == &inputs.bias;
    for (const Sequence& sequence : sequences) {
      const auto is_used = [&](int64_t row) {
        return sequence.is_bad ||
               (side == &Sequence::keys ? is_in_use(inputs, sequence, row) : row < sequence.*side.*rows);
      };
      write_used(placements_.at(name), target, values, sequence.*side, is_used,
                 per_pair && !sequence.is_bad ? sequence.keys.length : values.extents()[3]);
    }
  };
  add_rows("q", inputs.q, &Sequence::queries, &Span::length);
  if (spec_.paging) {
    add_paged_images(inputs, sequences, images);
  } else {
    add_rows("k", inputs.k, &Sequence::keys, &Span::length);
    add_rows("v", inputs.v, &Sequence::keys, &Span::length);
  }
  add_rows("d_out", inputs.d_out, &Sequence::queries, &Span::length);
  add_rows("mask", inputs.mask, &Sequence::queries, &Span::length);
  add_rows("bias", inputs.bias, &Sequence::queries, &Span::length);
  // The lse of an unused row is the sink, so its gradient counts.
  add_rows("d_lse", inputs.d_lse, &Sequence::queries, inputs.sinks ? &Span::capacity : &Span::length);

  if (inputs.alibi_slopes) placements_.at("alibi_slopes").write(image("alibi_slopes"), inputs.alibi_slopes);
  if (inputs.sinks) placements_.at("sinks").write(image("sinks"), inputs.sinks);
  if (spec_.device_seed) placements_.at("seed").write_element(image("seed"), {}, &inputs.options.seed);
  add_integer_images(inputs.lengths, images);
  return images;
}

}  // namespace anyattn::testkit
