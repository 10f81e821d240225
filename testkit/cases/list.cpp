#include "testkit/cases/list.hpp"

#include <algorithm>
#include <utility>

namespace anyattn::testkit {

void CaseList::add(Case spec) {
  if (spec.e4m3_q) spec.dtype = DType::bf16;
  spec.name += "/" + name_of(spec.dtype);
  cases.push_back(std::move(spec));
}

void CaseList::add_in_each_dtype(Case spec) {
  for (const DType dtype : kFloatDTypes) {
    spec.dtype = dtype;
    add(spec);
  }
}

void CaseList::add_in_16_bits(Case spec) {
  spec.dtype = std::exchange(narrow_, narrow_ == DType::f16 ? DType::bf16 : DType::f16);
  add(std::move(spec));
}

void CaseList::add_in_each_width(Case spec) {
  spec.dtype = DType::f32;
  if (!spec.f32_q && !spec.f32_out && !spec.e4m3_q) add(spec);
  add_in_16_bits(std::move(spec));
}

Edit constant(Array<float> Inputs::* operand, float value) {
  return [=](Inputs& inputs) { std::ranges::fill((inputs.*operand).values(), value); };
}

Edit all_of(std::vector<Edit> edits) {
  return [edits = std::move(edits)](Inputs& inputs) {
    for (const Edit& edit : edits) edit(inputs);
  };
}

void sign_scales(Inputs& inputs) {
  for (size_t turn = 0; const ScaledOperand& operand : kScaledOperands) {
    const std::span<float> scales = (inputs.*operand.scales).values();
    for (size_t index = turn % 2; index < scales.size(); index += 2) scales[index] = -scales[index];
    if (turn < scales.size()) scales[turn] = 0;
    ++turn;
  }
}

Case latent(Case spec, bool v_is_a_view) {
  spec.sizes.kv_heads = 1;
  spec.sizes.head_dim = 576;
  spec.sizes.value_dim = 512;
  if (v_is_a_view) spec.storage_of["v"].alias = "k";
  return spec;
}

Case with_score_options(Case spec) {
  spec.name += "-options";
  if (spec.lengths.cu_seqlens_q.empty()) {
    spec.mask = Mask{};
    spec.bias = Bias{};
  }
  spec.options.softcap = 12;
  spec.options.dropout = 0.2;
  spec.options.seed = 0xfedcba9876543210U;
  spec.alibi = kHeads;
  spec.sinks = true;
  spec.d_lse = true;
  return spec;
}

std::vector<Case> all_cases() {
  CaseList list;
  for (const auto add :
       {add_founding_cases,   add_tile_cases,        add_cut_cases,        add_storage_cases,   add_fault_cases,
        add_extreme_cases,    add_bad_index_cases,   add_huge_bias_cases,  add_mask_cases,      add_range_cases,
        add_block_mask_cases, add_relative_cases,    add_option_cases,     add_merge_cases,     add_paging_cases,
        add_append_cases,     add_decode_cases,      add_invariance_cases, add_quantised_cases, add_fp8_cases,
        add_top_k_cases,      add_mixed_batch_cases, add_large_cases}) {
    add(list);
  }
  return std::move(list.cases);
}

}  // namespace anyattn::testkit
