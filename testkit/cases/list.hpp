// Declares the parts of the case list, and what they share.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <limits>
#include <string>
#include <vector>

#include "testkit/case.hpp"

namespace anyattn::testkit {

inline constexpr std::array kFloatDTypes = {DType::f32, DType::f16, DType::bf16};
inline constexpr float kInfinity = std::numeric_limits<float>::infinity();
// More threads than there are heads make the CPU split the keys, however few cores it has.
inline constexpr int kSplittingThreads = 16;

class CaseList {
 public:
  // Each appends the dtype to the name. With an e4m3 q that is always bf16, which is the dtype of out.
  void add(Case spec);
  void add_in_each_dtype(Case spec);
  // Adds the case in one 16-bit dtype, the two taking turns, since kernels treat them alike.
  void add_in_16_bits(Case spec);
  // Adds the case in f32 and in 16 bits.
  void add_in_each_width(Case spec);

  std::vector<Case> cases;

 private:
  DType narrow_ = DType::f16;
};

void add_founding_cases(CaseList& list);
void add_fault_cases(CaseList& list);
void add_tile_cases(CaseList& list);
void add_cut_cases(CaseList& list);
void add_storage_cases(CaseList& list);
void add_extreme_cases(CaseList& list);
void add_bad_index_cases(CaseList& list);
void add_huge_bias_cases(CaseList& list);
void add_option_cases(CaseList& list);
void add_mask_cases(CaseList& list);
void add_range_cases(CaseList& list);
void add_block_mask_cases(CaseList& list);
void add_relative_cases(CaseList& list);
void add_merge_cases(CaseList& list);
void add_paging_cases(CaseList& list);
void add_append_cases(CaseList& list);
void add_decode_cases(CaseList& list);
void add_invariance_cases(CaseList& list);
void add_quantised_cases(CaseList& list);
void add_fp8_cases(CaseList& list);
void add_top_k_cases(CaseList& list);
void add_mixed_batch_cases(CaseList& list);
void add_large_cases(CaseList& list);

using Edit = std::function<void(Inputs&)>;

// Sets every element of one operand.
Edit constant(Array<float> Inputs::* operand, float value);
Edit all_of(std::vector<Edit> edits);
// Makes some scales of each tensor negative, and one of them zero.
void sign_scales(Inputs& inputs);

// Gives the case MLA's one KV head, whose values are the first 512 of its keys' 576 columns.
Case latent(Case spec, bool v_is_a_view = true);

// Adds what a general kernel has beyond a plain one: mask, bias, softcap, ALiBi, sinks, dropout and d_lse.
Case with_score_options(Case spec);

}  // namespace anyattn::testkit
