// These cases try each option alone, every pair of them, and seeded mixes of many.
#include <fmt/format.h>

#include "testkit/cases/list.hpp"
#include "testkit/cases/option_table.hpp"

namespace anyattn::testkit {
namespace {

void add_singles_and_pairs(CaseList& list) {
  for (size_t index = 0; index < all_options().size(); ++index) {
    const Option& first = all_options()[index];
    for (const int dim : {64, 128}) {
      list.add_in_each_width(combined(fmt::format("option/{}-d{}", first.name, dim), {2, 2, 140, 150, dim}, {first}));
    }
    for (const Option& second : all_options().subspan(index + 1)) {
      if (!can_combine(first, second)) continue;
      list.add_in_each_width(
          combined(fmt::format("pair/{}+{}", first.name, second.name), {2, 2, 67, 136, 32}, {first, second}));
    }
  }
}

// Adds each forward option on a few queries, in a contiguous cache and in a paged one.
void add_decode_options(CaseList& list) {
  const Option& pages = all_options().back();
  const auto add = [&](const std::string& name, const std::vector<Option>& options) {
    Case spec = combined(name, {.batch = 2, .heads = 4, .q_len = 4, .kv_len = 600, .kv_heads = 2}, options);
    spec.options.threads = kSplittingThreads;
    spec.forward_only = true;
    list.add_in_each_width(spec);
  };
  for (const Option& option : all_options()) {
    if (is_backward_only(option)) continue;
    add(fmt::format("decode/option-{}", option.name), {option});
    if (&option != &pages && can_combine(option, pages))
      add(fmt::format("decode/option-{}+paged", option.name), {option, pages});
  }
}

void add_mixes(CaseList& list) {
  constexpr int kMixes = 120;
  for (int number = 0; number < kMixes; ++number) {
    Random random(number);
    const std::vector<Option> options = draw_options(random);
    const Sizes sizes{random.between(1, 3), random.between(1, 2), random.between(1, 200), random.between(1, 280),
                      random.pick({5, 32, 40, 64, 80, 128, 136, 256})};
    Case spec = combined(fmt::format("mix/{}", number), sizes, options);
    spec.dtype = random.pick({DType::f32, DType::f16, DType::bf16});
    list.add(spec);
  }
}

}  // namespace

void add_option_cases(CaseList& list) {
  add_singles_and_pairs(list);
  add_mixes(list);
  add_decode_options(list);
  const Sizes sizes{1, 2, 70, 135};
  list.add_in_each_width({.name = "option/no-lse", .sizes = sizes, .lse = false});
  list.add_in_each_width({.name = "option/no-dsinks", .sizes = sizes, .sinks = true, .dsinks = false});
  list.add_in_each_width({.name = "option/no-dbias", .sizes = sizes, .bias = Bias{.gradient = BiasGradient::none}});
}

}  // namespace anyattn::testkit
