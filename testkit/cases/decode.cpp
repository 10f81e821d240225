// These cases run a few queries against a cache, where kernels use packed GQA, and split-KV with its merge.
#include <fmt/format.h>

#include <tuple>

#include "testkit/cases/list.hpp"
#include "testkit/random.hpp"

namespace anyattn::testkit {
namespace {

Case cached(const std::string& name, const Sizes& sizes, std::vector<int32_t> kv_lengths) {
  return {.name = "decode/" + name,
          .sizes = sizes,
          .options = {.causal = true, .threads = kSplittingThreads},
          .lengths = {.kv_lengths = std::move(kv_lengths)},
          .planted = true,
          .forward_only = true};
}

void add_shapes(CaseList& list) {
  for (const int q_len : {1, 2, 3, 4, 7, 8, 9, 15, 16}) {
    list.add_in_each_width(cached(fmt::format("q{}", q_len), {2, 8, q_len, 600, 64, 2}, {577, q_len}));
  }
  for (const auto& [group, q_len] : {std::pair{1, 1},
                                     {2, 16},
                                     {3, 1},
                                     {5, 3},
                                     {7, 1},
                                     {8, 1},
                                     {12, 2},
                                     {16, 1},
                                     {17, 1},
                                     {32, 3},
                                     {64, 1},
                                     {71, 1},
                                     {128, 1},
                                     {128, 2}}) {
    list.add_in_each_width(cached(fmt::format("group-{}-q{}", group, q_len), {1, 2 * group, q_len, 300, 64, 2}, {290}));
  }
  for (const auto& [dim, value_dim] : {std::pair{1, 1},
                                       {20, 20},
                                       {32, 32},
                                       {64, 64},
                                       {72, 72},
                                       {96, 96},
                                       {128, 128},
                                       {192, 128},
                                       {64, 160},
                                       {256, 256},
                                       {512, 512}}) {
    list.add_in_each_dtype(cached(fmt::format("d{}-{}", dim, value_dim), {1, 4, 1, 700, dim, 1, value_dim}, {}));
  }
  Case blocks = cached("blocks", {2, 8, 2, 700, 64, 2}, {700, 131});
  blocks.every_block_size = true;
  list.add_in_each_width(blocks);
}

void add_mla(CaseList& list) {
  for (const auto& [heads, q_len] : {std::pair{16, 1}, {128, 2}})
    list.add_in_each_width(latent(cached(fmt::format("latent-{}", heads), {2, heads, q_len, 520}, {513, 40})));
  for (const auto& [heads, q_len, page_size, v_is_a_view] : {std::tuple{16, 1, 64, true},
                                                             {16, 2, 1, true},
                                                             {16, 3, 64, false},
                                                             {16, 4, 16, true},
                                                             {40, 2, 64, true},
                                                             {128, 1, 64, true},
                                                             {128, 1, 1, false},
                                                             {128, 3, 1, true},
                                                             {128, 4, 64, true}}) {
    const std::string name =
        fmt::format("latent-{}-q{}-page-{}{}", heads, q_len, page_size, v_is_a_view ? "" : "-own-v");
    Case spec = latent(cached(name, {3, heads, q_len, 320}, {257, 0, 64}), v_is_a_view);
    spec.options.layout = Layout::bshd;
    list.add_in_16_bits(paged(spec, {.size = page_size}));
  }
  list.add_in_16_bits(paged(latent(cached("latent-long", {2, 16, 1, 2112}, {2100, 130})), {.size = 64}));
  list.add_in_16_bits(latent(cached("latent-own-v", {2, 16, 2, 200}, {200, 65}), false));
  list.add_in_16_bits(with_score_options(latent(cached("latent", {2, 16, 2, 200}, {200, 65}))));
  list.add_in_16_bits(paged(
      varlen(latent(cached("latent-packed", {0, 16, 0, 320}, {300, 9, 129, 64})), {1, 0, 4, 2}, {}), {.size = 64}));
}

void add_lengths(CaseList& list) {
  std::vector<int32_t> edges{0, 1, 2};
  for (const int edge : {16, 32, 64, 128, 256}) edges.insert(edges.end(), {edge - 1, edge, edge + 1});
  list.add_in_each_dtype(cached("edges", {static_cast<int>(edges.size()), 4, 1, 260, 32, 1}, edges));
  list.add_in_each_dtype(cached("long", {1, 4, 1, 9000, 128, 1}, {}));
  list.add_in_each_width(cached("nearly-empty", {1, 4, 2, 9000, 16, 1}, {3}));

  Case window = cached("long-window", {2, 4, 4, 9000, 16, 1}, {9000, 4100});
  window.options.window.left = 1500;
  list.add_in_each_width(window);

  const Case uneven = cached("uneven", {7, 4, 1, 6000, 16, 2}, {40, 0, 6000, 1, 300, 2049, 64});
  list.add_in_each_width(uneven);
  Case uneven_pages = paged(varlen(uneven, {1, 1, 3, 1, 0, 16, 1}, {}), {});
  uneven_pages.name += "-paged";
  uneven_pages.options.max_seqlen_q = 16;
  list.add_in_each_width(uneven_pages);

  // Hints only help to choose a kernel and its splits, so wrong ones change nothing.
  Case understated = varlen(cached("understated", {0, 4, 0, 2000, 32, 2}, {2000, 900, 30}), {1, 70, 17}, {});
  understated.options.max_seqlen_q = understated.options.max_seqlen_k = 1;
  list.add_in_each_width(understated);

  Random random(2);
  std::vector<int32_t> ragged(300);
  for (int32_t& length : ragged) length = random.between(0, 70);
  list.add_in_each_width(cached("crowd", {300, 4, 1, 70, 16, 2}, ragged));
}

void add_splits(CaseList& list) {
  const auto split = [](const char* name) {
    Case spec = cached(name, {2, 4, 2, 3000, 32, 1}, {3000, 0});
    spec.planted = false;
    return spec;
  };
  // The sink is most of each row, so it shows if every split counts it, or none.
  Case sinks = split("sinks-once");
  sinks.sinks = true;
  sinks.edit = constant(&Inputs::sinks, 9);
  list.add_in_each_dtype(sinks);

  // Each split counts in proportion to its keys here, which an lse that large no longer tells. Rising values show it.
  for (const auto& [dtype, lowest, tolerance] :
       {std::tuple{DType::f32, std::numeric_limits<float>::lowest(), 1e-4}, {DType::bf16, -0x1.fep127F, 0.02}}) {
    Case spec = split("lowest-bias");
    spec.dtype = dtype;
    spec.lengths.kv_lengths = {2051, 2900};
    spec.bias = Bias{.value_at = [value = lowest](const Index& pair) { return pair[2] == 0 ? value : 0; }};
    spec.edit = [](Inputs& inputs) {
      inputs.v.generate([](const Index& at) { return at[2] >= 2048 ? 4 : at[2] % 2; });
    };
    spec.out_tolerance = tolerance;
    list.add(spec);
  }

  Case hidden = split("hidden-splits");
  hidden.mask = Mask{.shows = [](const Index& pair) { return pair[3] / 700 == pair[1] + 2 * pair[2]; }};
  list.add_in_each_width(hidden);

  Case far_apart = split("far-apart-splits");
  far_apart.bias = Bias{.value_at = [](const Index& pair) { return pair[3] / 1000 == pair[1] ? 300.0F : -300.0F; }};
  list.add_in_each_width(far_apart);

  for (const auto& [name, operand, at] :
       {std::tuple{"nan-query", &Inputs::q, Index{0, 1, 1, 5}}, {"nan-key", &Inputs::k, Index{0, 0, 1700, 5}}}) {
    Case spec = split(name);
    spec.edit = [array = operand, index = at](Inputs& inputs) {
      (inputs.*array)[index] = std::numeric_limits<float>::quiet_NaN();
    };
    list.add_in_each_width(spec);
  }
  list.add_in_each_dtype(with_score_options(split("all")));
  Case no_lse = split("no-lse");
  no_lse.lse = false;
  list.add_in_each_width(no_lse);
}

}  // namespace

void add_decode_cases(CaseList& list) {
  add_shapes(list);
  add_mla(list);
  add_lengths(list);
  add_splits(list);
}

}  // namespace anyattn::testkit
