// These cases have sizes beyond a launch grid, a 32-bit offset or a device's limits. They take gigabytes, and are
// judged on samples.
#include <fmt/format.h>

#include <cmath>
#include <numeric>

#include "testkit/cases/list.hpp"

namespace anyattn::testkit {
namespace {

// out is linear in v, so the two sums agree exactly when both passes drop the same pairs.
std::string passes_drop_alike(const Inputs& inputs, const Results<Array<float>>& results) {
  const auto dot = [](const Array<float>& left, const Array<float>& right) {
    return std::inner_product(left.values().begin(), left.values().end(), right.values().begin(), 0.0);
  };
  const double forward = dot(inputs.d_out, results.out);
  const double backward = dot(results.dv, inputs.v);
  // Another pattern would move a sum by about the norm of out.
  if (std::abs(forward - backward) <= 0.01 * std::sqrt(dot(results.out, results.out))) return "";
  return fmt::format("the sum of d_out * out is {:g}, but that of dv * v is {:g}", forward, backward);
}

void add_large(CaseList& list, Case spec, const Sample& sample) {
  spec.name = "large/" + spec.name;
  spec.large = true;
  spec.sample = sample;
  list.add(std::move(spec));
}

void add_grid_limits(CaseList& list) {
  const Sample sample{.groups = 500};
  const std::vector<int32_t> sixteens(80000, 16);
  add_large(list, {.name = "batch-65536", .sizes = {65536, 8, 4}, .dtype = DType::f16}, sample);
  add_large(list, {.name = "heads-65536", .sizes = {1, 65536, 10, 10, 16}, .dtype = DType::bf16}, sample);
  add_large(list,
            varlen({.name = "sequences-80000", .sizes = {.head_dim = 16}, .dtype = DType::f16}, sixteens, sixteens),
            sample);
}

// The first stride passes 2^31 elements. The second passes 2^31 bytes, for devices whose buffers end at 4 GiB.
void add_far_rows(CaseList& list, Case spec, const char* operand, int element_bytes) {
  for (const auto& [name, stride] : {std::pair{"far-rows-", 1 << 30}, {"rows-2g-", (1 << 30) / element_bytes}}) {
    spec.name = fmt::format("{}{}", name, operand);
    spec.storage_of[operand] = {.row_stride = stride};
    add_large(list, spec, {});
  }
}

void add_far_offsets(CaseList& list) {
  const Case plain{.name = "", .sizes = {1, 2, 3}, .dtype = DType::bf16};
  for (const char* operand : {"q", "k", "v", "out", "d_out", "dq", "dk", "dv"}) add_far_rows(list, plain, operand, 2);
  add_far_rows(list, plain, "lse", 4);
  add_far_rows(list, with_score_options(plain), "mask", 1);
  for (const char* operand : {"bias", "dbias"}) add_far_rows(list, with_score_options(plain), operand, 2);
  add_far_rows(list, with_score_options(plain), "d_lse", 4);

  const auto own_keys = [](const Index& pair) { return pair[3] / 256 == pair[1]; };
  add_large(list,
            {.name = "mask-2g",
             .sizes = {.heads = 33, .q_len = 4096, .kv_len = 16384, .head_dim = 16, .kv_heads = 11},
             .dtype = DType::f16,
             .mask = Mask{.axes = kHeads | kColumns, .shows = own_keys, .expanded = true}},
            {.groups = 2});
  add_large(list, {.name = "bias-66048", .sizes = {1, 4, 1, 66048}, .dtype = DType::f16, .bias = Bias{}}, {});
}

// A row's planted key holds a good part of its weight, and each of the other keys too little to survive a sum in one
// level, or rounding to e4m3 beside the row's maximum.
void add_needles(CaseList& list) {
  constexpr int kKeys = 131072;
  const auto plant = [](Inputs& inputs) {
    constexpr float kScore = 12.5;
    const int64_t dim = inputs.q.extents()[3];
    inputs.q.generate([&](const Index& at) {
      const int64_t key = (at[2] * 1031 + at[1] * 517) % kKeys;
      return kScore / std::sqrt(static_cast<float>(dim)) * inputs.k[{0, 0, key, at[3]}];
    });
    for (float& value : inputs.v.values()) value += 1;
  };
  const Case spec{.name = "fp8-needle", .sizes = {1, 2, 128, kKeys, 128, 1}, .edit = plant, .runs = 1};
  add_large(list, fp8(spec), {.rows = 32});
}

}  // namespace

void add_large_cases(CaseList& list) {
  add_grid_limits(list);
  add_far_offsets(list);
  add_needles(list);
  add_large(list,
            {.name = "dropout-counter",
             .sizes = {1, 2, 65536, 65536, 8},
             .options = {.dropout = 0.5, .seed = 7},
             .storage_of = {{"v", {.repeated = kHeads}}},
             .edit = all_of({constant(&Inputs::q, 0), constant(&Inputs::k, 0)}),
             .invariant = passes_drop_alike,
             .runs = 1},
            {.rows = 64});
  add_large(list,
            {.name = "watchdog",
             .sizes = {.heads = 32, .q_len = 512, .kv_len = 131072, .head_dim = 128, .kv_heads = 4},
             .dtype = DType::bf16,
             .forward_only = true,
             .runs = 1},
            {.groups = 2, .rows = 8});
  add_large(list, {.name = "binding-size", .sizes = {1, 8, 2, 32769, 128}}, {.groups = 2});
  add_large(list,
            {.name = "unordered-atomics",
             .sizes = {2, 8, 2048},
             .dtype = DType::bf16,
             .options = {.deterministic = true},
             .runs = 50},
            {.groups = 2});
}

}  // namespace anyattn::testkit
