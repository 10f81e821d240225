#include "testkit/harness/append.hpp"

#include <limits>

#include "testkit/random.hpp"

namespace anyattn::testkit {
namespace {

// Returns distinct slots, of which every third is replaced by one outside the cache.
Array<int64_t> slots_of(const Operand& operand, int64_t slot_count, bool past_the_cache, Random& random) {
  constexpr int64_t kHighWord = int64_t{1} << 32;
  const std::vector<int32_t> order = random.permutation(static_cast<int32_t>(slot_count));
  Array<int64_t> slots(operand.extents);
  slots.generate([&](const Index& at) -> int64_t {
    const int64_t number = at[0] * operand.extents[2] + at[2];
    const int64_t slot = number < slot_count ? order[number] : -1;
    if (number % 3 != 2) return slot;
    if (operand.encoding == DType::i64 && random.chance(0.5)) return slot + (past_the_cache ? kHighWord : -kHighWord);
    if (past_the_cache) return random.pick<int64_t>({slot_count, std::numeric_limits<int32_t>::max()});
    return random.pick({-1, std::numeric_limits<int32_t>::min()});
  });
  return slots;
}

Image image_of(const Placement& placement, const Array<int64_t>& slots) {
  Image image = placement.filled(kPoison);
  for (int64_t number = 0; number < row_count(slots.extents()); ++number) {
    const Index at = row_start(slots.extents(), number);
    const auto narrow = static_cast<int32_t>(slots[at]);
    placement.write_element(
        image, at, placement.operand().encoding == DType::i64 ? static_cast<const void*>(&slots[at]) : &narrow);
  }
  return image;
}

Image appended(const Placement& cache, const Inputs& inputs, const ScaledOperand& operand,
               const Array<int64_t>& slots) {
  const Array<float>& fresh = inputs.*operand.values;
  const auto [pages, heads, page_size, columns] = cache.operand().extents;
  Image image = cache.filled(kMarker);
  for (int64_t number = 0; number < row_count(fresh.extents()); ++number) {
    const Index at = row_start(fresh.extents(), number);
    const int64_t slot = slots[at];
    if (slot < 0 || slot >= pages * page_size) continue;
    const auto scale = static_cast<float>(operand.scale(inputs, at[0], at[1]));
    std::vector<float> row(&fresh[at], &fresh[at] + columns);
    for (float& value : row) value /= scale == 0 ? 1 : scale;
    cache.write_bytes(image, {slot / page_size, at[1], slot % page_size, 0},
                      encoded_as_appended(cache.operand().encoding, row));
  }
  return image;
}

}  // namespace

AppendImages append_images(const Case& spec, const BufferLayout& layout) {
  Random random(spec.data_seed());
  const Index& cache = layout["k_cache"].operand().extents;
  const Array<int64_t> slots =
      slots_of(layout["slots"].operand(), cache[0] * cache[2], spec.append->past_the_cache, random);
  AppendImages images{.inputs = {{"slots", image_of(layout["slots"], slots)}}, .caches = {}};
  const std::vector<ScaledOperand> parts =
      spec.append->values ? std::vector{kScaledK, kScaledV} : std::vector{kScaledK};
  Inputs inputs;
  inputs.options = spec.options;
  for (const ScaledOperand& part : parts)
    inputs.*part.values = normal_array(layout[part.name].operand().extents, DType::f32, random.bits());
  add_scales(inputs, spec);
  if (spec.edit) spec.edit(inputs);
  layout.add_scale_images(inputs, images.inputs);
  for (const ScaledOperand& part : parts) {
    const Placement& placement = layout[part.name];
    const std::string cache_name = std::string(part.name) + "_cache";
    round_to(spec.q_dtype(), (inputs.*part.values).values());
    placement.write(images.inputs[part.name] = placement.filled(kPoison), inputs.*part.values);
    images.caches[cache_name] = appended(layout[cache_name], inputs, part, slots);
  }
  return images;
}

}  // namespace anyattn::testkit
