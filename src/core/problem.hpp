#pragma once

#include <anyattn/anyattn.h>

#include <cstdint>
#include <optional>

#include "core/enum_set.hpp"
#include "core/format.hpp"
#include "core/operand.hpp"

namespace anyattn::core {

inline constexpr int kMaxHeadDim = 576;
inline constexpr int kMaxValueDim = 512;
inline constexpr int kNarrowHeadDim = 256;  // Head dims above this need Feature::wide_heads.

// A feature is something that a problem asks beyond plain attention. A kernel is refused a feature until it opts in.
enum class Feature : uint8_t {
  mask,
  bias,
  bias_gradient,
  softcap,
  alibi,
  sinks,
  dropout,
  varlen,
  mixed_dtypes,
  value_dim,
  wide_heads,
  lse_gradient,
  deterministic,
  paged,
  batch_invariant,
  mixed_formats,
  mixed_bias,
  scales,
  key_indices,
  key_ranges,
  block_mask,
  relative_bias,
  relative_bias_gradient,
};

using Features = EnumSet<Feature>;

// A Problem holds everything about a call but its addresses. Only validation makes one, and back ends see it const.
// Any of batch, heads and the lengths may be 0.
struct Problem {
  // Refuses arguments that break a rule.
  static Problem validated(Pass pass, const anyattn_options& options, const anyattn_operands& operands);

  Pass pass = Pass::forward;

  // A kernel may round q, P, dS and v to the compute type, and no further, but never k, since exp would magnify that.
  // It always sums in f32. Only an e4m3 q permits FP8 products, and its compute type is bf16.
  DType compute_type = DType::none;
  Format k_format = Format::f32;
  Format v_format = Format::f32;

  int batch = 0;  // A varlen batch counts its sequences here.
  int heads = 0;
  int kv_heads = 0;
  int q_len = 0;     // These are q's rows, so in a varlen batch those of all sequences.
  int kv_len = 0;    // These are k's rows likewise, or the page table's columns times page_size.
  int head_dim = 0;  // These two count elements, whereas the columns of a tensor of blocks are its bytes.
  int value_dim = 0;

  // With Feature::paged these are the row and batch extents of k and v, and otherwise 0. A page has at least one row,
  // and there is a page unless the table is empty. The page table lies along `batch` and `row`.
  int page_size = 0;
  int page_count = 0;

  // block_patterns has its patterns along `batch`, and relative_bias its 2 * relative_radius + 1 values along `column`.
  // Each of these is 0 if its operand is absent.
  int range_count = 0;
  int pattern_count = 0;
  int relative_radius = 0;

  // A side without a limit is rules::kUnbounded. A causal call has a right window of 0.
  int window_left = 0;
  int window_right = 0;
  std::optional<int> q_offset;

  // The operands q_scales and k_scales multiply `scale` and `softcap_factor`, and v_scales multiplies `v_scale`.
  float scale = 0;                 // It includes the numbers q_scale and k_scale.
  float v_scale = 1;               // Any other value needs Feature::scales.
  float softcap = 0;               // It is 0 if there is none, or if it is so large that it changes no score.
  float softcap_factor = 0;        // q . k times this is tanh's argument.
  uint32_t dropout_threshold = 0;  // rules::dropout_keeps takes this.
  float dropout_scale = 1;         // This is 1 / (1 - dropout).
  uint64_t seed = 0;

  // These are 0 where the caller leaves the choice to the back end.
  int block_q = 0;
  int block_kv = 0;
  int threads = 0;

  // The longest sequences that the caller expects serve only to choose tiles.
  int expected_q_len = 0;
  int expected_kv_len = 0;

  Features features;
  PerOperand<TensorLayout> tensors;  // Those that this pass does not use are absent.

  const TensorLayout& operator[](Operand operand) const { return tensors[operand]; }
  [[nodiscard]] bool has(Feature feature) const { return features.has(feature); }
  [[nodiscard]] int group_size() const { return kv_heads == 0 ? 1 : heads / kv_heads; }

  [[nodiscard]] bool has_masks() const {
    return features.has_any({Feature::mask, Feature::key_ranges, Feature::block_mask});
  }

  // Plain scores are the products q . k times a scale that keeps their order and neither underflows nor overflows as a
  // factor. A kernel may then take the maximum of the products, and fold the scale into the exponential.
  [[nodiscard]] bool has_plain_scores() const {
    return has_plain_scores_before_positions() && !features.has_any({Feature::alibi, Feature::relative_bias});
  }

  [[nodiscard]] bool has_plain_scores_before_positions() const {
    return !features.has_any({Feature::softcap, Feature::bias}) && !tensors[Operand::q_scales] &&
           !tensors[Operand::k_scales] && scale >= 0x1p-60F && scale <= 0x1p60F;
  }

  // A plain call has plain scores, and nothing but the band removes any of them.
  [[nodiscard]] bool is_plain() const {
    return has_plain_scores() && !has_masks() && !features.has_any({Feature::dropout, Feature::key_indices});
  }

  // If this holds, the sequences of a batch may use very different numbers of keys.
  [[nodiscard]] bool may_have_uneven_keys() const {
    return tensors[Operand::kv_lengths] || tensors[Operand::kv_starts] || tensors[Operand::cu_seqlens_k];
  }

  // If this is false, rules::first_key_in_use is 0 for every sequence.
  [[nodiscard]] bool may_hide_first_keys() const;

  // k and v are a cache if they are much larger than q, and perhaps mostly unused or read only once. No back end may
  // copy one.
  [[nodiscard]] bool reads_a_cache() const;

  // If this holds, backward must look for rows whose lse is too coarse to normalise them; see rules/score.h.
  [[nodiscard]] bool may_have_coarse_lse() const {
    return pass == Pass::backward && features.has_any({Feature::bias, Feature::alibi, Feature::relative_bias});
  }

  // Refuses bad lengths, varlen offsets, page numbers, key indices and blocks in host memory. An operand whose buffer
  // is null goes unchecked, and so does what depends on its values.
  void require_good_indices(const Buffers& buffers) const;

 private:
  Problem() = default;

  // This is the first step of validation. Given the pass, it fills in the sizes, the types and the tensors.
  void read_operands(const anyattn_options& options, const anyattn_operands& operands);
};

}  // namespace anyattn::core
