// Each of these varlen calls mixes decodes, prefills and idle requests, so every sequence needs its own schedule.
#include <fmt/format.h>

#include <algorithm>
#include <tuple>

#include "testkit/cases/list.hpp"
#include "testkit/random.hpp"

namespace anyattn::testkit {
namespace {

// These are the numbers of queries and of keys in each sequence.
struct Requests {
  std::vector<int32_t> queries, keys;
};

enum class Cache : uint8_t { contiguous, paged, packed };

Case batch_of(const std::string& name, const Requests& requests, Cache cache,
              Sizes sizes = {.heads = 2, .kv_heads = 1}) {
  sizes.kv_len = std::ranges::max(requests.keys);
  Case spec{.name = "mixed/" + name,
            .sizes = sizes,
            .options = {.layout = Layout::bshd, .causal = true, .threads = kSplittingThreads},
            .planted = true,
            .forward_only = true};
  if (cache == Cache::packed) return varlen(spec, requests.queries, requests.keys);
  spec.lengths.kv_lengths = requests.keys;
  spec = varlen(spec, requests.queries, {});
  return cache == Cache::paged ? paged(spec, {}) : spec;
}

void add_for_each_cache(CaseList& list, const char* name, const Requests& requests, const Sizes& sizes) {
  for (const auto& [suffix, cache] :
       {std::pair{"contiguous", Cache::contiguous}, {"paged", Cache::paged}, {"packed", Cache::packed}})
    list.add_in_each_width(batch_of(fmt::format("{}-{}", name, suffix), requests, cache, sizes));
}

// The long decodes want split-KV, beside prefills that do not.
void add_steps(CaseList& list) {
  const Requests step{{1, 150, 0, 1, 4, 17, 1}, {3000, 150, 40, 1, 2049, 700, 0}};
  add_for_each_cache(list, "step", step, {.heads = 4, .kv_heads = 1});
  add_for_each_cache(list, "small", {{1, 40, 0, 3}, {300, 40, 9, 129}}, {.heads = 2, .head_dim = 32, .kv_heads = 1});

  const Requests few{{1, 70, 0, 3}, {2100, 90, 40, 1025}};
  const auto add = [&](const std::string& name, const std::function<void(Case&)>& change) {
    Case spec = batch_of(name, few, Cache::paged);
    change(spec);
    list.add_in_16_bits(spec);
  };
  add("hinted", [](Case& spec) { spec.options.max_seqlen_q = 70; });
  add("understated", [](Case& spec) { spec.options.max_seqlen_q = 1; });
  add("unmasked", [](Case& spec) { spec.options.causal = false; });
  add("window", [](Case& spec) { spec.options.window.left = 1100; });
  add("left-padding", [](Case& spec) { spec.lengths.kv_starts = {900, 7, 40, 1020}; });
  add("q-lengths", [](Case& spec) { spec.lengths.q_lengths = {1, 2, 0, 0}; });
  add("no-lse", [](Case& spec) { spec.lse = false; });
  add("f32-out", [](Case& spec) { spec.f32_out = true; });
  add("all", [](Case& spec) { spec = with_score_options(spec); });
  add("sinks", [](Case& spec) {
    spec.sinks = true;
    spec.edit = constant(&Inputs::sinks, 10);
  });
  add("rows-outside", [](Case& spec) {
    for (int32_t& offset : spec.lengths.cu_seqlens_q) offset += 5;
    spec.sizes.q_len += 140;
  });
  for (const Encoding& format : kQuantised)
    add(format.name(), [&](Case& spec) { spec = quantised(spec, format, format, Scaling::per_sequence); });
  for (const auto& [heads, kv_heads, dim] : {std::tuple{8, 2, 128}, {2, 2, 128}, {7, 1, 80}, {2, 1, 256}}) {
    list.add_in_16_bits(batch_of(fmt::format("heads-{}-{}-d{}", heads, kv_heads, dim), {{1, 140, 2}, {1500, 140, 300}},
                                 Cache::paged, {.heads = heads, .head_dim = dim, .kv_heads = kv_heads}));
  }
  list.add_in_16_bits(latent(batch_of("latent", {{1, 20, 2}, {600, 20, 130}}, Cache::paged, {.heads = 16})));
}

void add_many_lengths(CaseList& list) {
  Requests ladder{{1, 2, 3, 8, 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 128, 129, 257}, {}};
  for (const int32_t queries : ladder.queries) ladder.keys.push_back(queries + queries * 37 % 200);
  list.add_in_each_width(batch_of("ladder", ladder, Cache::packed, {.heads = 4, .kv_heads = 1}));

  // There are more sequences than a GPU's warp or block scans at once.
  Random random(5);
  Requests crowd;
  for (int number = 0; number < 300; ++number) {
    crowd.queries.push_back(number % 97 == 50 ? 70 : random.pick({1, 1, 1, 0, 2}));
    crowd.keys.push_back(number == 280 ? 2500 : random.between(0, 90));
  }
  list.add_in_each_width(batch_of("crowd", crowd, Cache::packed));
  crowd.keys[280] = 96;
  list.add_in_16_bits(batch_of("crowd-paged", crowd, Cache::paged));

  list.add_in_each_width(batch_of("only-decodes", {{1, 1, 1}, {2500, 1, 600}}, Cache::paged));
  // Each of a GPU's blocks then takes several sequences, and the ends of others.
  Requests many;
  for (int number = 0; number < 150; ++number) {
    many.queries.push_back(random.pick({1, 1, 1, 0}));
    many.keys.push_back(number % 50 == 7 ? 600 : random.between(0, 40));
  }
  list.add_in_16_bits(batch_of("many-decodes", many, Cache::packed, {.heads = 16, .kv_heads = 16}));
  many.queries.resize(20);
  many.keys.resize(20);
  list.add_in_16_bits(
      quantised(batch_of("many-q8_0", many, Cache::packed, {.heads = 12, .head_dim = 128, .kv_heads = 4}), Format::q8_0,
                Format::q8_0));
  list.add_in_each_width(batch_of("only-prefills", {{200, 130}, {200, 400}}, Cache::paged));
  Case idle = batch_of("only-idle", {{0, 0}, {100, 30}}, Cache::paged);
  idle.sizes.q_len = 9;
  list.add_in_each_width(idle);
}

}  // namespace

void add_mixed_batch_cases(CaseList& list) {
  add_steps(list);
  add_many_lengths(list);
}

}  // namespace anyattn::testkit
