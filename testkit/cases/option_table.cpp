#include "testkit/cases/option_table.hpp"

#include <algorithm>
#include <array>

namespace anyattn::testkit {
namespace {

std::vector<int32_t> per_sequence(const Case& spec, Random& random, int lo, int hi) {
  std::vector<int32_t> values(spec.sizes.batch);
  for (int32_t& value : values) value = random.between(lo, hi);
  return values;
}

void add_lengths(Case& spec, Random& random) {
  spec.lengths.q_lengths = per_sequence(spec, random, spec.sizes.q_len / 3, spec.sizes.q_len);
  spec.lengths.kv_lengths = per_sequence(spec, random, spec.sizes.kv_len / 3, spec.sizes.kv_len);
}

// No other option makes a sequence shorter than this start.
void add_starts(Case& spec, Random& random) {
  spec.lengths.kv_starts = per_sequence(spec, random, spec.sizes.kv_len / 16, spec.sizes.kv_len / 4);
}

void add_offsets(Case& spec, Random& random) {
  spec.lengths.q_offsets = per_sequence(spec, random, -spec.sizes.q_len / 4, spec.sizes.kv_len / 2);
  const Window& window = spec.options.window;
  if (!window.left && !spec.options.causal) spec.options.window.right = 20;  // Otherwise the offsets would not matter.
}

AxisSet draw_axes(Random& random) { return static_cast<AxisSet>(random.between(0, kAllAxes)); }

void add_bias(Case& spec, Random& random) {
  spec.bias = Bias{.axes = kColumns | draw_axes(random),
                   .f32 = random.chance(0.5),
                   .gradient = random.pick({BiasGradient::as_bias, BiasGradient::f32})};
}

void add_ranges(Case& spec, Random& random) {
  spec.ranges = KeyRanges{.axes = draw_axes(random), .count = random.pick({1, 2, 3, ANYATTN_MAX_KEY_RANGES})};
}

void add_block_mask(Case& spec, Random& random) {
  spec.block_mask = BlockMask{.axes = kColumns | draw_axes(random), .patterns = random.pick({0, 1, 5, 5})};
}

void add_relative_bias(Case& spec, Random& random) {
  spec.relative = RelativeBias{.radius = random.pick({1, 20, 128, 700}), .gradient = random.chance(0.8)};
}

void add_dropout(Case& spec, Random& random) {
  spec.options.dropout = random.pick({0.1, 0.5});
  spec.options.seed = random.bits();
}

void add_device_seed(Case& spec, Random& random) {
  add_dropout(spec, random);
  spec.device_seed = true;
}

void add_wide_heads(Case& spec, Random& random) {
  const bool same = spec.sizes.value_dim == spec.sizes.head_dim;
  spec.sizes.head_dim = random.pick({264, 320, 512});
  if (same) spec.sizes.value_dim = spec.sizes.head_dim;
  spec.sizes.q_len = std::min(spec.sizes.q_len, 40);
}

void make_varlen(Case& spec, Random& random, bool keys_too) {
  const std::vector<int32_t> queries = per_sequence(spec, random, spec.sizes.q_len / 4, spec.sizes.q_len);
  const std::vector<int32_t> keys = per_sequence(spec, random, spec.sizes.kv_len / 4, spec.sizes.kv_len);
  if (!keys_too) spec.lengths.kv_lengths = keys;
  spec = varlen(spec, queries, keys_too ? keys : std::vector<int32_t>());
}

Scaling draw_scaling(Random& random) {
  return random.pick({Scaling::none, Scaling::numbers, Scaling::per_head, Scaling::per_sequence});
}

void add_formats(Case& spec, Random& random) {
  const auto draw = [&](int dim) {
    return dim % kBlockElements == 0 ? random.pick<Encoding>({DType::e4m3, Format::q8_0, Format::q4_0}) : DType::e4m3;
  };
  const Encoding k = draw(spec.sizes.head_dim);
  const Encoding v = spec.sizes.value_dim == spec.sizes.head_dim && random.chance(0.6) ? k : draw(spec.sizes.value_dim);
  spec = quantised(spec, k, v, draw_scaling(random));
}

void add_top_k(Case& spec, Random& random) {
  spec.top_k = TopK{.count = random.pick({7, 32, 100}), .per_head = random.chance(0.5)};
}

constexpr std::array kOptions = std::to_array<Option>({
    {"grouped", [](Case& spec, Random& random) { spec.sizes.heads *= random.between(2, 3); }},
    {"value_dim", [](Case& spec, Random& random) { spec.sizes.value_dim = random.pick({24, 48, 96}); }},
    {"wide", add_wide_heads},
    {"bshd", [](Case& spec, Random&) { spec.options.layout = Layout::bshd; }},
    {"strided", [](Case& spec, Random& random) { spec.storage.padding = random.pick({1, 8}); }},
    {"causal", [](Case& spec, Random&) { spec.options.causal = true; }},
    {"window",
     [](Case& spec, Random& random) { spec.options.window = {random.between(1, 70), random.between(0, 30)}; }},
    {"q_offsets", add_offsets},
    {"lengths", add_lengths},
    {"kv_starts", add_starts},
    {"scale", [](Case& spec, Random& random) { spec.options.scale = random.pick({-0.07, 0.05, 0.2}); }},
    {"mask", [](Case& spec, Random& random) { spec.mask = Mask{kColumns | draw_axes(random)}; }},
    {"ranges", add_ranges},
    {"block_mask", add_block_mask},
    {"bias", add_bias},
    {"relative", add_relative_bias},
    {"softcap", [](Case& spec, Random&) { spec.options.softcap = spec.planted ? 12 : 1.5; }},
    {"alibi", [](Case& spec, Random& random) { spec.alibi = random.pick({kHeads, kBatch | kHeads}); }},
    {"sinks", [](Case& spec, Random&) { spec.sinks = true; }},
    {"dropout", add_dropout},
    {"device_seed", add_device_seed},
    {"f32_q", [](Case& spec, Random&) { spec.f32_q = true; }},
    {"f32_out", [](Case& spec, Random&) { spec.f32_out = true; }},
    {"d_lse", [](Case& spec, Random&) { spec.d_lse = true; }},
    {"deterministic", [](Case& spec, Random&) { spec.options.deterministic = true; }},
    {"invariant", [](Case& spec, Random&) { spec.options.batch_invariant = spec.forward_only = true; }},
    {"quantised", add_formats},
    {"fp8", [](Case& spec, Random& random) { spec = fp8(spec, draw_scaling(random)); }},
    {"top_k", add_top_k},
    {"packed", [](Case& spec, Random& random) { make_varlen(spec, random, true); }},
    {"packed_q", [](Case& spec, Random& random) { make_varlen(spec, random, false); }},
    {"paged", [](Case& spec, Random& random) { spec = paged(spec, {.size = random.pick({1, 5, 16, 64})}); }},
});

}  // namespace

std::span<const Option> all_options() { return kOptions; }

bool is_forward_only(const Option& option) {
  constexpr auto kNames =
      std::to_array<std::string_view>({"f32_q", "f32_out", "invariant", "quantised", "fp8", "top_k", "paged"});
  return std::ranges::count(kNames, option.name) > 0;
}

bool is_backward_only(const Option& option) { return option.name == "d_lse" || option.name == "deterministic"; }

// Varlen batches refuse a mask, a block mask and a bias, and varlen keys have no pages. Cases call them packed.
bool can_combine(const Option& first, const Option& second) {
  if (is_backward_only(first) && is_forward_only(second)) return false;
  if (is_forward_only(first) && is_backward_only(second)) return false;
  if (second.name == "fp8") return first.name != "f32_q" && first.name != "quantised";
  if (second.name.starts_with("packed"))
    return !first.name.ends_with("mask") && first.name != "bias" && first.name != "packed";
  return first.name != "packed" || second.name != "paged";
}

std::vector<Option> draw_options(Random& random) {
  std::vector<Option> options;
  for (const Option& option : kOptions) {
    const bool fits = std::ranges::all_of(options, [&](const Option& other) { return can_combine(other, option); });
    const bool costly = option.name == "wide" || is_forward_only(option);
    // Each of these takes a call off the plain kernels, which must keep their share.
    const bool rarer = option.name == "ranges" || option.name == "block_mask" || option.name == "relative";
    const double chance = rarer ? 0.15 : 0.3;
    if (random.chance(costly ? 0.06 : chance) && fits) options.push_back(option);
  }
  return options;
}

Case combined(const std::string& name, const Sizes& sizes, const std::vector<Option>& options) {
  Case spec{.name = name, .sizes = sizes};
  Random random(spec.data_seed());
  spec.planted = random.chance(0.5);
  for (const Option& option : options) option.apply(spec, random);
  return spec;
}

}  // namespace anyattn::testkit
