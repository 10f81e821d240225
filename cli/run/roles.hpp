// The tensors that `anyattn run` looks for, by name.
#pragma once

#include <algorithm>
#include <anyattn/options.hpp>
#include <array>
#include <cstdint>
#include <span>
#include <string_view>

namespace anyattn::cli {

struct Role {
  enum class Type : uint8_t { matrix, bias, f32, integer, mask };

  std::string_view name;
  View Operands::* operand;
  Type type;
  std::string_view synonyms;  // what other libraries call it, separated by spaces
};

inline constexpr auto kRoles = std::to_array<Role>({
    {"q", &Operands::q, Role::Type::matrix, "query queries query_states query_layer xq"},
    {"k", &Operands::k, Role::Type::matrix, "key keys key_states key_layer xk k_cache key_cache"},
    {"v", &Operands::v, Role::Type::matrix, "value values value_states value_layer xv v_cache value_cache"},
    {"d_out", &Operands::d_out, Role::Type::matrix, "dout do d_o d_output grad_out grad_output out_grad"},
    {"d_lse", &Operands::d_lse, Role::Type::f32, "dlse grad_lse"},
    {"mask", &Operands::mask, Role::Type::mask, "attn_mask attention_mask"},
    {"bias", &Operands::bias, Role::Type::bias, "attn_bias attention_bias"},
    {"alibi_slopes", &Operands::alibi_slopes, Role::Type::f32, "slopes"},
    {"sinks", &Operands::sinks, Role::Type::f32, "sink"},
    {"q_lengths", &Operands::q_lengths, Role::Type::integer, "q_lens query_lengths seqused_q"},
    {"kv_lengths", &Operands::kv_lengths, Role::Type::integer, "kv_lens k_lengths key_lengths seqused_k cache_seqlens"},
    {"q_offset", &Operands::q_offsets, Role::Type::integer, "q_offsets"},
    {"cu_seqlens_q", &Operands::cu_seqlens_q, Role::Type::integer, "cu_seqlens cu_seq_lens_q"},
    {"cu_seqlens_k", &Operands::cu_seqlens_k, Role::Type::integer, "cu_seqlens_kv cu_seq_lens_k"},
    {"page_table", &Operands::page_table, Role::Type::integer, "block_table block_tables"},
});

// q, k and v, which every call needs.
inline constexpr std::span<const Role> kRequiredRoles = std::span(kRoles).first(3);

inline bool is_required(const Role* role) {
  return std::ranges::any_of(kRequiredRoles, [role](const Role& required) { return role == &required; });
}

// `name` is one of the table's own.
inline const Role& role_named(std::string_view name) { return *std::ranges::find(kRoles, name, &Role::name); }

}  // namespace anyattn::cli
