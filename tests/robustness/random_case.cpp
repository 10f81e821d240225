#include "tests/robustness/random_case.hpp"

#include <fmt/format.h>

#include "testkit/cases/list.hpp"
#include "testkit/cases/option_table.hpp"

namespace anyattn::tests {
namespace {

using testkit::AxisSet;
using testkit::Case;
using testkit::Random;

int random_length(Random& random) {
  const int beside_an_edge = random.pick({16, 32, 64, 96, 128}) + random.between(-1, 1);
  return random.pick({random.between(0, 4), beside_an_edge, random.between(1, 40), random.between(1, 200)});
}

testkit::Sizes random_sizes(Random& random) {
  const int batch = random.chance(0.02) ? 0 : random.between(1, 4);
  const int heads = random.chance(0.02) ? 0 : random.between(1, 3);
  testkit::Sizes sizes{batch, heads, random_length(random), random_length(random),
                       random.pick({random.between(1, 140), 8 * random.between(1, 16), 64, 128})};
  if (random.chance(0.15)) {  // This makes a step of decoding, with keys enough to split.
    sizes.q_len = random.between(1, 16);
    sizes.kv_len = random.between(500, 900);
  }
  return sizes;
}

testkit::Storage random_storage(Random& random) {
  return {.heads_swapped = random.chance(0.3),
          .transposed = random.chance(0.1),
          .step = random.pick({1, 1, 1, 1, 1, 3}),
          .padding = random.pick({0, 0, 1, 8}),
          .spare_rows = random.pick({0, 0, 5}),
          .shift = random.pick({0, 0, 0, 1, 8}),
          .negative = random.chance(0.2) ? static_cast<AxisSet>(random.between(0, testkit::kAllAxes)) : 0};
}

void scatter_operands(Case& spec, Random& random) {
  if (random.chance(0.2)) spec.storage = random_storage(random);
  for (const char* operand :
       {"q", "k", "v", "out", "lse", "d_out", "dq", "dk", "dv", "mask", "bias", "dbias", "k_scales", "key_indices",
        "key_ranges", "block_mask", "block_patterns", "relative_bias", "d_relative_bias"}) {
    if (random.chance(0.1)) spec.storage_of[operand] = random_storage(random);
  }
}

void spoil(std::vector<int32_t>& values, int limit, Random& random) {
  for (int32_t& value : values) {
    if (!random.chance(0.4)) continue;
    value = random.pick({-1, 0, limit, limit + 1, random.between(-limit, 2 * limit), 1 << 30, INT32_MIN, INT32_MAX,
                         static_cast<int32_t>(random.bits())});
  }
}

void spoil_device_values(Case& spec, Random& random) {
  const testkit::Sizes& sizes = spec.sizes;
  testkit::Lengths& lengths = spec.lengths;
  spoil(lengths.q_lengths, sizes.q_len, random);
  spoil(lengths.kv_lengths, sizes.kv_len, random);
  spoil(lengths.kv_starts, sizes.kv_len, random);
  // With a far offset, ALiBi would leave nothing to check.
  if (spec.alibi == 0) spoil(lengths.q_offsets, sizes.kv_len, random);
  spoil(lengths.cu_seqlens_q, sizes.q_len, random);
  spoil(lengths.cu_seqlens_k, sizes.kv_len, random);
  const bool has_scores = sizes.heads > 0 && sizes.q_len > 0 && sizes.kv_len > 0;
  if (spec.block_mask && has_scores && random.chance(0.5))
    spec.block_mask->with_bad_entry = {random.between(0, sizes.batch - 1)};
  // A call with both could be refused for either.
  if (spec.top_k && (!spec.paging || random.chance(0.5))) {
    spec.top_k->with_bad_index = {random.between(0, sizes.batch)};
  } else if (spec.paging) {
    lengths.with_bad_page = {random.between(0, sizes.batch)};
  }
}

}  // namespace

Case random_case(uint64_t seed) {
  Random random(~seed);
  std::vector<testkit::Option> options = testkit::draw_options(random);
  // The mix seldom has pages, whose numbers are the likeliest to lead astray.
  const testkit::Option& pages = testkit::all_options().back();
  if (random.chance(0.15)) {
    std::erase_if(options,
                  [&](const auto& option) { return option.name == pages.name || !can_combine(option, pages); });
    options.push_back(pages);
  }
  Case spec = combined(fmt::format("random/{}", seed), random_sizes(random), options);
  spec.dtype = random.pick({DType::f32, DType::f16, DType::bf16});
  spec.options.threads = random.pick({0, 1, 3, 16});
  spec.options.max_seqlen_q = random.pick({0, 0, 1, 70, INT32_MAX});
  spec.options.max_seqlen_k = random.pick({0, 0, 1, 70, INT32_MAX});
  if (random.chance(0.5)) spec.edit = testkit::sign_scales;
  scatter_operands(spec, random);
  if (spec.sizes.batch > 0 && random.chance(0.35)) spoil_device_values(spec, random);
  return spec;
}

}  // namespace anyattn::tests
