// Each case stands for a kind of fault that attention kernels have had.
#include <fmt/format.h>

#include <cmath>

#include "testkit/cases/list.hpp"

namespace anyattn::testkit {
namespace {

Edit nan_row(Array<float> Inputs::* operand, const Index& start) {
  return [=](Inputs& inputs) { std::fill_n(&(inputs.*operand)[start], (inputs.*operand).extents()[3], NAN); };
}

// With q = 0, column d of out is then the sum of P over the keys j with j mod Dv = d.
void one_hot_values(Inputs& inputs) {
  constant(&Inputs::q, 0)(inputs);
  inputs.v.generate([&](const Index& at) { return at[2] % inputs.v.extents()[3] == at[3]; });
}

Bias first_row_at(float lowest) {
  return {.value_at = [=](const Index& pair) { return pair[2] == 0 ? lowest : 0; }};
}

void add_softmax_faults(CaseList& list) {
  list.add_in_each_dtype({.name = "fault/empty-softmax",
                          .sizes = {1, 1, 8, 8, 8},
                          .mask = Mask{.shows = [](const Index& pair) { return pair[2] < 4 && pair[3] < 4; }}});
  for (const int length : {3, 300}) {
    const std::string name = fmt::format("fault/lowest-bias-{}", length);
    const Sizes sizes{1, 1, length, length, 4};
    const float lowest = std::numeric_limits<float>::lowest();
    list.add({.name = name, .sizes = sizes, .bias = first_row_at(lowest), .out_tolerance = 2e-5});
    list.add({.name = name,
              .sizes = sizes,
              .dtype = DType::bf16,
              .bias = first_row_at(-0x1.fep127F),
              .out_tolerance = 0.03});
  }
  list.add({.name = "fault/fused-maximum",
            .dtype = DType::bf16,
            .edit = all_of({constant(&Inputs::q, 133120), constant(&Inputs::k, 133120), constant(&Inputs::v, 133120)}),
            .out_tolerance = 1,
            .forward_only = true});
  for (const int length : {64, 192, 704, 67}) {
    list.add({.name = fmt::format("fault/negative-scores-{}", length),
              .sizes = {1, 1, length},
              .dtype = DType::bf16,
              .edit = all_of({constant(&Inputs::q, 4), constant(&Inputs::k, -4)})});
  }
  list.add({.name = "fault/bias-ragged-tile",
            .sizes = {1, 1, 1025},
            .dtype = DType::bf16,
            .options = {.causal = true},
            .bias = Bias{.value_at = [](const Index& pair) { return static_cast<float>(pair[2] - pair[3]); }}});
  // The maximum moves in every tile, by little or by much, which tests a lazy rescale from both sides.
  for (const float rise : {-0.3F, 0.02F, 0.3F}) {
    const auto ramp = [=](Inputs& inputs) {
      for (int64_t row = 0; row < inputs.q.extents()[2]; ++row) inputs.q[{0, 0, row, 0}] = 8;
      for (int64_t key = 0; key < inputs.k.extents()[2]; ++key)
        inputs.k[{0, 0, key, 0}] = rise * static_cast<float>(key);
    };
    list.add_in_each_dtype(
        {.name = fmt::format("fault/score-ramp{:+g}", rise), .sizes = {1, 1, 70, 900}, .edit = ramp});
  }
}

void add_nan_faults(CaseList& list) {
  const Sizes sizes{2, 2, 70, 150};
  const Case nan_query{
      .name = "fault/nan-query", .sizes = sizes, .edit = nan_row(&Inputs::q, {0, 1, 37, 0}), .forward_only = true};
  list.add_in_each_dtype(nan_query);
  list.add_in_each_dtype(with_score_options(nan_query));
  list.add_in_each_dtype(
      {.name = "fault/nan-key", .sizes = sizes, .edit = nan_row(&Inputs::k, {1, 0, 140, 0}), .forward_only = true});
  list.add_in_each_dtype(
      {.name = "fault/nan-value", .sizes = sizes, .edit = nan_row(&Inputs::v, {1, 0, 3, 0}), .forward_only = true});
  list.add_in_each_dtype(
      {.name = "fault/nan-past-lengths", .sizes = {4, 2, 1, 128}, .lengths = {.kv_lengths = {32, 64, 96, 48}}});
  list.add_in_each_dtype({.name = "fault/padding-shifts-diagonal",
                          .sizes = {3, 2, 16},
                          .options = {.causal = true},
                          .lengths = {.q_lengths = {16, 9, 1}, .kv_lengths = {16, 9, 1}}});
}

// Makes two equally likely keys. Every score's gradient fits f16, and every element of dq, dk and dv is far beyond it.
void overflowing_gradients(Inputs& inputs) {
  inputs.q.generate([](const Index& at) { return at[3] % 2 == 0 ? 1 : -1; });
  inputs.k.generate([](const Index& at) { return at[2] == 0 ? 16 : -16; });
  inputs.v.generate([](const Index& at) { return at[2] == 0 ? 1 : -1; });
  constant(&Inputs::d_out, 1000)(inputs);
}

std::string gradients_are_infinite(const Inputs& /*inputs*/, const Results<Array<float>>& results) {
  for (const auto& [name, gradient] : {std::pair{"dq", &results.dq}, {"dk", &results.dk}, {"dv", &results.dv}}) {
    for (const float value : gradient->values()) {
      if (!std::isinf(value)) return fmt::format("{} holds {:g}, but must overflow to infinity", name, value);
    }
  }
  return "";
}

void add_precision_faults(CaseList& list) {
  list.add({.name = "fault/clamped-gradients",
            .sizes = {1, 1, 200, 2},
            .dtype = DType::f16,
            .edit = overflowing_gradients,
            .invariant = gradients_are_infinite,
            .values_defined = false});
  for (const int q_len : {1, 16}) {
    // Batch invariance keeps a kernel from splitting the keys as it likes.
    for (const bool invariant : {false, true}) {
      list.add({.name = fmt::format("fault/narrow-accumulator-{}{}", q_len, invariant ? "-invariant" : ""),
                .sizes = {1, 1, q_len, 32768, 128},
                .dtype = DType::f16,
                .options = {.batch_invariant = invariant},
                .edit = all_of({constant(&Inputs::q, 0), constant(&Inputs::v, 4)}),
                .forward_only = true});
    }
  }
  list.add({.name = "fault/lowered-precision",
            .sizes = {.heads = 16, .kv_len = 8192, .head_dim = 320, .kv_heads = 1, .value_dim = 256},
            .edit = constant(&Inputs::v, 1e5),
            .out_tolerance = 2,
            .forward_only = true});
  list.add_in_each_dtype({.name = "fault/subgroup-width", .sizes = {1, 1, 3, 4096}, .edit = one_hot_values});
}

void add_sequence_faults(CaseList& list) {
  const Options causal{.causal = true};
  list.add_in_each_dtype(
      varlen({.name = "fault/packed-grouped-heads", .sizes = {.heads = 32, .kv_heads = 8}, .options = causal},
             {5, 9, 3}, {5, 9, 3}));
  list.add_in_each_dtype(varlen({.name = "fault/empty-sequences", .sizes = {1, 2}}, {0, 1, 0, 1}, {0, 3, 0, 5}));
  list.add_in_each_dtype(varlen({.name = "fault/one-sided-sequences", .sizes = {1, 2}}, {3, 0, 70, 2}, {4, 70, 0, 9}));
  const std::vector<int32_t> offsets = {0, 300, 301, 600, 944};
  list.add_in_each_dtype({.name = "fault/rows-past-last-offset",
                          .sizes = {4, 1, 946},
                          .lengths = {.cu_seqlens_q = offsets, .cu_seqlens_k = offsets}});
  for (const auto& [name, sizes] : {std::pair{"batch", Sizes{0, 2, 5, 7}},
                                    {"heads", {2, 0, 5, 7}},
                                    {"queries", {2, 2, 0, 7}},
                                    {"keys", {2, 2, 5, 0}}}) {
    list.add_in_each_width({.name = fmt::format("fault/no-{}", name), .sizes = sizes});
    list.add_in_each_width(with_score_options({.name = fmt::format("fault/no-{}", name), .sizes = sizes}));
  }
  list.add_in_each_width(
      {.name = "fault/no-sequences", .sizes = {0, 2, 5, 7}, .lengths = {.cu_seqlens_q = {0}, .cu_seqlens_k = {0}}});
}

}  // namespace

void add_fault_cases(CaseList& list) {
  add_softmax_faults(list);
  add_nan_faults(list);
  add_precision_faults(list);
  add_sequence_faults(list);
  list.add_in_each_dtype({.name = "fault/window-convention",
                          .sizes = {1, 1, 8, 8, 8},
                          .options = {.causal = true, .window = {.left = 2}},
                          .edit = one_hot_values});
  list.add_in_each_dtype({.name = "fault/lse-gradient",
                          .sizes = {1, 2, 70},
                          .d_lse = true,
                          .edit = all_of({constant(&Inputs::d_out, 0), constant(&Inputs::d_lse, 1.0F / 140)})});
  list.add({.name = "fault/unordered-atomics",
            .sizes = {.heads = 2, .q_len = 700, .kv_heads = 1},
            .dtype = DType::bf16,
            .options = {.deterministic = true},
            .runs = 6});
}

}  // namespace anyattn::testkit
