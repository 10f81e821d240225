// These cases keep k and v in e4m3, q8_0 or q4_0, or in two different formats.
#include <fmt/format.h>

#include <tuple>

#include "testkit/cases/list.hpp"

namespace anyattn::testkit {
namespace {

constexpr std::array kDecodeAndPrefill = {1, 70};

Case cached(const std::string& name, int q_len, int dim = 64) {
  return {.name = fmt::format("quantised/{}-q{}", name, q_len),
          .sizes = {2, 4, q_len, 200, dim, 2},
          .options = {.causal = true},
          .lengths = {.kv_lengths = {193, 77}},
          .planted = true};
}

// A row of 32 or 96 elements in blocks is a multiple of only 2 bytes.
void add_head_dims(CaseList& list, const Encoding& format) {
  std::vector<std::pair<int, int>> dims{{32, 32}, {64, 64}, {96, 96}, {128, 128}, {192, 128}, {256, 256}};
  if (!format.has_blocks()) dims.insert(dims.end(), {{33, 33}, {40, 40}, {80, 80}});
  for (const int q_len : kDecodeAndPrefill) {
    for (const auto& [dim, value_dim] : dims) {
      Case spec = quantised(cached(fmt::format("{}-d{}", format.name(), dim), q_len, dim), format, format);
      spec.sizes.value_dim = value_dim;
      if (dim == 128) {
        list.add_in_each_dtype(spec);
      } else {
        list.add_in_each_width(spec);
      }
    }
  }
  for (const auto& [heads, q_len] : {std::pair{16, 1}, {2, 40}}) {
    Case spec = quantised(latent(cached(format.name() + "-latent", q_len)), format, format);
    spec.sizes.heads = heads;
    list.add_in_each_width(q_len == 1 ? paged(spec, {.size = 64}) : spec);
  }
}

void add_pages(CaseList& list, const Encoding& format) {
  for (const auto& [size, dim, layout] :
       {std::tuple{1, 64, Layout::bshd}, {3, 96, Layout::bhsd}, {16, 128, Layout::bshd}, {64, 128, Layout::bhsd}}) {
    for (const int q_len : kDecodeAndPrefill) {
      Case spec = cached(fmt::format("{}-page-{}", format.name(), size), q_len, dim);
      spec.options.layout = layout;
      list.add_in_16_bits(paged(quantised(spec, format, format, Scaling::per_head), {.size = size}));
    }
  }
}

// Where heads lie side by side, each one's rows begin at another place within 16 bytes, or each row of a head does.
void add_alignments(CaseList& list, const Encoding& format) {
  for (const auto& [kv_heads, dim] : {std::pair{4, 64}, {2, 64}, {3, 128}, {8, 128}, {4, 256}}) {
    for (const int q_len : {1, 13}) {
      Case spec = cached(fmt::format("{}-bshd-{}x{}", format.name(), kv_heads, dim), q_len);
      spec.sizes = {3, 2 * kv_heads, q_len, 700, dim, kv_heads};
      spec.lengths.kv_lengths = {700, 13, 333};
      spec.options.layout = Layout::bshd;
      list.add_in_16_bits(quantised(spec, format, format));
    }
  }
}

void add_shapes(CaseList& list, const Encoding& format) {
  const auto add = [&](const char* name, int q_len, const std::function<void(Case&)>& change) {
    Case spec = quantised(cached(fmt::format("{}-{}", format.name(), name), q_len), format, format);
    change(spec);
    list.add_in_16_bits(spec);
  };
  for (const int q_len : {1, 5}) {
    add("split-kv", q_len, [&](Case& spec) {
      spec.sizes = {2, 4, q_len, 2100, 128, 1};
      spec.lengths.kv_lengths = {2100, 1025};
      spec.options.threads = kSplittingThreads;
      if (q_len == 1) spec = paged(spec, {});
    });
  }
  add("ungrouped", 1, [](Case& spec) { spec.sizes.heads = 2; });
  add("group-32", 2, [](Case& spec) { spec.sizes.heads = 64; });
  add("prompt", 260, [](Case& spec) {
    spec.sizes = {1, 2, 260, 260, 128, 1};
    spec.lengths = {};
  });
  add("packed", 0, [](Case& spec) {
    spec.lengths = {};
    spec = varlen(spec, {70, 1, 0, 9}, {70, 201, 5, 130});
  });
  add("no-keys", 3, [](Case& spec) { spec.lengths.kv_lengths = {0, 1}; });
  add("blocks", 70, [](Case& spec) { spec.every_block_size = true; });
  for (const int q_len : kDecodeAndPrefill) {
    add("all", q_len, [](Case& spec) { spec = with_score_options(spec); });
    add("freed", q_len, [](Case& spec) {
      spec.options.window.left = 90;
      spec.lengths.kv_starts = {3, 21};
    });
    add("misaligned", q_len, [](Case& spec) { spec.storage = {.padding = 1, .shift = 1}; });
    add("strided", q_len, [](Case& spec) {
      spec.storage_of = {{"k", {.transposed = true, .negative = kRows}}, {"v", {.heads_swapped = true, .step = 3}}};
    });
  }
}

void add_values(CaseList& list, const Encoding& format) {
  for (const int q_len : {4, 70}) {
    // exp magnifies the error of a decoded key that was rounded to 16 bits far past the allowance.
    Case steep = quantised(cached(format.name() + "-steep", q_len, 128), format, format);
    steep.options.scale = 8;
    steep.planted = false;
    list.add_in_each_dtype(steep);
  }
  // Most e4m3 codes, and each block's d, are then subnormal.
  Case tiny = quantised(cached(format.name() + "-tiny-keys", 4), format, format, Scaling::none);
  tiny.edit = [size = format.has_blocks() ? 1e-4F : 1e-2F](Inputs& inputs) {
    for (float& value : inputs.k.values()) value *= size;
    for (float& value : inputs.q.values()) value /= 8 * size;
  };
  tiny.options.scale = 1;
  tiny.planted = false;
  list.add_in_each_dtype(tiny);

  // One block of each row is far larger than the next, which shows a d taken from the wrong block.
  Case uneven = quantised(cached(format.name() + "-outliers", 4, 128), format, format, Scaling::none);
  uneven.edit = [](Inputs& inputs) {
    for (Array<float>* array : {&inputs.k, &inputs.v})
      array->generate([&](const Index& at) { return (*array)[at] * (at[3] / 32 == at[2] % 4 ? 30.0F : 0.3F); });
  };
  uneven.options.scale = 0.015;
  uneven.planted = false;
  list.add_in_each_width(uneven);

  Case nan_key = quantised(cached(format.name() + "-nan-key", 1), format, format);
  nan_key.edit = [](Inputs& inputs) { inputs.k[{0, 1, 100, 37}] = std::numeric_limits<float>::quiet_NaN(); };
  nan_key.planted = false;
  list.add_in_each_width(nan_key);
}

void add_scale_forms(CaseList& list) {
  for (const int q_len : kDecodeAndPrefill) {
    const auto add = [&](const char* name, Scaling scaling, const std::function<void(Case&)>& change = {}) {
      Case spec = quantised(cached(fmt::format("scales-{}", name), q_len), DType::e4m3, DType::e4m3, scaling);
      if (change) change(spec);
      list.add_in_each_width(spec);
    };
    add("none", Scaling::none);
    add("per-head", Scaling::per_head);
    add("per-sequence", Scaling::per_sequence, [](Case& spec) { spec = paged(spec, {.shared = 2}); });
    add("signed", Scaling::per_sequence, [](Case& spec) { spec.edit = sign_scales; });
    add("softcap", Scaling::per_sequence, [](Case& spec) {
      spec.edit = sign_scales;
      spec.options.softcap = 6;
      spec.sinks = true;
    });
    add("of-each-kind", Scaling::per_sequence, [](Case& spec) {
      spec.k_scales = 0;
      spec.options.k_scale = 0.02;
      spec.storage_of["v_scales"] = {.transposed = true, .step = 3, .negative = kHeads};
    });
  }
}

void add_mixed_formats(CaseList& list) {
  const std::vector<std::pair<Encoding, Encoding>> pairs{
      {Format::q8_0, Format::q4_0}, {Format::q4_0, DType::e4m3}, {DType::e4m3, Format::q8_0},
      {Format::q8_0, DType::f16},   {DType::f16, Format::q4_0},  {DType::bf16, DType::e4m3},
      {DType::e4m3, DType::bf16},   {DType::f32, Format::q8_0},  {Format::q4_0, DType::f32},
      {DType::f16, DType::bf16},    {DType::bf16, DType::f16},   {DType::f16, DType::f32}};
  for (const auto& [k, v] : pairs) {
    const std::string name = fmt::format("{}-{}", k.name(), v.name());
    list.add_in_each_dtype(quantised(cached(name, 1), k, v));
    list.add_in_each_width(paged(quantised(cached(name, 70), k, v, Scaling::per_head), {}));
  }
}

// ggml states causality as an f16 bias, beside an f32 q and out.
void add_other_dtypes(CaseList& list) {
  for (const Encoding& format : std::to_array<Encoding>({DType::e4m3, Format::q8_0, Format::q4_0, DType::bf16})) {
    for (const int q_len : kDecodeAndPrefill) {
      Case spec = quantised(cached(format.name() + "-f16-bias", q_len), format, format);
      spec.bias = Bias{.axes = kRows | kColumns, .f16 = true};
      list.add(spec);
      spec.dtype = DType::bf16;
      list.add(spec);
    }
  }
  Case wide = cached("f32-f16-bias", 70);
  wide.bias = Bias{.f16 = true};
  list.add(wide);
  list.add({.name = "quantised/f32-q-f16-out",
            .sizes = {1, 2, 3, 70},
            .dtype = DType::f16,
            .options = {.k_format = Format::q8_0, .v_format = Format::q8_0},
            .f32_q = true});
}

}  // namespace

void add_quantised_cases(CaseList& list) {
  for (const Encoding& format : kQuantised) {
    for (const auto add : {add_head_dims, add_pages, add_alignments, add_shapes, add_values}) add(list, format);
  }
  add_scale_forms(list);
  add_mixed_formats(list);
  add_other_dtypes(list);
}

}  // namespace anyattn::testkit
