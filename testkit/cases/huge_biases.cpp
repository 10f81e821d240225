// These cases have rows that a finite bias wholly masks. Their f32 lse cannot hold the logarithm of their sum, but
// their gradients must still be those of the P that forward used.
#include <fmt/format.h>

#include "testkit/cases/list.hpp"

namespace anyattn::testkit {
namespace {

constexpr Sizes kSizes{.batch = 2, .heads = 4, .q_len = 150, .kv_len = 150, .kv_heads = 2};

// Returns a case with the float mask of a causal model whose second sequence is padded on the left.
Case left_padded(const std::string& name, float lowest, const Sizes& sizes = kSizes) {
  const auto value_at = [=](const Index& pair) { return pair[3] > pair[2] || pair[3] < 70 * pair[0] ? lowest : 0; };
  return {.name = "huge-bias/" + name,
          .sizes = sizes,
          .bias = Bias{.axes = kBatch | kRows | kColumns, .value_at = value_at, .f32 = true}};
}

void add_magnitudes(CaseList& list) {
  list.add_in_each_dtype(left_padded("1e9", -1e9F));
  list.add_in_each_dtype(left_padded("lowest", std::numeric_limits<float>::lowest()));
  Case narrow = left_padded("lowest-bf16", -0x1.fep127F);
  narrow.dtype = DType::bf16;
  narrow.bias->f32 = false;
  list.add(narrow);
  // Here the lse may be rounded up as well as down. A small scale lets the bias absorb the products.
  for (const float size : {-2e6F, -1e7F, -1e8F, 1e8F}) {
    list.add_in_each_width({.name = fmt::format("huge-bias/rounded{:+g}", size),
                            .sizes = {1, 2, 70},
                            .options = {.causal = true, .scale = 5e-4},
                            .bias = Bias{.axes = kRows, .value_at = [=](const Index&) { return size; }, .f32 = true}});
  }
}

void add_options(CaseList& list) {
  const auto add = [&](const char* name, const std::function<void(Case&)>& change) {
    Case spec = left_padded(name, -1e12F);
    change(spec);
    list.add_in_each_width(spec);
  };
  add("options", [](Case& spec) {
    const Case plain = spec;
    spec = with_score_options(spec);
    spec.name = plain.name;
    spec.bias = plain.bias;
    spec.edit = constant(&Inputs::sinks, -1e12F);
  });
  add("window-lengths", [](Case& spec) {
    spec.options = {.causal = true, .window = {.left = 40}};
    spec.lengths = {.q_lengths = {150, 33}, .kv_lengths = {150, 90}};
  });
  add("deterministic", [](Case& spec) { spec.options.deterministic = true; });
  add("threads", [](Case& spec) { spec.options = {.threads = kSplittingThreads}; });
  add("d200", [](Case& spec) { spec.sizes = {2, 1, 80, 80, 200}; });
  add("d512", [](Case& spec) { spec.sizes = {2, 1, 40, 80, 512}; });
  add("long", [](Case& spec) { spec.sizes = {2, 1, 3, 5000, 16}; });
}

}  // namespace

void add_huge_bias_cases(CaseList& list) {
  add_magnitudes(list);
  add_options(list);
}

}  // namespace anyattn::testkit
