// Lists the tensors that `anyattn run` looks for. They are the inputs in the library's table of operands.
#pragma once

#include <algorithm>
#include <anyattn/options.hpp>
#include <array>
#include <span>
#include <string_view>

namespace anyattn::cli {

using detail::Access;
using detail::DTypes;
using detail::Operand;

// A role is the operand that a tensor from a file stands for.
struct Role {
  Operand operand{};
  std::string_view synonyms;  // Other libraries use these names, which spaces separate.

  // The command's q_offset is singular, because it may also be one number for the whole batch.
  [[nodiscard]] constexpr std::string_view name() const {
    return operand == Operand::q_offsets ? "q_offset" : detail::traits_of(operand).name;
  }

  [[nodiscard]] constexpr DTypes dtypes() const { return detail::traits_of(operand).dtypes; }
};

// An operand needs a line here only if it has synonyms. Messages and JSON list these roles first, in this order.
inline constexpr auto kRolesWithSynonyms = std::to_array<Role>({
    {Operand::q, "query queries query_states query_layer xq"},
    {Operand::k, "key keys key_states key_layer xk k_cache key_cache"},
    {Operand::v, "value values value_states value_layer xv v_cache value_cache"},
    {Operand::d_out, "dout do d_o d_output grad_out grad_output out_grad"},
    {Operand::d_lse, "dlse grad_lse"},
    {Operand::mask, "attn_mask attention_mask"},
    {Operand::bias, "attn_bias attention_bias"},
    {Operand::alibi_slopes, "slopes"},
    {Operand::sinks, "sink"},
    {Operand::q_lengths, "q_lens query_lengths seqused_q"},
    {Operand::kv_lengths, "kv_lens k_lengths key_lengths seqused_k cache_seqlens"},
    {Operand::kv_starts, "cache_leftpad leftpad_k"},
    {Operand::q_offsets, "q_offsets"},
    {Operand::cu_seqlens_q, "cu_seqlens cu_seq_lens_q"},
    {Operand::cu_seqlens_k, "cu_seqlens_kv cu_seq_lens_k"},
    {Operand::page_table, "block_table block_tables"},
    {Operand::q_scales, "q_scale q_descale"},
    {Operand::k_scales, "k_scale k_descale"},
    {Operand::v_scales, "v_scale v_descale"},
    {Operand::key_indices, "topk_indices"},
});

constexpr bool is_result(const detail::OperandTraits& traits) {
  return traits.in_forward == Access::written || traits.in_backward == Access::written;
}

// The seed is the one input that comes from a flag instead.
constexpr bool is_read_from_a_file(const detail::OperandTraits& traits) {
  return !is_result(traits) && traits.operand != Operand::seed;
}

inline constexpr auto kRoles = [] {
  std::array<Role, std::ranges::count_if(detail::kOperands, is_read_from_a_file)> roles{};
  std::ranges::copy(kRolesWithSynonyms, roles.begin());
  size_t count = kRolesWithSynonyms.size();
  for (const detail::OperandTraits& traits : detail::kOperands) {
    const bool is_listed = std::ranges::count(kRolesWithSynonyms, traits.operand, &Role::operand) > 0;
    if (is_read_from_a_file(traits) && !is_listed) roles[count++] = {traits.operand, ""};
  }
  return roles;
}();

// Every call needs q, k and v.
inline constexpr std::span<const Role> kRequiredRoles = std::span(kRoles).first(3);

inline bool is_required(const Role* role) {
  return std::ranges::any_of(kRequiredRoles, [role](const Role& required) { return role == &required; });
}

constexpr bool is_scale(Operand operand) {
  return operand == Operand::q_scales || operand == Operand::k_scales || operand == Operand::v_scales;
}

// Returns the role of an operand that is read from a file.
inline const Role& role_of(Operand operand) { return *std::ranges::find(kRoles, operand, &Role::operand); }

}  // namespace anyattn::cli
