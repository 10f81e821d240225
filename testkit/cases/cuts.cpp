// These cases have the shapes for which a GPU cuts its work in another way, or has a loop of its own.
#include <fmt/format.h>

#include <array>
#include <tuple>
#include <utility>

#include "testkit/cases/list.hpp"

namespace anyattn::testkit {
namespace {

Case named(Case spec, const char* suffix) {
  spec.name += suffix;
  return spec;
}

// This is for a case that may be the only one to run its kernel.
void add_in_both_16_bits(CaseList& list, Case spec) {
  for (const DType dtype : {DType::f16, DType::bf16}) {
    spec.dtype = dtype;
    list.add(spec);
  }
}

// Adds the case as it is, with each modifier of the scores alone, and with them all.
void add_with_modifiers(CaseList& list, const Case& spec) {
  const auto add = [&](const char* suffix, const auto& change) {
    Case changed = named(spec, suffix);
    change(changed);
    list.add_in_each_width(changed);
  };
  list.add_in_each_width(spec);
  add("-padding",
      [](Case& each) { each.mask = Mask{kBatch | kColumns, [](const Index& at) { return at[3] % 300 < 290; }}; });
  add("-bias", [](Case& each) { each.bias = Bias{.axes = kHeads | kRows | kColumns}; });
  add("-alibi", [](Case& each) { each.alibi = kHeads; });
  add("-softcap", [](Case& each) { each.options.softcap = 9; });
  add("-dropout", [](Case& each) { each.options.dropout = 0.3; });
  list.add_in_each_width(with_score_options(spec));
}

// One long side and few heads leave a GPU idle unless it splits that side.
void add_splits(CaseList& list) {
  const Case keys{.name = "cuts/split-keys", .sizes = {1, 1, 40, 2400}, .planted = true};
  add_with_modifiers(list, keys);
  add_with_modifiers(list, {.name = "cuts/split-queries", .sizes = {1, 1, 1500, 72}});
  for (const auto& [dim, value_dim] : {std::pair{24, 24}, {128, 128}, {192, 128}, {256, 256}, {328, 328}}) {
    list.add_in_each_width({.name = fmt::format("cuts/split-keys-d{}", dim),
                            .sizes = {.batch = 2, .q_len = 33, .kv_len = 1500, .head_dim = dim, .value_dim = value_dim},
                            .options = {.causal = true},
                            .lengths = {.q_lengths = {33, 20}, .kv_lengths = {1499, 70}},
                            .sinks = true,
                            .planted = true});
  }
  list.add_in_each_width(varlen(named(keys, "-packed"), {40, 0, 19}, {2400, 5, 300}));
}

// The group may divide a tile, leave some of its rows spare, or exceed it.
void add_packed_gqa(CaseList& list) {
  for (const auto& [group, q_len, dim] : {std::tuple{4, 20, 128}, {7, 27, 64}, {3, 70, 80}, {200, 2, 64}}) {
    const Case spec{
        .name = fmt::format("cuts/group-{}", group),
        .sizes = {.batch = 2, .heads = group, .q_len = q_len, .kv_len = 200, .head_dim = dim, .kv_heads = 1},
        .options = {.causal = true},
        .lengths = {.q_lengths = {q_len, q_len / 2}},
        .sinks = true,
        .planted = true};
    list.add_in_each_width(spec);
    Case masked = named(spec, "-masked");
    masked.mask = Mask{.axes = kBatch | kRows | kColumns};
    masked.bias = Bias{.axes = kRows | kColumns};
    list.add_in_each_width(masked);
  }
  for (const int dim : {24, 64, 128, 200, 400}) {
    Case spec{.name = fmt::format("cuts/group-small-d{}", dim),
              .sizes = {.batch = 3, .heads = 14, .q_len = 5, .kv_len = 37, .head_dim = dim, .kv_heads = 2},
              .options = {.causal = true},
              .sinks = true,
              .planted = true,
              .forward_only = true,
              .every_block_size = true};
    list.add_in_each_width(varlen(named(spec, "-packed"), {5, 0, 1}, {37, 4, 20}));
    spec.mask = Mask{.axes = kBatch | kRows | kColumns};
    spec.bias = Bias{.axes = kRows | kColumns};
    list.add_in_each_width(spec);
  }
}

// One tile holds all the keys, so dq needs no sum, but some of its rows see no key.
void add_few_keys(CaseList& list) {
  for (const auto& [kv_len, dim] : {std::pair{9, 16}, {13, 64}, {16, 128}, {30, 64}, {49, 32}, {77, 32}, {128, 64}}) {
    list.add_in_each_width({.name = fmt::format("cuts/keys-{}-d{}", kv_len, dim),
                            .sizes = {3, 2, 2 * kv_len, kv_len, dim},
                            .options = {.causal = true},
                            .lengths = {.q_lengths = {2 * kv_len, kv_len + 1, 3}, .kv_lengths = {kv_len, 0, 5}},
                            .mask = Mask{.axes = kRows | kColumns},
                            .every_block_size = true});
  }
  list.add_in_each_width(
      {.name = "cuts/shared-bias", .sizes = {90, 2, 49, 49, 32}, .bias = Bias{.axes = kHeads | kRows | kColumns}});
  for (const int dim : {136, 264, 512}) {
    list.add_in_each_width(
        {.name = fmt::format("cuts/short-d{}", dim),
         .sizes = {.batch = 2, .heads = 3, .q_len = 37, .kv_len = 41, .head_dim = dim, .kv_heads = 1},
         .bias = Bias{.axes = kHeads | kRows | kColumns},
         .every_block_size = true});
  }
  // There are too few heads for the CPU's threads, so they divide the keys too.
  for (const DType dtype : {DType::f32, DType::bf16}) {
    list.add({.name = "cuts/shared-bias-few-heads",
              .sizes = {.batch = 5, .heads = 2, .q_len = 70, .kv_len = 250, .head_dim = 128, .kv_heads = 1},
              .dtype = dtype,
              .options = {.causal = true, .threads = 8},
              .lengths = {.kv_lengths = {250, 0, 70, 200, 129}},
              .bias = Bias{.axes = kHeads | kRows | kColumns}});
  }
  list.add_in_each_width({.name = "cuts/key-bias", .sizes = {20, 2, 150, 20}, .bias = Bias{.axes = kColumns}});
}

// A prompt at the start of a long cache sees few of its keys, and the others' gradients are zeros.
void add_unused_keys(CaseList& list) {
  const Case spec{.name = "cuts/unused-keys",
                  .sizes = {.batch = 2, .heads = 4, .q_len = 21, .kv_len = 333, .head_dim = 40, .kv_heads = 2},
                  .options = {.causal = true, .q_offset = 6}};
  add_with_modifiers(list, spec);
  const auto add = [&](const char* suffix, const Storage& storage, AxisSet bias_axes, int q_offset) {
    Case changed = named(spec, suffix);
    changed.storage = storage;
    changed.bias = Bias{.axes = bias_axes};
    changed.options.q_offset = q_offset;
    list.add_in_each_width(changed);
  };
  add("-shifted", {.heads_swapped = true, .shift = 1}, kAllAxes, 0);
  add("-transposed", {.transposed = true}, kColumns, 150);
  add("-reversed", {.step = 2, .negative = kAllAxes}, kRows, 0);
  add("-all", {}, kRows | kColumns, -30);
}

// ALiBi alone has kernels of its own. Far from the keys, it makes the lse of only the later rows coarse.
void add_lone_alibi(CaseList& list) {
  for (const int dim : {64, 128}) {
    const auto add = [&](const char* name, const Options& options, float slope) {
      list.add_in_16_bits({.name = fmt::format("cuts/alibi-{}-d{}", name, dim),
                           .sizes = {.batch = 11, .heads = 12, .q_len = 380, .kv_len = 640, .head_dim = dim},
                           .options = options,
                           .alibi = kHeads,
                           .sinks = true,
                           .edit = constant(&Inputs::alibi_slopes, slope),
                           .large = true,
                           .sample = {.groups = 2}});
    };
    add("causal", {.causal = true}, 0.02F);
    add("steep", {}, 5);
    add("negative", {}, -2);
    add("far", {.q_offset = 1500}, 1);
  }
}

// With enough heads, deterministic backward adds up dq in the order of the tiles of keys.
void add_ordered_sums(CaseList& list) {
  for (const int dim : {64, 128}) {
    const Case spec{.name = fmt::format("cuts/ordered-d{}", dim),
                    .sizes = {.batch = 4, .heads = 36, .q_len = 1100, .head_dim = dim, .kv_heads = 18},
                    .dtype = DType::bf16,
                    .options = {.deterministic = true},
                    .runs = 4,
                    .large = true,
                    .sample = {.groups = 3}};
    add_in_both_16_bits(list, spec);
    Case banded = named(spec, "-window");
    banded.options.window = {.left = 700, .right = 30};
    banded.lengths = {.q_lengths = {1100, 1000, 0, 777}, .kv_lengths = {1100, 513, 90, 1099}};
    list.add(banded);
    Case ragged = varlen(named(spec, "-packed"), {2000, 1, 1400}, {2100, 300, 1300});
    ragged.options.causal = true;
    list.add(ragged);
  }
  list.add({.name = "cuts/ordered-long",
            .sizes = {1, 8, 8200, 8200, 128},
            .dtype = DType::f16,
            .options = {.deterministic = true},
            .large = true,
            .sample = {.groups = 2, .rows = 64}});
}

// Many heads leave nothing to split, and then each head dim gets the kernel that is meant for it.
void add_crowds(CaseList& list) {
  const auto crowded = [](Case spec) {
    spec.large = true;
    spec.sample = {.groups = 2};
    return spec;
  };
  const auto add = [&](const Case& spec) { list.add_in_16_bits(crowded(spec)); };
  for (const auto& [length, dim] : {std::pair{128, 32}, {100, 64}, {750, 32}, {750, 40}, {750, 72}, {750, 96}})
    add_in_both_16_bits(
        list, crowded({.name = fmt::format("cuts/many-{}-d{}", length, dim), .sizes = {6, 22, length, length, dim}}));
  add_in_both_16_bits(list,
                      crowded({.name = "cuts/many-dropout", .sizes = {6, 22, 750, 750}, .options = {.dropout = 0.3}}));

  add_in_both_16_bits(list,
                      crowded({.name = "cuts/many-d192-v128",
                               .sizes = {.batch = 6, .heads = 22, .q_len = 750, .head_dim = 192, .value_dim = 128}}));
  add({.name = "cuts/few-queries-d256",
       .sizes = {.batch = 6, .heads = 11, .q_len = 59, .kv_len = 1100, .head_dim = 256}});

  // The scores leap by 7, 12, 30 and 200 within the band. Odd rows see nothing at first, and then only very low scores.
  const auto leaps = [](Inputs& inputs) {
    constexpr std::array kLevels{-300.0F, -300.0F, -293.0F, -293.0F, -281.0F, -251.0F, -251.0F, -51.0F, -300.0F};
    inputs.q.generate([&](const Index& at) { return at[3] == 0 ? 8 : inputs.q[at]; });
    inputs.k.generate([&](const Index& at) { return at[3] == 0 ? kLevels.at(at[2] / 130) : inputs.k[at]; });
  };
  for (const int dim : {64, 128}) {
    Case spec{.name = fmt::format("cuts/leaps-d{}", dim),
              .sizes = {6, 22, 380, 1150, dim},
              .options = {.scale = 0.125},
              .edit = leaps};
    add(spec);
    spec.mask = Mask{kRows | kColumns, [](const Index& at) { return at[2] % 2 == 0 || at[3] >= 128; }};
    add(named(spec, "-late"));
    spec.alibi = kHeads;
    add(named(spec, "-alibi"));
  }
}

}  // namespace

void add_cut_cases(CaseList& list) {
  add_splits(list);
  add_packed_gqa(list);
  add_few_keys(list);
  add_unused_keys(list);
  add_lone_alibi(list);
  add_ordered_sums(list);
  add_crowds(list);
  // Most of these tiles lie wholly inside the band, where a modifier may have a loop of its own.
  for (const int dim : {64, 128})
    add_with_modifiers(list, {.name = fmt::format("cuts/inner-tiles-d{}", dim),
                              .sizes = {.batch = 12, .heads = 12, .q_len = 136, .kv_len = 520, .head_dim = dim},
                              .large = true,
                              .sample = {.groups = 3}});
}

}  // namespace anyattn::testkit
