#include "cli/run/results.hpp"

#include <anyattn/attention.hpp>

namespace anyattn::cli {

void describe_output(Operands& operands, const Options& options, std::optional<DType> dtype, bool with_lse) {
  operands.out =
      View(nullptr, dtype.value_or(out_dtype(operands.q)), out_shape(operands.q, operands.v, options.v_format));
  if (with_lse) operands.lse = View(nullptr, DType::f32, lse_shape(operands.q, options.layout));
}

void describe_gradients(Operands& operands, bool with_dbias) {
  for (const detail::OperandTraits& traits : detail::kOperands) {
    if (traits.in_backward != Access::written || (traits.operand == Operand::dbias && !with_dbias)) continue;
    const View& input = operands.*detail::view_of(*traits.gradient_of);
    if (input) operands.*detail::view_of(traits.operand) = View(nullptr, input.dtype(), input.shape());
  }
}

std::vector<NamedTensor> allocate_results(const Device& device, Operands& operands, const Sources& sources,
                                          const MissingAxes& axes) {
  std::vector<NamedTensor> results;
  for (const detail::OperandTraits& traits : detail::kOperands) {
    View& view = operands.*detail::view_of(traits.operand);
    if (!is_result(traits) || !view) continue;
    // A gradient has the axes of its input's file, and out has those of q's.
    Shape stored = sources.find(traits.gradient_of.value_or(Operand::q))->tensor.shape;
    if (traits.operand == Operand::out) stored.back() = view.shape().back();
    if (traits.operand == Operand::lse) stored = axes.lse_as_stored(view.shape());
    results.push_back({std::string(traits.name), Tensor(device, stored, view.dtype())});
    const Buffer& buffer = results.back().tensor.buffer();
    if (!has_queries(operands)) buffer.upload(std::vector<std::byte>(buffer.size()).data(), buffer.size());
    view = View(buffer.data(), view.dtype(), view.shape());
  }
  return results;
}

}  // namespace anyattn::cli
