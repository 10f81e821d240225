#include "core/merge.hpp"

#include <string>

#include "core/error.hpp"
#include "core/tensor_check.hpp"

namespace anyattn::core {

Merge Merge::validated(const anyattn_merge_operands& operands) {
  if (operands.count == 0 || operands.outs == nullptr || operands.lses == nullptr) {
    refuse("outs and lses are empty, but merge needs at least one part");
  }
  const NamedTensor first{"outs[0]", operands.outs[0]};
  if (!first.present()) refuse("{} is missing", first.name);
  require_well_formed(first);
  require_dtype(first, {DType::f32, DType::f16, DType::bf16});
  const bool is_varlen = first.tensor.rank == 3;
  const AxisOrder order = matrix_order(operands.layout, is_varlen);
  const TensorLayout model = logical_layout(first, order);
  const auto bound = [&](const NamedTensor& given, const AxisOrder& axes, std::initializer_list<DType> dtypes) {
    const BoundTensor tensor = bound_tensor(given, axes, model.extent, first.name, dtypes);
    require_address(given);
    return tensor;
  };

  Merge merge;
  const NamedTensor out{"out", operands.out};
  const NamedTensor lse{"lse", operands.lse};
  merge.whole.out = bound(out, order, {DType::f32, DType::f16, DType::bf16});
  require_distinct_elements(out);
  if (lse.present()) {
    merge.whole.lse = bound(lse, lse_order(is_varlen), {DType::f32});
    require_distinct_elements(lse);
    require_separate(out, lse);
  }
  for (size_t index = 0; index < operands.count; ++index) {
    const std::string out_name = fmt::format("outs[{}]", index);
    const std::string lse_name = fmt::format("lses[{}]", index);
    const NamedTensor part_out{out_name, operands.outs[index]};
    const NamedTensor part_lse{lse_name, operands.lses[index]};
    merge.parts.push_back({bound(part_out, order, {model.dtype}), bound(part_lse, lse_order(is_varlen), {DType::f32})});
    for (const NamedTensor& input : {part_out, part_lse}) {
      require_separate(out, input);
      if (lse.present()) require_separate(lse, input);
    }
  }
  return merge;
}

}  // namespace anyattn::core
