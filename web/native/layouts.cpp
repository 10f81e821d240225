// JavaScript calls the C ABI, and learns here where the fields of its structs lie and what they hold.
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <anyattn/operands.hpp>
#include <array>
#include <cstddef>
#include <string>
#include <type_traits>
#include <vector>

namespace {

using anyattn::detail::Access;
using anyattn::detail::DTypes;
using anyattn::detail::kOperands;
using anyattn::detail::OperandTraits;

// src/structs.ts writes a tensor by these offsets, which never change.
static_assert(offsetof(anyattn_tensor, byte_offset) == 8 && offsetof(anyattn_tensor, dtype) == 16 &&
              offsetof(anyattn_tensor, rank) == 20 && offsetof(anyattn_tensor, shape) == 24 &&
              offsetof(anyattn_tensor, strides) == 56);

template <class Type>
constexpr const char* kTypeName = nullptr;
template <>
constexpr const char* kTypeName<uint8_t> = "flag";
template <>
constexpr const char* kTypeName<int32_t> = "i32";
template <>
constexpr const char* kTypeName<uint64_t> = "u64";
template <>
constexpr const char* kTypeName<double> = "f64";
template <>
constexpr const char* kTypeName<const char*> = "text";

// This is the dtype that a JavaScript list gets as such an operand.
const char* name_of(DTypes dtypes) {
  switch (dtypes) {
    case DTypes::i32: return "i32";
    case DTypes::i64: return "i64";
    case DTypes::boolean: return "bool";
    case DTypes::floats:
    case DTypes::f32: break;
  }
  return "f32";
}

struct Layout {
  size_t size;
  std::vector<std::string> settings;
  std::vector<std::string> operands;

  void add_setting(std::string_view name, size_t offset, const char* type) {
    settings.push_back(fmt::format(R"("{}":{{"offset":{},"type":"{}"}})", name, offset, type));
  }

  void add_operand(std::string_view name, size_t offset, DTypes dtypes, Access access) {
    if (access == Access::unused) return;
    operands.push_back(fmt::format(R"("{}":{{"offset":{},"dtype":"{}","isWritten":{}}})", name, offset, name_of(dtypes),
                                   access == Access::written));
  }

  [[nodiscard]] std::string json() const {
    return fmt::format(R"({{"size":{},"settings":{{{}}},"operands":{{{}}}}})", size, fmt::join(settings, ","),
                       fmt::join(operands, ","));
  }
};

#define ANYATTN_SETTING(name) layout.add_setting(#name, offsetof(Struct, name), kTypeName<decltype(Struct::name)>)
#define ANYATTN_OPERAND(name, dtypes, access) \
  layout.add_operand(#name, offsetof(Struct, name), DTypes::dtypes, Access::access)

// It leaves out the options for threads and for plans, of which JavaScript has neither.
Layout options_layout() {
  using Struct = anyattn_options;
  Layout layout{sizeof(Struct), {}, {}};
  ANYATTN_SETTING(kernel);
  ANYATTN_SETTING(seed);
  ANYATTN_SETTING(scale);
  ANYATTN_SETTING(softcap);
  ANYATTN_SETTING(dropout);
  ANYATTN_SETTING(layout);
  ANYATTN_SETTING(window_left);
  ANYATTN_SETTING(window_right);
  ANYATTN_SETTING(q_offset);
  ANYATTN_SETTING(block_q);
  ANYATTN_SETTING(block_kv);
  ANYATTN_SETTING(max_seqlen_q);
  ANYATTN_SETTING(max_seqlen_k);
  ANYATTN_SETTING(causal);
  ANYATTN_SETTING(has_scale);
  ANYATTN_SETTING(has_window_left);
  ANYATTN_SETTING(has_window_right);
  ANYATTN_SETTING(has_q_offset);
  ANYATTN_SETTING(deterministic);
  ANYATTN_SETTING(batch_invariant);
  ANYATTN_SETTING(q_scale);
  ANYATTN_SETTING(k_scale);
  ANYATTN_SETTING(v_scale);
  ANYATTN_SETTING(k_format);
  ANYATTN_SETTING(v_format);
  return layout;
}

Layout operands_layout(anyattn::Pass pass) {
#define ANYATTN_ROW(name, ...) offsetof(anyattn_operands, name),
  constexpr std::array kOffsets = {ANYATTN_OPERANDS(ANYATTN_ROW)};
#undef ANYATTN_ROW
  Layout layout{sizeof(anyattn_operands), {}, {}};
  for (const OperandTraits& traits : kOperands) {
    layout.add_operand(traits.name, kOffsets[static_cast<size_t>(traits.operand)], traits.dtypes, traits.access(pass));
  }
  return layout;
}

Layout append_layout() {
  using Struct = anyattn_append_operands;
  Layout layout{sizeof(Struct), {}, {}};
  ANYATTN_OPERAND(k_cache, floats, written);
  ANYATTN_OPERAND(v_cache, floats, written);
  ANYATTN_OPERAND(k, floats, read);
  ANYATTN_OPERAND(v, floats, read);
  ANYATTN_OPERAND(slots, i32, read);
  ANYATTN_OPERAND(k_scales, f32, read);
  ANYATTN_OPERAND(v_scales, f32, read);
  ANYATTN_SETTING(layout);
  ANYATTN_SETTING(k_scale);
  ANYATTN_SETTING(v_scale);
  ANYATTN_SETTING(k_format);
  ANYATTN_SETTING(v_format);
  return layout;
}

}  // namespace

// Gives the JSON of `Layouts` in src/library.ts.
extern "C" ANYATTN_API const char* anyattn_web_layouts() {
  static const std::string json = fmt::format(R"({{"options":{},"forward":{},"backward":{},"append":{}}})",
                                              options_layout().json(), operands_layout(anyattn::Pass::forward).json(),
                                              operands_layout(anyattn::Pass::backward).json(), append_layout().json());
  return json.c_str();
}
