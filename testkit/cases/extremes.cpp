// These cases have legal values at the ends of their ranges.
#include <fmt/format.h>

#include <utility>

#include "testkit/cases/list.hpp"

namespace anyattn::testkit {
namespace {

constexpr Sizes kSizes{1, 2, 70, 150};

void add_options(CaseList& list) {
  const std::initializer_list<std::pair<const char*, Options>> extremes = {
      {"scale-zero", {.causal = true, .scale = 0}},
      {"scale-negative", {.causal = true, .scale = -0.125}},
      {"scale-4", {.scale = 4}},
      {"scale-tiny", {.causal = true, .scale = 1e-30}},
      {"softcap-scale-zero", {.causal = true, .scale = 0, .softcap = 5}},
      {"softcap-scale-negative", {.causal = true, .scale = -0.5, .softcap = 5}},
      {"softcap-small", {.softcap = 0.01}},
      {"softcap-50", {.softcap = 50}},
      {"softcap-saturated", {.scale = 20, .softcap = 2}},
      {"dropout-rare", {.dropout = 1e-3}},
      {"dropout-nearly-all", {.dropout = 0.97, .seed = ~uint64_t{0}}},
      {"offset-most", {.causal = true, .q_offset = kMost}},
      {"offset-least", {.causal = true, .q_offset = kLeast}},
      {"offset-negative", {.causal = true, .q_offset = -40}},
      {"offset-zero", {.causal = true, .q_offset = 0}},
      {"window-diagonal", {.window = {0, 0}}},
      {"window-most", {.window = {kMost, kMost}}},
      {"window-left-only", {.window = {.left = 5}}},
      {"window-right-only", {.window = {.right = 5}}},
      {"window-right-causal", {.causal = true, .window = {.right = 9}}},
      {"window-past-keys", {.window = {.left = 3}, .q_offset = 120}},
      {"window-cancels-offset-most", {.window = {.left = kMost - 30}, .q_offset = kMost}},
      {"window-cancels-offset-least", {.window = {.right = kMost}, .q_offset = kLeast}},
  };
  for (const auto& [name, options] : extremes) {
    list.add_in_each_width(
        {.name = fmt::format("extreme/{}", name), .sizes = kSizes, .options = options, .planted = !options.scale});
  }
  for (const double scale : {0.0, -0.125}) {
    list.add_in_each_width(with_score_options(
        {.name = fmt::format("extreme/scale{:+g}", scale), .sizes = kSizes, .options = {.scale = scale}}));
  }
  list.add_in_each_width(
      {.name = "extreme/more-queries-causal", .sizes = {1, 2, 300, 40}, .options = {.causal = true}});
  list.add_in_each_width(
      {.name = "extreme/alibi-far", .sizes = kSizes, .options = {.q_offset = 5000}, .alibi = kHeads});
  for (const float sink : {-kInfinity, -200.0F, 200.0F}) {
    list.add_in_each_width({.name = fmt::format("extreme/sinks{:+g}", sink),
                            .sizes = kSizes,
                            .options = {.causal = true, .q_offset = -9},
                            .sinks = true,
                            .edit = constant(&Inputs::sinks, sink)});
  }
}

void add_softcaps(CaseList& list) {
  // A query of zeros has products of 0, which an infinite factor would turn into NaN.
  const Edit zero_query = [](Inputs& inputs) { std::fill_n(&inputs.q[{0, 0, 3, 0}], kSizes.head_dim, 0.0F); };
  for (const auto& [scale, softcap] : {std::pair{0.125, 3e38}, {0.125, 1e30}, {0.125, 1e6}, {8.0, 1.2e-38}}) {
    list.add_in_each_width({.name = fmt::format("extreme/softcap-{:g}", softcap),
                            .sizes = kSizes,
                            .options = {.scale = scale, .softcap = softcap},
                            .edit = zero_query,
                            .forward_only = softcap < 1});
  }
}

void add_sequences(CaseList& list) {
  for (const auto& [name, lengths] :
       {std::pair{"q-offsets", Lengths{.q_offsets = {kLeast, kMost, -69, 1 << 30}}},
        {"late-start", {.cu_seqlens_q = {5, 20, 20, 50, 66}, .cu_seqlens_k = {70, 80, 90, 140, 140}}}}) {
    const Case spec{.name = fmt::format("extreme/{}", name),
                    .sizes = {4, 2, 70, 150},
                    .options = {.causal = true},
                    .lengths = lengths};
    list.add_in_each_width(spec);
    Case general = with_score_options(spec);
    general.alibi = 0;  // At a distance of 2^31 it would leave nothing to check.
    list.add_in_each_width(general);
  }
  // Hints only help to choose tiles, so wrong ones change nothing.
  for (const int32_t hint : {1, kMost}) {
    list.add_in_each_width(varlen({.name = fmt::format("extreme/max-seqlen-{}", hint),
                                   .sizes = {1, 2},
                                   .options = {.max_seqlen_q = hint, .max_seqlen_k = hint}},
                                  {200, 3, 70}, {150, 260, 1}));
  }
}

}  // namespace

void add_extreme_cases(CaseList& list) {
  add_options(list);
  add_softcaps(list);
  add_sequences(list);
}

}  // namespace anyattn::testkit
