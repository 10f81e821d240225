// These cases append to a cache, which must then hold the expected bits.
#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "testkit/cases/list.hpp"

namespace anyattn::testkit {
namespace {

void add_plain_caches(CaseList& list) {
  const auto add = [&](const char* name, const std::function<void(Case&)>& change) {
    Case spec{.name = fmt::format("append/{}", name), .sizes = {3, 2, 11}, .append = Appending{}};
    change(spec);
    list.add_in_each_dtype(spec);
  };
  add("bhsd", [](Case&) {});
  add("bshd", [](Case& spec) { spec.options.layout = Layout::bshd; });
  add("packed", [](Case& spec) { spec = varlen(spec, {40}, {}); });
  add("i64-slots", [](Case& spec) { spec.append = Appending{.slots = DType::i64}; });
  add("f32-rows", [](Case& spec) { spec.f32_q = true; });
  add("contiguous", [](Case& spec) { spec.append = Appending{.pages = 3, .page_size = 101}; });
  add("page-size-1", [](Case& spec) { spec.append = Appending{.pages = 50, .page_size = 1}; });
  add("d1", [](Case& spec) { spec.sizes = {3, 3, 11, 0, 1}; });
  add("d59-24", [](Case& spec) { spec.sizes = {3, 2, 11, 0, 59, 2, 24}; });
  add("keys-only", [](Case& spec) {
    spec.sizes.head_dim = 576;
    spec.append = Appending{.values = false};
  });
  add("padded", [](Case& spec) { spec.storage = {.heads_swapped = true, .padding = 8, .shift = 8}; });
  add("misaligned-cache", [](Case& spec) { spec.storage_of["v_cache"].shift = 1; });
  add("misaligned-rows", [](Case& spec) { spec.storage_of["k"].padding = 1; });
  add("strided", [](Case& spec) { spec.storage = {.transposed = true, .step = 2, .negative = kAllAxes}; });
  add("no-rows", [](Case& spec) { spec.sizes.q_len = 0; });
  add("no-pages", [](Case& spec) { spec.append = Appending{.pages = 0}; });
  add("many-rows", [](Case& spec) {
    spec.sizes = {1, 1, 70000, 0, 2};
    spec.append = Appending{.pages = 4500};
  });
}

// Sets the elements of k and v, in row-major order, to value_at(their number, what was drawn).
Edit each_element(std::function<float(int64_t, float)> value_at) {
  return [value_at = std::move(value_at)](Inputs& inputs) {
    for (Array<float>* array : {&inputs.k, &inputs.v}) {
      for (int64_t number = 0; float& value : array->values()) value = value_at(number++, value);
    }
  };
}

// Gives every e4m3 number, the ties between them, and the floats on each side of a tie.
float e4m3_edge(int64_t number, float drawn) {
  const auto code = static_cast<uint8_t>(number / 4 % 126);
  const std::array codes{static_cast<std::byte>(code), static_cast<std::byte>(code + 1)};
  std::array<float, 2> ends{};
  decode(DType::e4m3, codes.data(), ends);
  const float tie = (ends[0] + ends[1]) / 2;
  const std::array choices{ends[0], tie, std::nextafter(tie, ends[0]), std::nextafter(tie, ends[1])};
  return std::copysign(choices[number % 4], drawn);
}

float beyond_e4m3(int64_t number, float drawn) {
  constexpr auto kSizes = std::to_array<float>({448, 449, 464, 465, 480, 512, 6e4F, kInfinity, 0, 1e-4F});
  if (number % 11 == 10) return std::numeric_limits<float>::quiet_NaN();
  return std::copysign(kSizes[number % 11], drawn);
}

// d is a power of two, and the other elements are whole or half steps. In some blocks both signs reach the extreme.
float block_tie(Format format, int64_t number, float drawn) {
  const int64_t block = number / kBlockElements;
  const float extreme = format == Format::q8_0 ? 127 : 8;
  float steps = std::clamp(std::round(drawn * extreme), 1 - 2 * extreme, 2 * extreme - 1) / 2;
  if (number % kBlockElements == block % kBlockElements) steps = block % 2 == 0 ? extreme : -extreme;
  if (number % kBlockElements == block * 7 % 31 && block % 3 == 0) steps = block % 2 == 0 ? -extreme : extreme;
  return std::ldexp(steps, static_cast<int>(block % 5) - 4);
}

// Some blocks are zero, and in others d is large, or subnormal or zero in f16.
float in_a_block_of_any_size(int64_t number, float drawn) {
  constexpr auto kSizes = std::to_array<float>({0, 1e4F, 1e-3F, 3e-5F, 2e-7F});
  const float size = kSizes[number / kBlockElements % kSizes.size()];
  const float value = size * drawn;
  // ggml's C and Python quantisers differ on a block whose first extreme is -0.
  return std::abs(value) < 0x1p-24F ? std::abs(value) : value;
}

Case appending(const std::string& name, const Encoding& k, const Encoding& v, Scaling scaling = Scaling::numbers) {
  return quantised({.name = "append/" + name, .sizes = {3, 2, 11}, .append = Appending{}}, k, v, scaling);
}

void add_quantised_layouts(CaseList& list, const Encoding& format) {
  const auto add = [&](const char* name, const std::function<void(Case&)>& change) {
    Case spec = appending(fmt::format("{}-{}", format.name(), name), format, format);
    change(spec);
    list.add_in_each_width(spec);
  };
  list.add_in_each_dtype(appending(format.name(), format, format));
  add("bshd", [](Case& spec) { spec.options.layout = Layout::bshd; });
  add("packed", [](Case& spec) { spec = varlen(spec, {40}, {}); });
  add("page-size-1", [](Case& spec) { spec.append = Appending{.pages = 50, .page_size = 1, .slots = DType::i64}; });
  // Neighbouring rows of such a cache share a 32-bit word.
  add("odd-rows",
      [&](Case& spec) { spec.sizes = {3, 3, 30, 0, format.has_blocks() ? 96 : 33, 3, format.has_blocks() ? 32 : 7}; });
  add("keys-only", [](Case& spec) {
    spec.sizes.head_dim = 576;
    spec.append = Appending{.values = false};
    spec.options.v_scale = 0;
    spec.options.v_format = Format::by_dtype;
  });
  add("misaligned", [](Case& spec) { spec.storage = {.padding = 1, .shift = 1}; });
  add("strided", [](Case& spec) { spec.storage = {.transposed = true, .step = 2, .negative = kAllAxes}; });
  add("many-rows", [](Case& spec) {
    spec.sizes = {1, 1, 3000, 0, 128};
    spec.append = Appending{.pages = 200};
  });
}

void add_quantised_values(CaseList& list) {
  const auto add = [&](const std::string& name, const Encoding& format, Scaling scaling, Edit edit) {
    Case spec = appending(fmt::format("{}-{}", format.name(), name), format, format, scaling);
    spec.edit = std::move(edit);
    list.add_in_each_dtype(spec);
  };
  add("ties", DType::e4m3, Scaling::none, each_element(e4m3_edge));
  add("saturation", DType::e4m3, Scaling::none, each_element(beyond_e4m3));
  add("per-head", DType::e4m3, Scaling::per_head, {});
  add("per-sequence", DType::e4m3, Scaling::per_sequence, sign_scales);
  add("zero-scale", DType::e4m3, Scaling::per_sequence,
      all_of({each_element([](int64_t /*number*/, float /*drawn*/) { return 0.0F; }), sign_scales}));
  // The quotients lie so near ties that multiplying by the scale's reciprocal would round some the other way.
  add("scaled-ties", DType::e4m3, Scaling::per_sequence,
      all_of({each_element(e4m3_edge), [](Inputs& inputs) {
                for (const ScaledOperand& operand : {kScaledK, kScaledV}) {
                  Array<float>& values = inputs.*operand.values;
                  values.generate([&](const Index& at) { return values[at] * operand.scale(inputs, at[0], at[1]); });
                }
              }}));
  for (const Format format : {Format::q8_0, Format::q4_0}) {
    add("ties", format, Scaling::none,
        each_element([=](int64_t number, float drawn) { return block_tie(format, number, drawn); }));
    add("block-sizes", format, Scaling::none, each_element(in_a_block_of_any_size));
  }
}

void add_mixed_formats(CaseList& list) {
  list.add_in_each_dtype(appending("q8_0-q4_0", Format::q8_0, Format::q4_0));
  list.add_in_each_width(appending("q4_0-e4m3", Format::q4_0, DType::e4m3, Scaling::per_head));
  list.add_in_each_width(varlen(appending("e4m3-q8_0-packed", DType::e4m3, Format::q8_0, Scaling::per_head), {40}, {}));
  list.add(appending("f16-q8_0", DType::f16, Format::q8_0));
  list.add(appending("bf16-f16", DType::bf16, DType::f16));
  list.add(fp8(appending("e4m3-rows", DType::e4m3, DType::e4m3), Scaling::none));
}

}  // namespace

void add_append_cases(CaseList& list) {
  add_plain_caches(list);
  for (const Encoding& format : kQuantised) add_quantised_layouts(list, format);
  add_quantised_values(list);
  add_mixed_formats(list);
}

}  // namespace anyattn::testkit
