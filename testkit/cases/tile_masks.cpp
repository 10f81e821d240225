#include "testkit/cases/tile_masks.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

namespace anyattn::testkit {
namespace {

using Change = std::function<void(Case&)>;

void add_changed(CaseList& list, Case spec, const std::string& name, const Sizes& sizes, const Change& change) {
  spec.name += name;
  spec.sizes = sizes;
  spec.planted = true;
  change(spec);
  list.add_in_each_width(spec);
}

void add_in_training(CaseList& list, const Case& operand) {
  const Sizes sizes{.batch = 2, .heads = 2, .q_len = 150, .kv_len = 203};
  const auto add = [&](const char* name, const Change& change) { add_changed(list, operand, name, sizes, change); };
  add("causal-d128", [](Case& spec) {
    spec.sizes = {1, 2, 203, 203, 128};
    spec.options.causal = true;
  });
  add("d256", [](Case& spec) { spec.sizes = {1, 2, 90, 170, 256}; });
  add("d512", [](Case& spec) { spec.sizes = {1, 2, 70, 140, 512}; });
  add("grouped", [](Case& spec) { spec.sizes = {1, 6, 100, 203, 64, 2}; });
  add("band", [](Case& spec) {
    spec.options.window = {100, 9};
    spec.lengths = {.q_lengths = {150, 65}, .kv_lengths = {129, 203}, .kv_starts = {3, 70}, .q_offsets = {-20, 110}};
  });
  add("no-rows-or-keys", [](Case& spec) { spec.lengths = {.q_lengths = {0, 150}, .kv_lengths = {203, 0}}; });
  add("deterministic", [](Case& spec) { spec.options.deterministic = true; });
  add("all", [](Case& spec) { spec = with_score_options(spec); });
  add("strided", [](Case& spec) {
    spec.options.layout = Layout::bshd;
    for (const char* name : {"key_ranges", "block_mask", "block_patterns", "relative_bias", "d_relative_bias"})
      spec.storage_of[name] = {.transposed = true, .step = 3, .shift = 1, .negative = kRows | kColumns};
  });
  if (operand.block_mask) return;
  add("packed", [](Case& spec) { spec = varlen(spec, {70, 1, 0, 135, 64}, {70, 150, 9, 200, 0}); });
  add("packed-late", [](Case& spec) {
    spec.options.causal = true;
    spec.sizes = {3, 4, 300, 310, 64, 2};
    spec.lengths = {.q_lengths = {30, 140, 1}, .cu_seqlens_q = {67, 100, 250, 251}, .cu_seqlens_k = {5, 90, 240, 300}};
  });
  add("packed-q", [](Case& spec) {
    spec.lengths.kv_lengths = {203, 77, 130};
    spec = varlen(spec, {130, 5, 66}, {});
  });
}

void add_in_serving(CaseList& list, const Case& operand) {
  for (const Sizes& sizes : {Sizes{2, 8, 1, 1500, 128, 2}, Sizes{2, 4, 5, 700, 64, 1}, Sizes{2, 2, 70, 300, 64, 1}}) {
    const auto add = [&](const std::string& name, const Change& change) {
      add_changed(list, operand, fmt::format("{}-q{}", name, sizes.q_len), sizes, [&](Case& spec) {
        spec.options = {.causal = true, .threads = kSplittingThreads};
        spec.lengths.kv_lengths = {sizes.kv_len - 3, sizes.kv_len / 3};
        change(spec);
      });
    };
    add("cache", [](Case&) {});
    add("paged", [&](Case& spec) { spec = paged(spec, {.size = sizes.q_len == 5 ? 3 : 16}); });
    if (sizes.q_len == 1) continue;
    add("e4m3", [](Case& spec) { spec = quantised(spec, DType::e4m3, DType::e4m3); });
    add("paged-blocks", [](Case& spec) { spec = paged(quantised(spec, Format::q8_0, Format::q4_0), {}); });
    add("fp8", [](Case& spec) { spec = fp8(spec); });
    add("top-k", [](Case& spec) { spec.top_k = TopK{.count = 70}; });
  }
  add_changed(list, operand, "latent", {2, 16, 2, 200}, [](Case& spec) { spec = paged(latent(spec), {.size = 64}); });
  if (operand.block_mask) return;
  add_changed(list, operand, "packed-paged", {0, 4, 0, 600, 64, 2}, [](Case& spec) {
    spec.options.causal = true;
    spec.lengths.kv_lengths = {600, 140, 7, 333, 257};
    spec = paged(varlen(spec, {1, 130, 0, 4, 1}, {}), {});
  });
}

constexpr int kLongQueries = 1150;
constexpr int kLongKeys = 1192;

Case long_case(const std::string& name, const Sizes& sizes, DType dtype) {
  return {.name = name, .sizes = sizes, .dtype = dtype, .planted = true, .large = true};
}

// Past 131,072 keys a tile spans two blocks, and past 262,144 four.
void add_wide_tiles(CaseList& list, const std::string& prefix, const GiveMask& give) {
  const auto range_at = [](const Index& at) {
    const auto lo = static_cast<int32_t>(at[3] * 65500 + at[2] / 4 * 64);
    return KeyRange{lo, lo + 700};
  };
  for (const auto& [q_len, kv_len] : {std::pair{2, 131073}, {70, 131300}, {5, 262700}}) {
    Case spec = long_case(fmt::format("{}keys-{}", prefix, kv_len), {1, 2, q_len, kv_len, 64, 1}, DType::bf16);
    spec.forward_only = q_len < 64;
    give(spec, {.axes = kRows, .count = kv_len / 65500 + 1, .range_at = range_at});
    list.add(spec);
  }
}

}  // namespace

KeyRanges documents(std::vector<int32_t> starts, int offset, AxisSet axes) {
  const auto range_at = [starts = std::move(starts), offset, axes](const Index& at) {
    const auto along = [&](size_t axis) { return has_axis(axes, axis) ? static_cast<int32_t>(at[axis]) : 0; };
    const int32_t shift = 64 * (along(0) % 3) + 37 * (along(1) % 3);
    KeyRange range{0, kMost};
    for (const int32_t start : starts) {
      if (along(2) + offset < start + shift) return KeyRange{range.lo, start + shift};
      range.lo = start + shift;
    }
    return range;
  };
  return {.axes = axes, .count = 1, .range_at = range_at};
}

std::function<bool(const Index&)> pairs_of(const KeyRanges& ranges) {
  return [=](const Index& pair) {
    for (Index at{pair[0], pair[1], pair[2], 0}; at[3] < ranges.count; ++at[3]) {
      const KeyRange range = ranges.range_at(at);
      if (range.lo <= pair[3] && pair[3] < range.hi) return true;
    }
    return false;
  };
}

void add_in_each_call(CaseList& list, const Case& operand) {
  add_in_training(list, operand);
  add_in_serving(list, operand);
}

void add_long(CaseList& list, const std::string& prefix, const std::function<void(Case&)>& change) {
  for (const int dim : {64, 128, 256}) {
    for (const DType dtype : {DType::f16, DType::bf16}) {
      for (const bool causal : {false, true}) {
        Case spec = long_case(fmt::format("{}long-d{}{}", prefix, dim, causal ? "-causal" : ""),
                              {1, 2, kLongQueries, kLongKeys, dim, dim == 128 ? 2 : 1}, dtype);
        spec.options.causal = causal;
        change(spec);
        list.add(spec);
      }
    }
  }
}

void add_long_masks(CaseList& list, const std::string& prefix, const GiveMask& give) {
  const auto long_documents = [](AxisSet axes) { return documents({590, 660}, kLongKeys - kLongQueries, axes); };
  add_long(list, prefix, [&](Case& spec) {
    const bool per_head = spec.options.causal == (spec.dtype == DType::f16);
    give(spec, long_documents(per_head ? kHeads | kRows : kRows));
  });
  const auto add = [&](const char* name, const KeyRanges& ranges, const Change& change) {
    Case spec = long_case(prefix + name, {2, 2, kLongQueries, kLongKeys, 128, 1}, DType::bf16);
    give(spec, ranges);
    change(spec);
    list.add(spec);
  };
  const KeyRanges per_sequence = long_documents(kBatch | kRows);
  add("long-f32", per_sequence, [](Case& spec) { spec.dtype = DType::f32; });
  add("long-deterministic", per_sequence, [](Case& spec) { spec.options.deterministic = true; });
  add("long-dropout", per_sequence, [](Case& spec) { spec.options.dropout = 0.2; });
  add("long-paged", per_sequence, [](Case& spec) { spec = paged(spec, {.size = 64}); });
  add("long-band", per_sequence, [](Case& spec) {
    spec.options.window = {500, 300};
    spec.lengths = {.q_lengths = {1025, kLongQueries}, .kv_lengths = {kLongKeys, 900}, .kv_starts = {270, 1}};
  });
  add("long-crowd", long_documents(kRows), [](Case& spec) {
    spec.sizes = {3, 24, kLongQueries, kLongKeys, 64, 12};
    spec.sample = {.groups = 3};
  });
  // Whole rows and columns of the widest tiles see nothing.
  const auto island = [](const Index& at) { return at[2] >= 300 && at[2] < 780 ? KeyRange{500, 800} : KeyRange{}; };
  add("long-island", {.axes = kRows, .count = 1, .range_at = island}, [](Case&) {});
  add_wide_tiles(list, prefix, give);
}

}  // namespace anyattn::testkit
