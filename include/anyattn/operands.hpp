// This is the table of operands, from which the C++ API, the library's validation, the Python module and the command
// take their lists. anyattn.h gives each operand's shape.
#pragma once

#include <anyattn/anyattn.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>

// The rows follow the fields of anyattn_operands. The last column is what a kernel must support to take the operand.
// Backward reads page_table, the scales and key_indices in order to refuse them, since ignoring them would be wrong.
// clang-format off
#define ANYATTN_OPERANDS(ROW)                                                              \
  /*  name             dtypes   forward  backward gradient of             feature */       \
  ROW(q,               floats,  read,    read,    {},                     {})              \
  ROW(k,               floats,  read,    read,    {},                     {})              \
  ROW(v,               floats,  read,    read,    {},                     {})              \
  ROW(out,             floats,  written, read,    {},                     {})              \
  ROW(lse,             f32,     written, read,    {},                     {})              \
  ROW(d_out,           floats,  unused,  read,    Operand::out,           {})              \
  ROW(d_lse,           f32,     unused,  read,    Operand::lse,           {lse_gradient})  \
  ROW(dq,              floats,  unused,  written, Operand::q,             {})              \
  ROW(dk,              floats,  unused,  written, Operand::k,             {})              \
  ROW(dv,              floats,  unused,  written, Operand::v,             {})              \
  ROW(dbias,           floats,  unused,  written, Operand::bias,          {bias_gradient}) \
  ROW(dsinks,          f32,     unused,  written, Operand::sinks,         {})              \
  ROW(q_lengths,       i32,     read,    read,    {},                     {})              \
  ROW(kv_lengths,      i32,     read,    read,    {},                     {})              \
  ROW(q_offsets,       i32,     read,    read,    {},                     {})              \
  ROW(cu_seqlens_q,    i32,     read,    read,    {},                     {varlen})        \
  ROW(cu_seqlens_k,    i32,     read,    read,    {},                     {varlen})        \
  ROW(mask,            boolean, read,    read,    {},                     {mask})          \
  ROW(bias,            floats,  read,    read,    {},                     {bias})          \
  ROW(alibi_slopes,    f32,     read,    read,    {},                     {alibi})         \
  ROW(sinks,           f32,     read,    read,    {},                     {sinks})         \
  ROW(seed,            i64,     read,    read,    {},                     {})              \
  ROW(page_table,      i32,     read,    read,    {},                     {paged})         \
  ROW(kv_starts,       i32,     read,    read,    {},                     {})              \
  ROW(q_scales,        f32,     read,    read,    {},                     {scales})        \
  ROW(k_scales,        f32,     read,    read,    {},                     {scales})        \
  ROW(v_scales,        f32,     read,    read,    {},                     {scales})        \
  ROW(key_indices,     i32,     read,    read,    {},                     {key_indices})   \
  ROW(key_ranges,      i32,     read,    read,    {},                     {key_ranges})    \
  ROW(block_mask,      i32,     read,    read,    {},                     {block_mask})    \
  ROW(block_patterns,  i32,     read,    read,    {},                     {})              \
  ROW(relative_bias,   f32,     read,    read,    {},                     {relative_bias}) \
  ROW(d_relative_bias, f32,     unused,  written, Operand::relative_bias, {relative_bias_gradient})
// clang-format on

namespace anyattn {

enum class Pass : uint8_t { forward = ANYATTN_FORWARD, backward = ANYATTN_BACKWARD };

// These names serve anyattn's own bindings, and may change in any release.
namespace detail {

#define ANYATTN_ROW(name, ...) name,
enum class Operand : uint8_t { ANYATTN_OPERANDS(ANYATTN_ROW) };
#undef ANYATTN_ROW

// An operand of `floats` is f32, f16 or bf16, or for q, k and v quantised, as far as the other operands allow.
enum class DTypes : uint8_t { floats, f32, i32, i64, boolean };

enum class Access : uint8_t { unused, read, written };

struct OperandTraits {
  Operand operand;
  std::string_view name;
  anyattn_tensor anyattn_operands::* field;
  DTypes dtypes;
  Access in_forward;
  Access in_backward;
  std::optional<Operand> gradient_of;

  [[nodiscard]] constexpr Access access(Pass pass) const { return pass == Pass::forward ? in_forward : in_backward; }
};

#define ANYATTN_ROW(name, dtypes, forward, backward, gradient_of, feature)                              \
  OperandTraits{Operand::name,    #name,      &anyattn_operands::name, DTypes::dtypes, Access::forward, \
                Access::backward, gradient_of},
inline constexpr std::array kOperands = {ANYATTN_OPERANDS(ANYATTN_ROW)};
#undef ANYATTN_ROW

constexpr const OperandTraits& traits_of(Operand operand) { return kOperands[static_cast<size_t>(operand)]; }

}  // namespace detail
}  // namespace anyattn
