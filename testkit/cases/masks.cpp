// These cases broadcast masks and biases in each way, and have patterns that hide whole tiles.
#include <fmt/format.h>

#include <utility>

#include "testkit/cases/tile_masks.hpp"

namespace anyattn::testkit {
namespace {

void add_broadcasts(CaseList& list) {
  for (AxisSet axes = 0; axes <= kAllAxes; ++axes) {
    // Rows of 136 keys are aligned for vector loads, and rows of 135 are not.
    const Sizes sizes{
        .batch = 2, .heads = 2, .q_len = 70, .kv_len = axes % 3 == 0 ? 135 : 136, .kv_heads = axes % 5 < 2 ? 1 : 2};
    const std::string name = fmt::format("broadcast/{}", axis_letters(axes));
    list.add_in_each_width({.name = name + "-mask", .sizes = sizes, .mask = Mask{axes}, .planted = true});
    list.add_in_each_width({.name = name + "-bias", .sizes = sizes, .bias = Bias{axes}});
    // With sinks, a bias that is the same for every key still has a gradient.
    list.add_in_each_width({.name = name + "-bias-causal",
                            .sizes = sizes,
                            .options = {.causal = true, .deterministic = true},
                            .lengths = {.q_lengths = {70, 33}, .kv_lengths = {100, 129}},
                            .mask = Mask{kAllAxes & ~axes},
                            .bias = Bias{.axes = axes, .f32 = axes % 2 == 0, .gradient = BiasGradient::f32},
                            .sinks = true});
  }
}

using Pattern = bool (*)(int64_t head, int64_t row, int64_t key);

int document_of(int64_t position) { return (position >= 130 ? 1 : 0) + (position >= 256 ? 1 : 0); }

void add_hidden_tiles(CaseList& list) {
  const std::initializer_list<std::pair<const char*, Pattern>> patterns = {
      {"documents", [](int64_t, int64_t row, int64_t key) { return document_of(row) == document_of(key); }},
      {"checkers", [](int64_t head, int64_t row, int64_t key) { return (head + row / 128 + key / 128) % 2 == 0; }},
      {"first-keys", [](int64_t head, int64_t, int64_t key) { return key < 64 + head; }},
      {"last-keys", [](int64_t head, int64_t, int64_t key) { return key >= 384 - head; }},
      {"last-rows", [](int64_t head, int64_t row, int64_t) { return row >= 256 - head; }},
      {"corners",
       [](int64_t head, int64_t row, int64_t key) { return (row + head) % 128 == 0 && (key + head) % 192 == 0; }},
      {"nothing", [](int64_t, int64_t, int64_t) { return false; }},
  };
  for (const auto& [name, pattern] : patterns) {
    const auto shows = [sees = pattern](const Index& pair) { return sees(pair[1], pair[2], pair[3]); };
    const auto bias = [=](const Index& pair) { return shows(pair) ? static_cast<float>(pair[3] % 3) : -kInfinity; };
    const Sizes sizes{.heads = 2, .q_len = 300, .kv_len = 424, .kv_heads = 1};
    list.add_in_each_width(
        {.name = fmt::format("hidden/{}-mask", name), .sizes = sizes, .mask = Mask{.shows = shows}, .planted = true});
    list.add_in_each_width(
        {.name = fmt::format("hidden/{}-bias", name), .sizes = sizes, .bias = Bias{.value_at = bias}, .planted = true});
  }
  // A tile that the mask nearly fills still needs masking.
  list.add_in_each_width({.name = "hidden/one-key",
                          .sizes = {2, 1, 200, 400},
                          .mask = Mask{kBatch | kColumns, [](const Index& pair) { return pair[3] != 191 + pair[0]; }},
                          .planted = true});
}

// Each broadcast keeps the part of the documents that varies along its axes.
void add_lowered(CaseList& list) {
  const auto as_mask = [](Case& spec, const KeyRanges& ranges) {
    spec.mask = Mask{ranges.axes | kColumns, pairs_of(ranges)};
  };
  const auto as_bias = [](Case& spec, const KeyRanges& ranges) {
    const auto value_at = [shows = pairs_of(ranges)](const Index& pair) {
      return shows(pair) ? static_cast<float>(pair[3] % 3) : -kInfinity;
    };
    spec.bias = Bias{.axes = ranges.axes | kColumns, .value_at = value_at};
  };
  for (const auto& [name, give] :
       {std::pair<std::string, GiveMask>{"hidden/mask", as_mask}, {"hidden/bias", as_bias}}) {
    for (const AxisSet axes : {0U, kBatch, kHeads, kRows, kBatch | kRows}) {
      Case spec{.name = fmt::format("{}-{:.3}", name, axis_letters(axes)),
                .sizes = {.batch = 2, .heads = 2, .q_len = 200, .kv_len = 270, .kv_heads = 1},
                .options = {.causal = axes % 2 == 1},
                .planted = true};
      give(spec, documents({135, 150}, 0, axes));
      list.add_in_each_width(spec);
    }
    add_long_masks(list, name + "-", give);
  }
  const auto some_rows = [](const Index& pair) { return pair[2] / 128 == pair[0]; };
  list.add_in_each_width(
      {.name = "hidden/mask-b1q1", .sizes = {2, 2, 270, 200}, .mask = Mask{kBatch | kRows, some_rows}});
}

// Adds the call that llama.cpp makes: f32 q and out over a 16-bit cache, causal only through a 16-bit bias.
void add_engine_call(CaseList& list) {
  for (const int q_len : {1, 70}) {
    const auto causal = [=](const Index& pair) { return pair[3] <= pair[2] + 200 - q_len ? 0 : -kInfinity; };
    list.add_in_each_width({.name = fmt::format("hidden/f32-over-cache-{}", q_len),
                            .sizes = {.heads = 4, .q_len = q_len, .kv_len = 512, .head_dim = 128, .kv_heads = 2},
                            .bias = Bias{kRows | kColumns, causal},
                            .lse = false,
                            .f32_q = true,
                            .f32_out = true,
                            .storage_of = {{"out", {.heads_swapped = true}}},
                            .planted = true});
  }
}

}  // namespace

void add_mask_cases(CaseList& list) {
  add_broadcasts(list);
  add_hidden_tiles(list);
  add_lowered(list);
  add_engine_call(list);
}

}  // namespace anyattn::testkit
