// In these cases a row sees only the keys that key_indices lists. The keys that no row lists hold NaN.
#include <fmt/format.h>

#include <tuple>

#include "testkit/cases/list.hpp"

namespace anyattn::testkit {
namespace {

Case listing(const std::string& name, const Sizes& sizes, const TopK& top_k) {
  return {.name = "top-k/" + name,
          .sizes = sizes,
          .options = {.causal = true},
          .lengths = {.kv_lengths = {sizes.kv_len - 3, sizes.kv_len / 4}},
          .top_k = top_k,
          .planted = true};
}

void add_lists(CaseList& list) {
  for (const int count : {0, 1, 31, 64, 65, 129, 400})
    list.add_in_each_width(listing(fmt::format("k{}", count), {2, 4, 5, 300, 64, 2}, {.count = count}));
  for (const auto& [dim, value_dim] : {std::pair{20, 20}, {128, 128}, {192, 128}, {256, 256}})
    list.add_in_each_dtype(listing(fmt::format("d{}", dim), {2, 4, 3, 200, dim, 1, value_dim}, {.count = 70}));
  for (const int group : {1, 3, 16, 71})
    list.add_in_each_width(listing(fmt::format("group-{}", group), {2, 2 * group, 3, 200, 64, 2}, {.count = 70}));
  Case long_list = listing("long", {2, 4, 1, 4000, 64, 1}, {.count = 2048});
  long_list.options.threads = kSplittingThreads;
  long_list.sinks = true;
  list.add_in_each_width(long_list);
}

void add_variants(CaseList& list) {
  for (const int q_len : {1, 70}) {
    const auto add = [&](const std::string& name, const TopK& top_k, const std::function<void(Case&)>& change = {}) {
      Case spec = listing(fmt::format("{}-q{}", name, q_len), {2, 4, q_len, 300, 64, 2}, top_k);
      if (change) change(spec);
      list.add_in_each_width(spec);
    };
    add("one-list", {.count = 48, .per_head = false});
    add("sorted", {.count = 100, .skipped = 0, .within_band = true, .sorted = true});
    add("mostly-skipped", {.count = 200, .skipped = 0.98});
    add("unbounded", {}, [](Case& spec) {
      spec.options.causal = false;
      spec.lengths = {};
    });
    add("short-queries", {}, [=](Case& spec) { spec.lengths.q_lengths = {q_len / 2, q_len}; });
    add("freed", {.count = 100}, [](Case& spec) {
      spec.options.window.left = 90;
      spec.lengths.kv_starts = {3, 21};
      spec = paged(spec, {.size = 4});
    });
    add("all", {.count = 48}, [](Case& spec) { spec = with_score_options(spec); });
    add("strided-lists", {}, [](Case& spec) {
      spec.options.layout = Layout::bshd;
      spec.storage_of["key_indices"] = {.transposed = true, .step = 2, .negative = kRows};
    });
    for (const int size : {1, 16})
      add(fmt::format("page-{}", size), {.count = 48}, [=](Case& spec) { spec = paged(spec, {.size = size}); });
    for (const Encoding& format : kQuantised) {
      add(format.name(), {.count = 48},
          [&](Case& spec) { spec = paged(quantised(spec, format, format, Scaling::per_sequence), {}); });
    }
  }
}

void add_varlen(CaseList& list) {
  const std::vector<int32_t> queries{33, 1, 0, 9};
  const std::vector<int32_t> keys{33, 260, 5, 130};
  const auto base = [](const char* name, bool per_head) {
    Case spec = listing(name, {0, 4, 0, 272, 64, 2}, {.count = 40, .per_head = per_head});
    spec.lengths = {};
    return spec;
  };
  list.add_in_each_width(varlen(base("packed", true), queries, keys));
  Case cache = varlen(base("packed-paged", false), queries, {});
  cache.lengths.kv_lengths = keys;
  cache.sizes.q_len += 5;  // These rows lie outside every sequence.
  list.add_in_each_width(paged(cache, {}));
}

void add_mla(CaseList& list) {
  for (const auto& [heads, q_len, count, page_size] :
       {std::tuple{128, 1, 128, 64}, {128, 3, 70, 0}, {64, 2, 192, 1}, {16, 1, 200, 64}, {16, 9, 64, 0}}) {
    Case spec = latent(listing(fmt::format("latent-{}-q{}", heads, q_len), {2, heads, q_len, 320}, {.count = count}));
    spec.options.layout = Layout::bshd;
    list.add_in_16_bits(page_size == 0 ? spec : paged(spec, {.size = page_size}));
  }
  const Case small = latent(listing("latent", {2, 16, 2, 200}, {.count = 70}));
  list.add(small);
  list.add_in_16_bits(with_score_options(small));
  list.add_in_16_bits(quantised(latent(listing("latent-e4m3", small.sizes, {.count = 70})), DType::e4m3, DType::e4m3));
  list.add_in_16_bits(latent(listing("latent-own-v", small.sizes, {.count = 70}), false));
  list.add_in_16_bits(varlen(latent(listing("latent-packed", {0, 128, 0, 200}, {.count = 64})), {3, 1}, {}));
}

}  // namespace

void add_top_k_cases(CaseList& list) {
  add_lists(list);
  add_variants(list);
  add_varlen(list);
  add_mla(list);
}

}  // namespace anyattn::testkit
