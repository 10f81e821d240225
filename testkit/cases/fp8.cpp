// In these cases q, k and v are all e4m3, which permits FP8 products.
#include <fmt/format.h>

#include <cmath>

#include "testkit/cases/list.hpp"

namespace anyattn::testkit {
namespace {

Case planted(const std::string& name, const Sizes& sizes, Scaling scaling = Scaling::numbers) {
  return fp8({.name = "fp8/" + name, .sizes = sizes, .options = {.causal = true}, .planted = true}, scaling);
}

void add_sizes(CaseList& list) {
  for (const int dim : {64, 128, 256}) {
    for (const int length : {127, 128, 129, 385})
      list.add(planted(fmt::format("causal-{}-d{}", length, dim), {1, 2, length, length, dim}));
    Case plain = planted(fmt::format("plain-d{}", dim), {2, 2, 140, 300, dim});
    plain.options.causal = plain.planted = false;
    list.add(plain);
    Case grouped = planted(fmt::format("grouped-d{}", dim), {2, 6, 70, 260, dim, 2}, Scaling::per_sequence);
    grouped.options.layout = Layout::bshd;
    grouped.lengths = {.q_lengths = {70, 33}, .kv_lengths = {257, 127}};
    list.add(grouped);
    list.add(varlen(planted(fmt::format("packed-d{}", dim), {0, 2, 0, 0, dim, 1}, Scaling::per_sequence),
                    {129, 1, 0, 70}, {129, 255, 3, 200}));
    list.add(planted(fmt::format("decode-d{}", dim), {2, 8, 1, 700, dim, 2}, Scaling::per_head));
  }
  for (const auto& [dim, value_dim] : {std::pair{33, 33}, {80, 80}, {192, 128}})
    list.add(planted(fmt::format("d{}", dim), {1, 2, 140, 200, dim, 1, value_dim}));
  list.add(latent(planted("latent", {2, 16, 2, 200})));
}

void add_variants(CaseList& list) {
  const auto add = [&](const std::string& name, Scaling scaling, const std::function<void(Case&)>& change) {
    Case spec = planted(name, {2, 2, 140, 400, 128}, scaling);
    spec.lengths.kv_lengths = {385, 140};
    change(spec);
    list.add(spec);
  };
  for (const int size : {1, 16, 128})
    add(fmt::format("page-{}", size), Scaling::per_head, [=](Case& spec) { spec = paged(spec, {.size = size}); });
  add("unscaled", Scaling::none, [](Case&) {});
  add("signed-scales", Scaling::per_sequence, [](Case& spec) { spec.edit = sign_scales; });
  add("softcap", Scaling::per_sequence, [](Case& spec) { spec.options.softcap = 8; });
  add("window", Scaling::numbers, [](Case& spec) { spec.options.window.left = 130; });
  add("left-padding", Scaling::numbers, [](Case& spec) { spec.lengths.kv_starts = {141, 5}; });
  add("sinks", Scaling::numbers, [](Case& spec) { spec.sinks = true; });
  add("all", Scaling::per_head, [](Case& spec) { spec = with_score_options(spec); });
  add("f32-out", Scaling::numbers, [](Case& spec) { spec.f32_out = true; });
  add("no-lse", Scaling::numbers, [](Case& spec) { spec.lse = false; });
  add("misaligned", Scaling::numbers, [](Case& spec) { spec.storage = {.padding = 1, .shift = 1}; });
  add("blocks", Scaling::numbers, [](Case& spec) { spec.every_block_size = true; });
  add("steep", Scaling::numbers, [](Case& spec) {
    spec.options.scale = 1;
    spec.planted = false;
  });
  // Every score of two rows in three is negative.
  add("negative-scores", Scaling::numbers, [](Case& spec) {
    spec.planted = false;
    spec.edit = [dim = spec.sizes.head_dim](Inputs& inputs) {
      for (float& value : inputs.k.values()) value = std::abs(value);
      for (int index = 0; float& value : inputs.q.values()) value = index++ / dim % 3 == 0 ? value : -std::abs(value);
    };
  });
}

// A sum in one level that truncates to 14 bits loses a good part of these terms, which are all positive. The weights
// vary, so their roundings cancel, and out must be nearer than the allowance asks.
void add_long_sum(CaseList& list) {
  const auto level = [](Inputs& inputs) {
    for (float& value : inputs.q.values()) value /= 2;
    for (float& value : inputs.v.values()) value = 1 + value / 4;
  };
  list.add(fp8({.name = "fp8/long-sum",
                .sizes = {1, 1, 128, 12288},
                .edit = level,
                .out_tolerance = 0.03,
                .sample = {.rows = 16}}));
}

}  // namespace

void add_fp8_cases(CaseList& list) {
  add_sizes(list);
  add_variants(list);
  add_long_sum(list);
}

}  // namespace anyattn::testkit
