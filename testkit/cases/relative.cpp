// In these cases a score gains a value that depends on the distance between its query and its key.
#include <fmt/format.h>

#include <cstdlib>

#include "testkit/cases/tile_masks.hpp"

namespace anyattn::testkit {
namespace {

Case by_distance(const std::string& name, const RelativeBias& relative, const Sizes& sizes = {2, 2, 150, 203}) {
  return {.name = "relative/" + name, .sizes = sizes, .relative = relative};
}

void add_radii(CaseList& list) {
  for (const int radius : {0, 1, 7, 64, 128, 1000}) {
    Case spec = by_distance(fmt::format("r{}", radius), {radius}, {1, 2, 270, 300, radius == 64 ? 128 : 64});
    spec.options.causal = radius == 7;
    spec.d_lse = radius == 0;  // Otherwise a value that all keys share has no gradient.
    list.add_in_each_width(spec);
  }
  Case offsets = by_distance("offsets", {}, {6, 1, 70, 150});
  offsets.lengths.q_offsets = {kLeast, -85, 0, 160, 1 << 30, kMost};
  offsets.d_lse = true;
  list.add_in_each_width(offsets);
}

void add_relative_options(CaseList& list) {
  const auto add = [&](const char* name, const std::function<void(Case&)>& change) {
    Case spec = by_distance(name, {});
    change(spec);
    list.add_in_each_width(spec);
  };
  add("no-gradient", [](Case& spec) { spec.relative = RelativeBias{.gradient = false}; });
  add("softcap", [](Case& spec) { spec.options.softcap = 1.5; });
  add("dropout", [](Case& spec) { spec.options.dropout = 0.3; });
  // The bias holds NaN in the rows past each length. With either option, CUDA sums the gradient in a kernel of its own.
  for (const bool is_capped : {false, true}) {
    add(is_capped ? "padded-bias-softcap" : "padded-bias", [=](Case& spec) {
      spec.options = {.softcap = is_capped ? 1.5F : 0, .deterministic = !is_capped};
      spec.lengths = {.q_lengths = {141, 33}};
      spec.bias = Bias{};
    });
  }
  add("unscaled", [](Case& spec) { spec.options.scale = 1; });
  add("documents", [](Case& spec) { spec.ranges = documents({70, 135}); });
  add("blocks", [](Case& spec) { spec.block_mask = BlockMask{}; });
  add("same-for-all-heads", [](Case& spec) { spec.storage_of["relative_bias"].repeated = kHeads; });
}

// The first rows stand more than the radius before every key, so they take only the last column.
void add_relative_extremes(CaseList& list) {
  const auto add = [&](const std::string& name, const std::function<float(int64_t, int64_t)>& value_at) {
    Case spec = by_distance(name, {.value_at = value_at}, {1, 2, 270, 200});
    list.add_in_each_width(spec);
    spec.name += "-deterministic";
    spec.options.deterministic = true;
    list.add_in_each_width(spec);
  };
  for (const auto& [name, low] :
       {std::pair{"hidden", -kInfinity}, {"1e12", -1e12F}, {"lowest", std::numeric_limits<float>::lowest()}}) {
    const auto unless = [value = low](bool is_low, int64_t distance) {
      return is_low ? value : static_cast<float>(distance % 3);
    };
    add(fmt::format("{}-ahead", name),
        [=](int64_t head, int64_t distance) { return unless(distance > head, distance); });
    add(fmt::format("{}-far", name),
        [=](int64_t head, int64_t distance) { return unless(std::abs(distance) == 20 || distance == head, distance); });
  }
  add("hidden-everywhere", [](int64_t, int64_t) { return -kInfinity; });
  add("steep", [](int64_t head, int64_t distance) { return static_cast<float>((head == 0 ? 9 : -9) * distance); });
}

void add_long_relative(CaseList& list) {
  add_long(list, "relative/", [](Case& spec) {
    spec.relative = RelativeBias{.radius = 128};
    spec.planted = spec.options.causal;
  });
  for (const int dim : {64, 128}) {
    const auto add = [&](const char* name, const std::function<void(Case&)>& change) {
      Case spec = by_distance(fmt::format("long-{}-d{}", name, dim), {.radius = 128}, {2, 2, 1030, 1100, dim, 1});
      spec.large = true;
      change(spec);
      for (const DType dtype : {DType::f16, DType::bf16}) {
        spec.dtype = dtype;
        list.add(spec);
      }
    };
    add("r3", [](Case& spec) { spec.relative = RelativeBias{.radius = 3}; });
    add("r5000", [](Case& spec) { spec.relative = RelativeBias{.radius = 5000}; });
    add("no-gradient", [](Case& spec) { spec.relative = RelativeBias{.radius = 128, .gradient = false}; });
    add("deterministic", [](Case& spec) { spec.options = {.causal = true, .deterministic = true}; });
    add("softcap", [](Case& spec) { spec.options = {.causal = true, .softcap = 1.5}; });
    add("documents", [](Case& spec) { spec.ranges = documents({520, 600}); });
    add("packed", [](Case& spec) { spec = varlen(spec, {600, 1, 0, 530}, {600, 900, 40, 700}); });
  }
}

}  // namespace

void add_relative_cases(CaseList& list) {
  add_radii(list);
  add_relative_options(list);
  add_relative_extremes(list);
  add_in_each_call(list, {.name = "relative/", .relative = RelativeBias{}});
  add_long_relative(list);
}

}  // namespace anyattn::testkit
