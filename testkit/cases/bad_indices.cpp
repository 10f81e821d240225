// These cases have bad lengths, varlen offsets, page numbers, key indices, blocks and slots. The CPU must refuse each,
// and a GPU answer with NaN.
#include <fmt/format.h>

#include <numeric>

#include "testkit/cases/list.hpp"

namespace anyattn::testkit {
namespace {

Case bad_case(const std::string& name, const Sizes& sizes, const Lengths& lengths) {
  return {.name = "bad-index/" + name, .sizes = sizes, .options = {.causal = true}, .lengths = lengths};
}

void add_with_and_without_options(CaseList& list, const Case& spec) {
  list.add_in_each_width(spec);
  list.add_in_each_width(with_score_options(spec));
}

void add_lengths(CaseList& list) {
  const Sizes sizes{4, 2, 70, 150};
  add_with_and_without_options(list, bad_case("q-lengths", sizes, {.q_lengths = {-1, 71, 70, kMost}}));
  add_with_and_without_options(list, bad_case("kv-lengths", sizes, {.kv_lengths = {kMost, 151, kLeast, 100}}));
  add_with_and_without_options(list, bad_case("kv-starts", sizes, {.kv_starts = {-1, 151, 70, kMost}}));
  list.add_in_each_width(
      bad_case("decode-starts", {3, 4, 1, 3000, 64, 1}, {.kv_lengths = {90, 2900, 90}, .kv_starts = {91, 91, kLeast}}));
  add_with_and_without_options(list, bad_case("packed-lengths", sizes,
                                              {.q_lengths = {11, 5, 10, 20},
                                               .kv_lengths = {7, 71, 9, 30},
                                               .cu_seqlens_q = {0, 10, 40, 50, 70},
                                               .cu_seqlens_k = {0, 30, 100, 120, 150}}));
  Case deterministic = bad_case("deterministic", {2, 4, 300, 300, 128, 1}, {.kv_lengths = {301, 200}});
  deterministic.options.deterministic = true;
  list.add_in_each_width(deterministic);
  Case shared_bias = bad_case("shared-bias", sizes, {.kv_lengths = {150, 151, 0, 100}});
  shared_bias.bias = Bias{.axes = kHeads | kColumns};
  list.add_in_each_width(shared_bias);
  list.add_in_each_width(bad_case("decode", {3, 4, 1, 3000, 64, 1}, {.kv_lengths = {3001, 2900, -1}}));
  list.add_in_each_width(bad_case("decode-alone", {1, 4, 2, 3000, 64, 1}, {.kv_lengths = {3001}}));
}

void add_offsets(CaseList& list) {
  const std::vector<int32_t> queries{0, 10, 40, 50, 70};
  const std::vector<int32_t> keys{0, 30, 100, 120, 150};
  const auto add = [&](const char* name, const std::vector<int32_t>& of_q, const std::vector<int32_t>& of_k) {
    const Case spec = bad_case(name, {4, 2, 70, 150}, {.cu_seqlens_q = of_q, .cu_seqlens_k = of_k});
    list.add_in_each_width(spec);
    return spec;
  };
  add("falling-q-offsets", {0, 40, 10, 50, 70}, keys);
  add("falling-k-offsets", queries, {0, 100, 30, 120, 150});
  add("offsets-past-the-rows", queries, {0, 30, 100, 120, 151});
  add("negative-offset", {-1, 10, 40, 50, 70}, keys);
  add("lengths-as-offsets", {5, 10, 15, 20, 20}, keys);
  list.add_in_each_width(
      with_score_options(add("wild-offsets", {kMost, 60, 30, -1, kLeast}, {150, 0, kMost, 0, kLeast})));

  list.add_in_each_width(bad_case("offsets-over-few-keys", {3, 2, 28, 20}, {.cu_seqlens_q = {0, 20, 10, 28}}));

  Case decode = bad_case("decode-offsets", {3, 4, 3, 1000, 64, 1}, {.cu_seqlens_q = {0, 2, 1, 3}});
  decode.options.max_seqlen_q = 1;
  list.add_in_each_width(decode);

  // The one bad offset is the last of more than a GPU's warp or block reads at once.
  for (const int count : {70, 600}) {
    std::vector<int32_t> offsets(count + 1);
    std::iota(offsets.begin(), offsets.end(), 0);
    std::vector<int32_t> falling = offsets;
    falling.back() -= 2;
    list.add_in_each_width(bad_case(fmt::format("last-of-{}-offsets", count), {count, 1, count, count, 16},
                                    {.cu_seqlens_q = offsets, .cu_seqlens_k = falling}));
  }
}

void add_pages(CaseList& list) {
  for (const int q_len : {1, 70}) {
    const auto in_a_cache = [&](const char* name, int kv_len, const Lengths& lengths) {
      return bad_case(fmt::format("{}-q{}", name, q_len), {4, 4, q_len, kv_len, 64, 2}, lengths);
    };
    const Case pages = in_a_cache("pages", 300, {.kv_lengths = {300, 129, 77, 200}, .with_bad_page = {0, 1, 3}});
    add_with_and_without_options(list, paged(pages, {}));
    list.add_in_each_width(paged(in_a_cache("small-pages", 1500, {.with_bad_page = {1, 2}}), {.size = 1}));
    list.add_in_each_width(paged(in_a_cache("paged-lengths", 304, {.kv_lengths = {305, -1, 304, 0}}), {}));
    Case hidden = paged(in_a_cache("masked-pages", 320, {.with_bad_page = {0, 2}}), {});
    hidden.mask = Mask{.axes = kColumns, .shows = [](const Index&) { return false; }};
    list.add_in_each_width(hidden);
  }
  list.add_in_each_width(paged(bad_case("page-alone", {1, 4, 1, 3008, 64, 1}, {.with_bad_page = {0}}), {}));
  Case mixed = varlen(bad_case("packed-pages", {0, 2, 0, 300}, {}), {140, 1, 33}, {});
  mixed.lengths.kv_lengths = {140, 300, 257};
  mixed.lengths.with_bad_page = {2};
  list.add_in_each_width(paged(mixed, {}));
}

void add_key_indices(CaseList& list) {
  const auto listing = [](const std::string& name, const Sizes& sizes) {
    Case spec = bad_case(name, sizes, {.kv_lengths = {sizes.kv_len, 129, 77, 200}});
    spec.top_k = TopK{.count = 70, .with_bad_index = {0, 2, 3}};
    return spec;
  };
  for (const int q_len : {1, 20}) {
    const Sizes sizes{4, 4, q_len, 300, 64, 2};
    list.add_in_each_width(listing(fmt::format("key-indices-q{}", q_len), sizes));
    list.add_in_each_width(paged(listing(fmt::format("paged-key-indices-q{}", q_len), sizes), {}));
  }
  list.add_in_each_width(varlen(listing("packed-key-indices", {0, 4, 0, 300, 64, 2}), {9, 3, 0, 1}, {}));
  list.add_in_16_bits(latent(listing("latent-key-indices", {4, 16, 2, 200})));
  // The lists are good here, and the pages that they lead to are not.
  Case pages = paged(listing("listed-pages", {4, 4, 2, 300, 64, 2}), {});
  pages.top_k = TopK{};
  pages.lengths.with_bad_page = {0, 2};
  list.add_in_each_width(pages);
}

void add_blocks(CaseList& list) {
  const auto blocks = [](const char* name, const Sizes& sizes, const BlockMask& mask) {
    Case spec = bad_case(name, sizes, {});
    spec.block_mask = mask;
    return spec;
  };
  const Sizes sizes{4, 2, 140, 200};
  add_with_and_without_options(list, blocks("block-mask", sizes, {.with_bad_entry = {0, 2, 3}}));
  list.add_in_each_width(blocks("block-mask-bare", sizes, {.patterns = 0, .with_bad_entry = {1, 2}}));
  list.add_in_each_width(blocks("block-mask-shared", sizes, {.axes = kRows | kColumns, .with_bad_entry = {0}}));
  Case unused = blocks("block-mask-unused", sizes, {.with_bad_entry = {0, 1, 3}});
  unused.lengths = {.q_lengths = {0, 3, 140, 64}, .kv_lengths = {200, 5, 130, 0}};
  unused.relative = RelativeBias{};
  list.add_in_each_width(unused);
  Case decode = blocks("block-mask-decode", {3, 4, 1, 3008, 64, 1}, {.with_bad_entry = {0, 2}});
  list.add_in_each_width(decode);
  decode.name += "-paged";
  list.add_in_each_width(paged(decode, {}));
}

// The lengths and offsets must not lead the lowering of these operands astray.
void add_lengths_under_ranges(CaseList& list) {
  const Sizes sizes{4, 2, 140, 150};
  for (Case spec : {bad_case("ranges-lengths", sizes, {.q_lengths = {-1, 141, 70, 9}, .kv_lengths = {9, 9, 99, kMost}}),
                    bad_case("ranges-offsets", sizes,
                             {.cu_seqlens_q = {0, kMost, 30, kLeast, 140}, .cu_seqlens_k = {0, 30, 100, 120, 150}})}) {
    spec.ranges = KeyRanges{};
    list.add_in_each_width(spec);
    spec.name += "-relative";
    spec.relative = RelativeBias{};
    list.add_in_each_width(spec);
  }
}

}  // namespace

void add_bad_index_cases(CaseList& list) {
  add_lengths(list);
  add_offsets(list);
  add_pages(list);
  add_key_indices(list);
  add_blocks(list);
  add_lengths_under_ranges(list);
  for (const DType slots : {DType::i32, DType::i64}) {
    list.add_in_each_width({.name = fmt::format("bad-index/slots-{}", name_of(slots)),
                            .sizes = {3, 2, 11},
                            .append = Appending{.slots = slots, .past_the_cache = true}});
  }
}

}  // namespace anyattn::testkit
