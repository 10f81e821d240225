// With batch_invariant, a row has the same bits in whatever call it is computed.
#include <fmt/format.h>

#include "testkit/cases/list.hpp"

namespace anyattn::testkit {
namespace {

constexpr int kQueries = 150;

// Batch index 0 holds the end of a long sequence, and 1 a whole short one.
std::vector<Arrangement> arrangements() {
  constexpr int kLast = kQueries - 1;
  std::vector<Chunk> crowd;
  for (int row = 0; row < kQueries; row += 4) crowd.push_back({1, row, 1});
  return {{.name = "alone", .chunks = {{0, 0, kQueries}}, .threads = 1},
          {.name = "in chunks", .chunks = {{1, 67, 83}, {0, 3, 17}, {1, 0, 67}}, .threads = 3},
          {.name = "in decode", .chunks = {{0, kLast, 1}}, .threads = 16},
          {.name = "in a larger cache", .chunks = {{0, 70, 5}}, .spare_keys = 2500, .threads = 7},
          {.name = "in a crowd", .chunks = crowd},
          {.name = "in pages", .chunks = {{1, kLast, 1}, {0, 31, 2}}, .page_size = 3},
          {.name = "in a varlen batch",
           .chunks = {{0, 100, 1}, {1, 9, 130}, {1, 0, 1}},
           .page_size = 16,
           .is_varlen = true}};
}

Case invariant(const std::string& name, int dim, int value_dim, int kv_len) {
  return {.name = "invariant/" + name,
          .sizes = {2, 2, kQueries, kv_len, dim, 1, value_dim},
          .options = {.causal = true, .batch_invariant = true},
          .lengths = {.kv_lengths = {kv_len, kQueries}},
          .arrangements = arrangements(),
          .forward_only = true,
          .runs = 1,
          .sample = {.rows = 24}};
}

void add_serving_cases(CaseList& list) {
  for (const int dim : {64, 128, 256}) {
    Case spec = invariant(fmt::format("grouped-d{}", dim), dim, dim, 530);
    spec.sizes.heads = 4;
    list.add_in_16_bits(spec);
  }
  Case mla = latent(invariant("latent", 576, 512, 200));
  mla.sizes.heads = 4;
  list.add_in_16_bits(mla);
  for (const Encoding& format : kQuantised)
    list.add_in_each_width(quantised(invariant(format.name(), 64, 64, 400), format, format, Scaling::per_sequence));
  list.add(fp8(invariant("fp8", 128, 128, 400), Scaling::per_head));
  Case top_k = invariant("top-k", 64, 64, 400);
  top_k.top_k = TopK{.count = 150, .within_band = true};
  list.add_in_each_width(top_k);
  top_k.name += "-latent";
  top_k.top_k->count = 70;
  list.add_in_16_bits(latent(top_k));
}

}  // namespace

void add_invariance_cases(CaseList& list) {
  list.add_in_each_dtype(invariant("d64", 64, 64, 2300));
  list.add_in_each_width(invariant("d128", 128, 128, 700));
  list.add_in_each_width(invariant("d20", 20, 20, 400));
  list.add_in_each_width(invariant("d192-128", 192, 128, 300));
  list.add_in_each_width(invariant("d256", 256, 256, 300));
  list.add_in_each_width(invariant("d576-512", 576, 512, 200));

  const auto add = [&](const char* name, const std::function<void(Case&)>& change) {
    Case spec = invariant(name, 64, 64, 700);
    change(spec);
    list.add_in_each_width(spec);
  };
  add("unmasked", [](Case& spec) { spec.options.causal = false; });
  add("window", [](Case& spec) { spec.options.window.left = 333; });
  add("grouped", [](Case& spec) { spec.sizes = {2, 10, kQueries, 700, 32, 2}; });
  // Rows then move their maximum at unlike times, which shows a rescale that one row decides for its neighbours.
  add("steep", [](Case& spec) { spec.options.scale = 1; });
  add("modified", [](Case& spec) {
    spec.options.softcap = 3;
    spec.alibi = kHeads;
    spec.sinks = true;
  });
  add("ranges", [](Case& spec) { spec.ranges = KeyRanges{}; });
  add("relative", [](Case& spec) { spec.relative = RelativeBias{}; });
  add("mask-bias", [](Case& spec) {
    spec.mask = Mask{};
    spec.bias = Bias{};
    std::erase_if(spec.arrangements, [](const Arrangement& arrangement) { return arrangement.is_varlen; });
  });
  add_serving_cases(list);
}

}  // namespace anyattn::testkit
