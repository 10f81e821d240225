// These cases vary strides, alignment and aliasing.
#include <fmt/format.h>

#include <utility>

#include "testkit/cases/list.hpp"

namespace anyattn::testkit {
namespace {

// The first four keep rows aligned to 16 bytes, so that they reach a kernel's fast path.
std::vector<std::pair<const char*, Storage>> storages() {
  return {{"padded", {.padding = 8, .shift = 8}},
          {"heads-swapped", {.heads_swapped = true}},
          {"spare-rows", {.spare_rows = 61}},
          {"negative-rows", {.negative = kBatch | kHeads | kRows}},
          {"negative", {.negative = kAllAxes}},
          {"odd-strides", {.padding = 1}},
          {"misaligned", {.shift = 1}},
          {"transposed", {.transposed = true}},
          {"every-other", {.step = 2}}};
}

constexpr Sizes kGqaSizes{.batch = 2, .heads = 4, .q_len = 35, .kv_len = 70, .kv_heads = 2};

void add_all_operands_alike(CaseList& list) {
  for (const auto& [name, storage] : storages()) {
    Case spec{.name = fmt::format("storage/{}", name), .sizes = kGqaSizes, .storage = storage};
    list.add_in_each_width(spec);
    list.add_in_each_width(with_score_options(varlen(spec, {35, 20}, {9, 70})));
    spec.name += "-lengths";
    spec.lengths = {.q_lengths = {35, 20}, .kv_lengths = {9, 70}, .q_offsets = {3, 40}};
    list.add_in_each_width(with_score_options(spec));
  }
  // A vector that straddles the end of such a row holds poison, or must not be written.
  for (const int dim : {59, 100}) {
    list.add_in_each_dtype(
        {.name = fmt::format("storage/padded-d{}", dim), .sizes = {1, 2, 70, 70, dim}, .storage = {.padding = 8}});
  }
}

// A kernel must judge each operand's alignment, and use each one's own strides.
void add_one_operand_apart(CaseList& list) {
  for (const char* operand : {"q", "k", "v", "out", "lse", "d_out", "dq", "dk", "dv"}) {
    for (const auto& [name, storage] : {std::pair{"padded", Storage{.heads_swapped = true, .padding = 8}},
                                        {"misaligned", {.shift = 3}},
                                        {"transposed", {.transposed = true}}}) {
      list.add_in_each_width({.name = fmt::format("storage/{}-{}", operand, name),
                              .sizes = kGqaSizes,
                              .storage_of = {{operand, storage}}});
    }
  }
  for (const char* operand : {"mask", "bias", "dbias", "d_lse"}) {
    list.add_in_each_width(with_score_options({.name = fmt::format("storage/{}-transposed", operand),
                                               .sizes = kGqaSizes,
                                               .storage_of = {{operand, {.transposed = true, .shift = 1}}}}));
  }
}

void add_shared_memory(CaseList& list) {
  const auto add = [&](const char* name, const Sizes& sizes, std::map<std::string, Storage> storage_of) {
    list.add_in_each_width(
        {.name = fmt::format("storage/{}", name), .sizes = sizes, .storage_of = std::move(storage_of)});
  };
  add("permuted", {84, 3, 3},
      {{"q", {.heads_swapped = true}}, {"k", {.transposed = true}}, {"d_out", {.repeated = kAllAxes}}});
  add("shifted-1-2-3", kGqaSizes, {{"q", {.shift = 1}}, {"k", {.shift = 2}}, {"v", {.shift = 3}}});
  add("repeated-entries", kGqaSizes, {{"k", {.repeated = kBatch}}, {"v", {.repeated = kBatch | kHeads}}});
  // q and d_out are not repeated at once, because identical terms round alike, whereas the allowance takes their errors
  // to be independent.
  add("repeated-q", kGqaSizes, {{"q", {.repeated = kRows}}});
  add("repeated-d_out", kGqaSizes, {{"d_out", {.repeated = kRows}}});
  add("one-buffer", {2, 2, 70}, {{"k", {.alias = "q"}}, {"v", {.alias = "q"}}});
  add("v-within-k", {.heads = 4, .q_len = 9, .kv_len = 70, .head_dim = 576, .kv_heads = 1, .value_dim = 512},
      {{"v", {.alias = "k"}}});
  list.add_in_each_width(with_score_options({.name = "storage/repeated",
                                             .sizes = kGqaSizes,
                                             .storage_of = {{"mask", {.repeated = kHeads | kRows}},
                                                            {"bias", {.repeated = kBatch | kColumns}},
                                                            {"d_lse", {.repeated = kAllAxes}}}}));
}

}  // namespace

void add_storage_cases(CaseList& list) {
  add_all_operands_alike(list);
  add_one_operand_apart(list);
  add_shared_memory(list);
}

}  // namespace anyattn::testkit
