// The tensors that `anyattn run` looks for, by name.
#pragma once

#include <algorithm>
#include <anyattn/options.hpp>
#include <array>
#include <cstdint>
#include <string_view>

namespace anyattn::cli {

struct Role {
  enum class Type : uint8_t { matrix, bias, f32, integer, mask };

  std::string_view name;
  View Operands::* operand;
  Type type;
};

inline constexpr auto kRoles = std::to_array<Role>({
    {"q", &Operands::q, Role::Type::matrix},
    {"k", &Operands::k, Role::Type::matrix},
    {"v", &Operands::v, Role::Type::matrix},
    {"d_out", &Operands::d_out, Role::Type::matrix},
    {"d_lse", &Operands::d_lse, Role::Type::f32},
    {"mask", &Operands::mask, Role::Type::mask},
    {"bias", &Operands::bias, Role::Type::bias},
    {"alibi_slopes", &Operands::alibi_slopes, Role::Type::f32},
    {"sinks", &Operands::sinks, Role::Type::f32},
    {"q_lengths", &Operands::q_lengths, Role::Type::integer},
    {"kv_lengths", &Operands::kv_lengths, Role::Type::integer},
    {"q_offset", &Operands::q_offsets, Role::Type::integer},
    {"cu_seqlens_q", &Operands::cu_seqlens_q, Role::Type::integer},
    {"cu_seqlens_k", &Operands::cu_seqlens_k, Role::Type::integer},
    {"page_table", &Operands::page_table, Role::Type::integer},
});

inline bool is_role(std::string_view name) { return std::ranges::find(kRoles, name, &Role::name) != kRoles.end(); }

}  // namespace anyattn::cli
