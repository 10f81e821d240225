#include "cli/run/meaning.hpp"

#include <algorithm>
#include <array>
#include <vector>

#include "cli/failure.hpp"
#include "cli/run/decode.hpp"

namespace anyattn::cli {
namespace {

// Additive masks hide a key with -1e4, -1e9, the lowest float or -inf. In bf16, -1e4 is -9984.
constexpr float kHidingBias = -9000;

constexpr auto kOperandWords =
    std::to_array<std::string_view>({"mask", "masks", "bias", "alibi", "slopes", "sink", "sinks", "lengths", "lens",
                                     "seqlens", "offset", "offsets", "leftpad", "past", "segment"});

struct OptionWord {
  std::string_view word;
  std::string_view flag;
  bool is_given;
  bool zero_means_off;
};

bool is_zero(const Entry& member) {
  try {
    const StoredTensor tensor = member.read();
    return tensor.data.find_first_not_of('\0') == std::string_view::npos;
  } catch (const Refusal&) {
    return false;  // it is of a type that cannot be read, such as text
  }
}

}  // namespace

const Role& mask_or_bias(const StoredTensor& tensor, std::string_view spelling) {
  if (!tensor.element.is_float() || tensor.count() == 0) return role_named("mask");
  const std::vector<float> values = decode_f32(tensor, Overflow::saturate);
  const bool is_all_zeros = std::ranges::all_of(values, [](float value) { return value == 0; });
  const bool is_flags = std::ranges::all_of(values, [](float value) { return value == 0 || value == 1; });

  // PyTorch adds a float attn_mask to the scores, and transformers does the same with an attention_mask of four axes.
  if (spelling != "mask") {
    if (!is_flags || is_all_zeros) return role_named("bias");
    if (spelling == "attention_mask" && tensor.shape.size() <= 2) return role_named("mask");
    refuse("it holds the floats 0 and 1, which PyTorch would add to the scores and which would then hide nothing; ",
           "name it mask if 0 is hidden, or bias to add it");
  }
  if (is_all_zeros) {
    refuse("it holds only the float 0, which hides every key as a flag and none if added to the scores; ",
           "save it as bool, or name it bias");
  }
  if (is_flags) return role_named("mask");
  if (std::ranges::all_of(values, [](float value) { return value == 0 || value <= kHidingBias; })) {
    return role_named("bias");
  }
  refuse("it holds other floats than 0 and 1; a tensor that is added to the scores is named bias");
}

void require_safe_to_ignore(const Entry& member, const Options& options) {
  if (member.member.ends_with(".bias")) return;  // the weight of a linear layer, as PyTorch names it
  const Words words = words_of(member.member.substr(member.member.find_last_of("./") + 1));
  const auto has = [&](std::string_view word) { return std::ranges::count(words, word) > 0; };
  const std::string or_ignore = ", or leave it out with --ignore " + member.member;
  if (std::ranges::any_of(kOperandWords, has) || (member.name.role != nullptr && !is_required(member.name.role))) {
    refuse("its meaning is unclear; give it a role with NAME=", member.path, ':', member.member,
           has("mask") ? " (in a mask, true is visible)" : "", or_ignore);
  }
  const auto option_words = std::to_array<OptionWord>({
      {"scale", "--scale", options.scale.has_value(), false},
      {"scaling", "--scale", options.scale.has_value(), false},
      {"window", "--window-left or --window-right", options.window.left || options.window.right, false},
      {"causal", "--causal", options.causal, true},
      {"softcap", "--softcap", options.softcap != 0, true},
      {"dropout", "--dropout", options.dropout != 0, true},
  });
  for (const auto& [word, flag, is_given, zero_means_off] : option_words) {
    if (!has(word) || is_given || (zero_means_off && is_zero(member))) continue;
    refuse("options are not read from files; pass ", flag, or_ignore);
  }
}

}  // namespace anyattn::cli
