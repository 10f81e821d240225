// These cases read paged caches, and caches with unused keys.
#include <fmt/format.h>

#include <tuple>

#include "testkit/cases/list.hpp"

namespace anyattn::testkit {
namespace {

constexpr Sizes kGqaSizes{.batch = 3, .heads = 4, .q_len = 70, .kv_len = 300, .kv_heads = 2};

Case in_a_cache(std::string name, const Sizes& sizes = kGqaSizes) {
  return {.name = "paged/" + std::move(name),
          .sizes = sizes,
          .options = {.causal = true},
          .lengths = {.kv_lengths = {sizes.kv_len, 129, 77}},
          .planted = true};
}

void add_page_sizes(CaseList& list) {
  for (const int size : {1, 3, 4, 16, 64, 128, 256}) {
    for (const auto& [q_len, dim, layout] : {std::tuple{1, 128, Layout::bshd}, {70, 64, Layout::bhsd}}) {
      Case spec = in_a_cache(fmt::format("size-{}-q{}", size, q_len));
      spec.sizes.q_len = q_len;
      spec.sizes.head_dim = spec.sizes.value_dim = dim;
      spec.options.layout = layout;
      list.add_in_each_width(paged(spec, {.size = size}));
    }
    // This one call holds prefill, a later chunk, decode and an idle request.
    Case mixed = varlen(in_a_cache(fmt::format("size-{}-packed", size)), {140, 1, 33, 0, 2}, {});
    mixed.sizes.heads = 2;
    mixed.sizes.kv_heads = 1;
    mixed.sizes.head_dim = mixed.sizes.value_dim = 128;
    mixed.options.layout = Layout::bshd;
    mixed.lengths.kv_lengths = {140, 300, 257, 50, 13};
    list.add_in_each_width(paged(mixed, {.size = size}));
  }
}

// Each of these has several tiles of queries, whose tiles of keys straddle pages.
void add_prefills(CaseList& list) {
  for (const int size : {1, 3, 8, 24}) {
    for (const int dim : {64, 128, 256}) {
      Case spec = in_a_cache(fmt::format("prefill-size-{}-d{}", size, dim), {2, 2, 200, 410, dim, 1});
      spec.lengths.kv_lengths = {410, 200};
      spec.options.causal = dim != 64 || size > 3;
      spec.options.layout = size == 3 || size == 8 ? Layout::bshd : Layout::bhsd;
      list.add_in_16_bits(paged(spec, {.size = size}));
    }
  }
}

void add_paged_head_dims(CaseList& list) {
  for (const auto& [dim, value_dim] :
       {std::pair{5, 5}, {32, 32}, {64, 64}, {80, 80}, {128, 128}, {192, 128}, {256, 256}, {576, 512}}) {
    for (const int q_len : {2, 40}) {
      Case spec = in_a_cache(fmt::format("d{}-q{}", dim, q_len), {3, 2, q_len, 150, dim, 1, value_dim});
      if (dim == 576) spec.storage_of["v"].alias = "k";
      list.add_in_each_dtype(paged(spec, {}));
    }
  }
}

void add_tables(CaseList& list) {
  for (const int q_len : {1, 70}) {
    const auto add = [&](const char* name, const Paging& paging, const std::function<void(Case&)>& change = {}) {
      Case spec = in_a_cache(fmt::format("{}-q{}", name, q_len));
      spec.sizes.q_len = q_len;
      if (change) change(spec);
      list.add_in_each_width(paged(spec, paging));
    };
    add("shared", {.shared = 6});
    add("no-lengths", {.size = 20}, [](Case& spec) { spec.lengths = {}; });
    add("window", {}, [](Case& spec) { spec.options.window.left = 37; });
    add("all", {.size = 4}, [](Case& spec) { spec = with_score_options(spec); });
    add("misaligned", {}, [](Case& spec) { spec.storage = {.padding = 1, .shift = 1}; });
    add("transposed", {}, [](Case& spec) { spec.storage.transposed = true; });
    add("negative", {}, [](Case& spec) { spec.storage.negative = kBatch | kHeads | kRows; });
    add("spare-rows", {}, [](Case& spec) { spec.storage_of["v"].spare_rows = 3; });
    add("strided-table", {}, [](Case& spec) { spec.storage_of["page_table"] = {.step = 3, .padding = 1}; });
  }
  list.add_in_each_dtype(
      paged({.name = "paged/nan-past-length", .sizes = {1, 2, 1, 32}, .lengths = {.kv_lengths = {13}}}, {.size = 4}));
  list.add_in_each_width(paged({.name = "paged/empty-table", .sizes = {2, 2, 3, 0}, .sinks = true}, {}));
  list.add_in_each_width(paged({.name = "paged/no-batch", .sizes = {0, 2, 3, 32}}, {}));
  Case blocks = paged(in_a_cache("blocks"), {.size = 24});
  blocks.every_block_size = true;
  list.add_in_each_width(blocks);
}

// Plain, general, deterministic and paged calls each load their keys in a way of their own.
void add_on_each_path(CaseList& list, Case spec) {
  list.add_in_each_width(spec);
  list.add_in_each_width(with_score_options(spec));
  Case deterministic = spec;
  deterministic.name += "-deterministic";
  deterministic.options.deterministic = true;
  list.add_in_each_width(deterministic);
  spec.name += "-paged";
  list.add_in_each_dtype(paged(spec, {}));
}

// The keys that the window hides from a whole sequence hold NaN, and their table entries anything, as in every case.
void add_freed_keys(CaseList& list) {
  for (const auto& [q_len, left, dim] : {std::tuple{1, 511, 128}, {40, 511, 64}, {40, 21, 128}, {200, 99, 256}}) {
    const Case spec{.name = fmt::format("freed/q{}-left-{}", q_len, left),
                    .sizes = {2, 2, q_len, 640, dim, 1},
                    .options = {.causal = true, .window = {.left = left}},
                    .lengths = {.kv_lengths = {637, 600}},
                    .planted = true};
    add_on_each_path(list, spec);
  }
  const Case early{.name = "freed/right-of-the-window",
                   .sizes = {2, 2, 40, 320},
                   .options = {.window = {30, 9}},
                   .lengths = {.q_offsets = {100, 3}}};
  list.add_in_each_width(early);
  Case early_pages = paged(early, {});
  early_pages.name += "-paged";
  list.add_in_each_width(early_pages);
}

// The padding holds NaN and its table entries anything. It ends inside a tile, at a tile's edge, or with the keys.
void add_left_padding(CaseList& list) {
  for (const auto& [q_len, dim, causal] :
       {std::tuple{1, 128, true}, {40, 64, false}, {300, 128, true}, {70, 256, false}}) {
    const Case spec{.name = fmt::format("left-padding/q{}", q_len),
                    .sizes = {4, 2, q_len, 320, dim, 1},
                    .options = {.causal = causal},
                    .lengths = {.kv_lengths = {317, 300, 77, 320}, .kv_starts = {141, 256, 77, 0}},
                    .planted = true};
    add_on_each_path(list, spec);
  }
  list.add_in_each_width({.name = "left-padding/split-kv",
                          .sizes = {2, 4, 1, 3000, 32, 1},
                          .lengths = {.kv_starts = {1001, 2999}},
                          .planted = true});
  list.add_in_each_width({.name = "left-padding/past-the-window",
                          .sizes = {2, 2, 40, 200},
                          .options = {.window = {30, 9}, .q_offset = 20},
                          .lengths = {.kv_starts = {69, 68}}});
}

// These caches are far larger than q, so a back end may not copy them into a shape that suits it.
void add_odd_caches(CaseList& list) {
  for (const int q_len : {1, 20}) {
    const auto add = [&](const char* name, int dim, const Storage& storage) {
      Case spec = in_a_cache("", {3, 2, q_len, 300, dim, 1});
      spec.name = fmt::format("odd-cache/{}-q{}", name, q_len);
      spec.storage_of = {{"k", storage}, {"v", storage}};
      list.add_in_each_width(spec);
      spec.name += "-paged";
      spec.options.window.left = 100;
      list.add_in_each_width(paged(spec, {}));
    };
    add("d100", 100, {});
    add("d59", 59, {});
    add("d330", 330, {});
    add("misaligned", 64, {.shift = 1});
    add("transposed", 64, {.transposed = true, .negative = kRows});
  }
}

}  // namespace

void add_paging_cases(CaseList& list) {
  add_page_sizes(list);
  add_prefills(list);
  add_paged_head_dims(list);
  add_tables(list);
  add_freed_keys(list);
  add_left_padding(list);
  add_odd_caches(list);
}

}  // namespace anyattn::testkit
