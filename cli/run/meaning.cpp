#include "cli/run/meaning.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <sstream>
#include <vector>

#include "cli/failure.hpp"
#include "cli/run/decode.hpp"

namespace anyattn::cli {
namespace {

// Additive masks hide a key with -1e4, -1e9, the lowest float or -inf. In bf16, -1e4 is -9984.
constexpr float kHidingBias = -9000;

// Patterns, separated by spaces, are sought in a name that has an underscore around each word. So "mask_" finds
// attn_mask and attnmask, but not masked, and "_cu_" finds only a whole word.
constexpr std::string_view kOperandPatterns =
    "mask_ masks_ padding_ leftpad_ _left_pad_ _pad_left_ _valid_ "
    "_past_ _k_new_ _v_new_ _new_k_ _new_v_ "
    "_segment_ _seq_idx_ _document_ids_ _doc_ids_ ranges_ "
    "bias_ biases_ _rpb_ _alibi slope_ slopes_ sink_ sinks_ _s_aux_ "
    "lens_ lengths_ _seqused offset_ offsets_ _cu_ indptr_ _seqstart "
    "_starts_ _k_start_ _kv_start_ _key_start_ _seq_start_ _start_pos_ "
    "_indices_ _page_ids_ _table_ _tables_ blocktable_ pagetable_ _kv_batch_idx_ _cache_batch_idx_ "
    "descale_ _q_scale_ _k_scale_ _v_scale_ _kv_scale_";

// These may count the keys in use, unless they are a maximum, which is only a hint.
constexpr std::string_view kLengthPatterns = "len_ length_";

struct OptionPattern {
  std::string_view patterns;
  std::string_view flag;
  bool is_given;
  bool zero_means_off;
};

bool holds_any(const std::string& text, std::string_view patterns) {
  std::istringstream list{std::string(patterns)};
  for (std::string pattern; list >> pattern;) {
    if (text.find(pattern) != std::string::npos) return true;
  }
  return false;
}

bool are_all_zeros(const std::vector<float>& values) {
  return std::ranges::all_of(values, [](float value) { return value == 0; });
}

bool are_flags(const std::vector<float>& values) {
  return std::ranges::all_of(values, [](float value) { return value == 0 || value == 1; });
}

bool is_zero(const Entry& member) {
  try {
    const StoredTensor tensor = member.read();
    return tensor.data.find_first_not_of('\0') == std::string_view::npos;
  } catch (const Refusal&) {
    return false;  // It is of a type that cannot be read, such as text.
  }
}

}  // namespace

const Role& mask_or_bias(const StoredTensor& tensor, std::string_view spelling) {
  if (!tensor.element.is_float() || tensor.count() == 0) return role_of(Operand::mask);
  const std::vector<float> values = decode_f32(tensor, Overflow::saturate);
  const bool is_all_zeros = are_all_zeros(values);
  const bool is_flags = are_flags(values);

  // PyTorch adds a float attn_mask to the scores, and transformers does the same with an attention_mask of four axes.
  if (spelling != "mask") {
    if (!is_flags || is_all_zeros) return role_of(Operand::bias);
    if (spelling == "attention_mask" && tensor.shape.size() <= 2) return role_of(Operand::mask);
    refuse(
        "it holds the floats 0 and 1, which PyTorch would add to the scores and which would then hide nothing; name it "
        "mask if 0 is hidden, or bias to add it");
  }
  if (is_all_zeros) {
    refuse(
        "it holds only the float 0, which hides every key as a flag and none if added to the scores; save it as bool, "
        "or name it bias");
  }
  if (is_flags) return role_of(Operand::mask);
  if (std::ranges::all_of(values, [](float value) { return value == 0 || value <= kHidingBias; })) {
    return role_of(Operand::bias);
  }
  refuse("it holds other floats than 0 and 1; a tensor that is added to the scores is named bias");
}

void require_additive(const StoredTensor& bias) {
  if (!bias.element.is_float()) return;
  const std::vector<float> values = decode_f32(bias, Overflow::saturate);
  if (!are_flags(values) || are_all_zeros(values)) return;
  refuse(
      "it holds only the floats 0 and 1, like the causal mask that GPT-2 names bias; choose with mask=FILE:TENSOR or "
      "bias=FILE:TENSOR, or leave it out with --ignore");
}

void require_safe_to_ignore(const Entry& member, const Options& options) {
  if (member.member.ends_with(".bias")) return;  // PyTorch gives this name to a linear layer's parameter.
  const Words words = words_of(member.member.substr(member.member.find_last_of("./") + 1));
  const std::string text = fmt::format("_{}_", fmt::join(words, "_"));
  const auto has = [&](std::string_view patterns) { return holds_any(text, patterns); };
  const std::string or_ignore = ", or leave it out with --ignore " + member.member;
  const bool is_length = has(kLengthPatterns) && !has("_max");
  if (is_length || has(kOperandPatterns) || (member.name.role != nullptr && !is_required(member.name.role))) {
    refuse("its meaning is unclear; give it a role with NAME={}:{}{}{}", member.path, member.member,
           has("mask_") ? " (in a mask, true is visible)" : "", or_ignore);
  }
  const auto option_patterns = std::to_array<OptionPattern>({
      {"scale_ scaling_", "--scale", options.scale.has_value(), false},
      {"window", "--window-left or --window-right", options.window.left || options.window.right, false},
      {"causal_", "--causal", options.causal, true},
      {"softcap _cap_ _capping_", "--softcap", options.softcap != 0, true},
      {"dropout", "--dropout", options.dropout != 0, true},
  });
  for (const auto& [patterns, flag, is_given, zero_means_off] : option_patterns) {
    if (!has(patterns) || is_given || (zero_means_off && is_zero(member))) continue;
    refuse("options are not read from files; pass {}{}", flag, or_ignore);
  }
}

}  // namespace anyattn::cli
