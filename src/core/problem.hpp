#pragma once

#include <anyattn/anyattn.h>

#include <cstdint>
#include <optional>

#include "core/features.hpp"
#include "core/operand.hpp"

namespace anyattn::core {

inline constexpr int kMaxHeadDim = 576;
inline constexpr int kMaxValueDim = 512;

// Everything about a call but its addresses. Only validation makes one, and back ends see it const.
// Any of batch, heads and the lengths may be 0.
struct Problem {
  // Refuses arguments that break a rule.
  static Problem validated(Pass pass, const anyattn_options& options, const anyattn_operands& operands);

  Pass pass = Pass::forward;
  DType dtype = DType::none;  // of k and v
  int batch = 0;              // entries, or packed sequences
  int heads = 0;
  int kv_heads = 0;
  int q_len = 0;   // rows of q: the total, when packed
  int kv_len = 0;  // rows of k; with a page table, its columns x page_size
  int head_dim = 0;
  int value_dim = 0;

  // With Feature::paged, the row and batch extents of k and v; otherwise 0. The page table lies along `batch` and
  // `row`.
  int page_size = 0;   // at least 1
  int page_count = 0;  // at least 1, unless the table is empty

  int window_left = 0;   // or rules::kUnbounded
  int window_right = 0;  // likewise; causal is 0
  std::optional<int> q_offset;
  float scale = 0;
  float softcap = 0;               // 0: none, or one so large that it changes no score
  float softcap_factor = 0;        // q . k times this is tanh's argument
  uint32_t dropout_threshold = 0;  // for rules::dropout_keeps
  float dropout_scale = 1;         // 1 / (1 - dropout)
  uint64_t seed = 0;

  // 0 where the caller leaves the choice to the back end.
  int block_q = 0;
  int block_kv = 0;
  int threads = 0;

  // The longest sequences that the caller expects: only for choosing tiles.
  int expected_q_len = 0;
  int expected_kv_len = 0;

  Features features;
  PerOperand<TensorLayout> tensors;  // those that this pass does not use are absent

  const TensorLayout& operator[](Operand operand) const { return tensors[operand]; }
  [[nodiscard]] bool has(Feature feature) const { return features.has(feature); }
  [[nodiscard]] int group_size() const { return kv_heads == 0 ? 1 : heads / kv_heads; }

  // Whether k and v are a cache: much larger than q, and perhaps mostly unused or read only once. No back end may
  // copy one.
  [[nodiscard]] bool reads_a_cache() const;

  // Whether backward must look for rows whose lse is too coarse to normalise them; see rules/score.h.
  [[nodiscard]] bool may_have_coarse_lse() const {
    return pass == Pass::backward && features.has_any({Feature::bias, Feature::alibi});
  }

 private:
  Problem() = default;
};

}  // namespace anyattn::core
