// These cases are the plainest uses, with the absolute bounds on an f32 out.
#include <fmt/format.h>

#include <cmath>
#include <numbers>
#include <tuple>

#include "testkit/cases/list.hpp"

namespace anyattn::testkit {
namespace {

// Maps N(0, 1) to uniform in [-1, 1], and stretches q and k.
Edit uniform(float qk_range = 1) {
  return [=](Inputs& inputs) {
    for (Array<float>* array : {&inputs.q, &inputs.k, &inputs.v}) {
      const float range = array == &inputs.v ? 1 : qk_range;
      for (float& value : array->values()) value = range * std::erf(value / std::numbers::sqrt2_v<float>);
    }
  };
}

// Element n, counted in bshd order, follows n mod 100.
void sawtooth(Inputs& inputs) {
  const Index extents = inputs.q.extents();
  const auto tooth = [&](const Index& at) {
    return static_cast<double>(((at[2] * extents[1] + at[1]) * extents[3] + at[3]) % 100) / 100;
  };
  inputs.q.generate([&](const Index& at) { return tooth(at) - 0.5; });
  inputs.k = inputs.q;
  inputs.v.generate(tooth);
}

void add_bounded(CaseList& list, const std::string& name, int q_len, int kv_len, int heads, Edit edit, double bound) {
  list.add({.name = "founding/" + name,
            .sizes = {1, heads, q_len, kv_len},
            .options = {.layout = Layout::bshd},
            .edit = std::move(edit),
            .out_tolerance = bound});
}

}  // namespace

void add_founding_cases(CaseList& list) {
  for (const int length : {64, 128}) {
    list.add_in_each_dtype({.name = fmt::format("founding/plain-{}", length), .sizes = {2, 4, length}});
    list.add_in_each_dtype(
        {.name = fmt::format("founding/causal-{}", length), .sizes = {2, 4, length}, .options = {.causal = true}});
  }
  list.add({.name = "founding/sawtooth",
            .sizes = {1, 12, 512},
            .options = {.layout = Layout::bshd, .causal = true},
            .edit = sawtooth,
            .out_tolerance = 2e-5});
  list.add_in_each_dtype({.name = "founding/cache",
                          .sizes = {.batch = 2, .heads = 6, .q_len = 37, .kv_len = 150, .kv_heads = 2},
                          .options = {.causal = true, .window = {.left = 70}, .q_offset = 100},
                          .storage_of = {{"k", {.spare_rows = 106}}, {"v", {.spare_rows = 106}}},
                          .edit = uniform()});
  for (const auto& [q_len, kv_len, heads] : {std::tuple{1, 1, 1},
                                             {7, 31, 2},
                                             {31, 7, 3},
                                             {63, 33, 2},
                                             {65, 65, 3},
                                             {67, 97, 2},
                                             {129, 129, 20},
                                             {600, 600, 1},
                                             {1500, 1500, 1}}) {
    add_bounded(list, fmt::format("uniform-{}x{}", q_len, kv_len), q_len, kv_len, heads, uniform(), 2e-5);
  }
  add_bounded(list, "large-scores", 65, 97, 3, uniform(8), 2e-4);
  add_bounded(list, "zero-scores", 67, 35, 2, uniform(0), 2e-5);
}

}  // namespace anyattn::testkit
