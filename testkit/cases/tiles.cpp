// These cases have lengths and head dims around the sizes at which kernels change tile or instance.
#include <fmt/format.h>

#include <tuple>
#include <utility>

#include "testkit/cases/list.hpp"
#include "testkit/cases/tile_masks.hpp"
#include "testkit/random.hpp"

namespace anyattn::testkit {
namespace {

constexpr std::array kTileSizes = {16, 32, 64, 80, 96, 128, 176, 192, 256};

Sizes gqa_sizes(int q_len, int kv_len, int head_dim, int value_dim) {
  return {.heads = 2, .q_len = q_len, .kv_len = kv_len, .head_dim = head_dim, .kv_heads = 1, .value_dim = value_dim};
}

void add_edges(CaseList& list, int length, int head_dim) {
  const auto name = [&](const char* kind) { return fmt::format("tile/{}-{}-d{}", kind, length, head_dim); };
  const Sizes square{1, 1, length, length, head_dim};
  list.add_in_each_width({.name = name("full"), .sizes = square, .planted = true});
  list.add_in_each_width({.name = name("causal"), .sizes = square, .options = {.causal = true}, .planted = true});
  // The length is that of the window, of the offset, and of what is used in longer tensors.
  list.add_in_each_width({.name = name("window"),
                          .sizes = {1, 1, 70, length + 70, head_dim},
                          .options = {.window = {.left = length - 1, .right = length % 3}},
                          .planted = true});
  if (head_dim != 64) return;
  list.add_in_each_width({.name = name("lengths"),
                          .sizes = {2, 1, length + 20, length + 20, head_dim},
                          .lengths = {.q_lengths = {length, 9}, .kv_lengths = {11, length}},
                          .planted = true});
}

// Adds the sizes plain, causal, and with the options that need a general kernel.
void add_dims(CaseList& list, const Sizes& sizes, void (CaseList::*add)(Case)) {
  const std::string name = fmt::format("dims/d{}-v{}", sizes.head_dim, sizes.value_dim);
  (list.*add)({.name = name + "-plain", .sizes = sizes});
  (list.*add)({.name = name + "-causal", .sizes = sizes, .options = {.causal = true}, .planted = true});
  (list.*add)(with_score_options({.name = name, .sizes = sizes}));
}

void add_head_dims(CaseList& list) {
  for (const int dim : {32, 64, 128, 256}) add_dims(list, gqa_sizes(390, 417, dim, dim), &CaseList::add_in_each_dtype);
  add_dims(list, gqa_sizes(135, 150, 512, 512), &CaseList::add_in_each_dtype);
  add_dims(list, gqa_sizes(135, 150, 576, 512), &CaseList::add_in_each_dtype);
  for (const int dim : {1, 7, 8, 16, 33, 40, 59, 65, 72, 80, 96, 129, 160, 192, 255, 257, 320}) {
    add_dims(list, gqa_sizes(70, 135, dim, dim), &CaseList::add_in_each_width);
  }
  for (const auto& [dim, value_dim] :
       {std::pair{192, 128}, {64, 128}, {128, 64}, {32, 256}, {256, 32}, {40, 1}, {3, 72}, {8, 512}, {576, 64}}) {
    add_dims(list, gqa_sizes(70, 135, dim, value_dim), &CaseList::add_in_each_width);
  }
}

void add_block_sizes(CaseList& list) {
  for (const int dim : {32, 64, 96, 128, 256}) {
    const Case window{.name = fmt::format("blocks/window-d{}", dim),
                      .sizes = {1, 1, 257, 287, dim},
                      .options = {.window = {.left = 129, .right = 17}},
                      .planted = true,
                      .every_block_size = true};
    list.add_in_each_dtype(window);
    if (dim == 64) list.add_in_each_dtype(with_score_options(window));
  }
  // Small calls take short tiles, so only these bring masks, packed GQA and quantised keys to the tall ones.
  for (const int dim : {64, 128}) {
    const auto named = [&](const char* name) {
      return Case{.name = fmt::format("blocks/{}-d{}", name, dim),
                  .sizes = {1, 3, 150, 330, dim, 1},
                  .options = {.causal = true},
                  .every_block_size = true};
    };
    Case masked = named("documents");
    masked.ranges = documents({70, 135, 290}, 180);
    list.add_in_each_dtype(masked);
    for (const DType dtype : {DType::f16, DType::bf16}) {
      Case cached = named("quantised");
      cached.dtype = dtype;
      list.add(quantised(cached, Format::q8_0, Format::q4_0));
    }
  }
  list.add_in_each_width({.name = "blocks/causal-lengths",
                          .sizes = {.batch = 2, .heads = 2, .q_len = 200, .kv_heads = 1},
                          .options = {.causal = true},
                          .lengths = {.q_lengths = {193, 63}, .kv_lengths = {129, 191}},
                          .planted = true,
                          .every_block_size = true});
}

// Adds few queries over many keys, where kernels use packed GQA and split-KV, and also the reverse.
void add_lopsided(CaseList& list) {
  for (const auto& [q_len, heads, dim] : {std::tuple{1, 8, 128}, {2, 3, 64}, {5, 4, 64}, {17, 1, 256}}) {
    const Case spec{
        .name = fmt::format("lopsided/q{}", q_len),
        .sizes = {.batch = 2, .heads = heads, .q_len = q_len, .kv_len = 2100, .head_dim = dim, .kv_heads = 1},
        .options = {.causal = true},
        .lengths = {.kv_lengths = {2049, 300}},
        .planted = true};
    list.add_in_each_width(spec);
    if (dim == 64) list.add_in_each_width(with_score_options(spec));
  }
  list.add_in_each_width({.name = "lopsided/k3", .sizes = {1, 2, 2100, 3}});
  // On a small device, backward adds these tiles of keys to dq in several rounds.
  const Case rounds{.name = "lopsided/rounds",
                    .sizes = {.batch = 2, .heads = 8, .q_len = 150, .kv_len = 1600, .head_dim = 8, .kv_heads = 1},
                    .lengths = {.q_lengths = {150, 70}, .kv_lengths = {1590, 700}}};
  list.add_in_each_width(rounds);
}

// These have several times more tiles than a GPU has multiprocessors, so that each block of a persistent kernel takes
// many.
void add_crowds(CaseList& list) {
  Random random(1);
  std::vector<int32_t> ragged(150);
  for (int32_t& length : ragged) length = random.chance(0.2) ? 0 : random.between(1, 140);
  const std::vector<int32_t> reversed(ragged.rbegin(), ragged.rend());
  const Options causal{.causal = true};
  list.add({.name = "crowd/plain", .sizes = {7, 23, 200}, .dtype = DType::bf16});
  list.add({.name = "crowd/causal", .sizes = {7, 23, 140, 140, 128}, .dtype = DType::f16, .options = causal});
  list.add({.name = "crowd/deterministic",
            .sizes = {.batch = 9, .heads = 20, .q_len = 140, .head_dim = 32, .kv_heads = 10},
            .dtype = DType::bf16,
            .options = {.causal = true, .deterministic = true}});
  list.add({.name = "crowd/lengths",
            .sizes = {150, 2, 140, 140, 16},
            .lengths = {.q_lengths = ragged, .kv_lengths = reversed}});
  list.add(
      varlen({.name = "crowd/packed", .sizes = {1, 3}, .dtype = DType::bf16, .options = causal}, ragged, reversed));
}

}  // namespace

void add_tile_cases(CaseList& list) {
  add_head_dims(list);
  add_crowds(list);
  for (const int size : kTileSizes) {
    for (const int length : {size - 1, size, size + 1}) {
      for (const int head_dim : {64, 128, 256}) add_edges(list, length, head_dim);
    }
  }
  add_block_sizes(list);
  add_lopsided(list);
}

}  // namespace anyattn::testkit
