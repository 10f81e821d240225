#include "cli/run/results.hpp"

#include <anyattn/attention.hpp>
#include <array>

namespace anyattn::cli {
namespace {

struct Result {
  const char* name;
  View Operands::* operand;
  const char* model;  // the input whose axes it has
};

constexpr auto kResults = std::to_array<Result>({
    {"out", &Operands::out, "q"},
    {"lse", &Operands::lse, "q"},
    {"dq", &Operands::dq, "q"},
    {"dk", &Operands::dk, "k"},
    {"dv", &Operands::dv, "v"},
    {"dbias", &Operands::dbias, "bias"},
    {"dsinks", &Operands::dsinks, "sinks"},
});

View unplaced_like(const View& view) { return view ? View(nullptr, view.dtype(), view.shape()) : View(); }

}  // namespace

void describe_output(Operands& operands, Layout layout, std::optional<DType> dtype, bool with_lse) {
  Shape shape = operands.q.shape();
  if (!shape.empty() && operands.v.rank() > 0) shape.back() = operands.v.shape().back();
  operands.out = View(nullptr, dtype.value_or(operands.q.dtype()), shape);
  if (with_lse) operands.lse = View(nullptr, DType::f32, lse_shape(operands.q, layout));
}

void describe_gradients(Operands& operands, bool with_dbias) {
  operands.dq = unplaced_like(operands.q);
  operands.dk = unplaced_like(operands.k);
  operands.dv = unplaced_like(operands.v);
  operands.dsinks = unplaced_like(operands.sinks);
  if (with_dbias) operands.dbias = unplaced_like(operands.bias);
}

std::vector<NamedTensor> allocate_results(const Device& device, Operands& operands, const Sources& sources,
                                          const MissingAxes& axes) {
  std::vector<NamedTensor> results;
  for (const auto& [name, operand, model] : kResults) {
    View& view = operands.*operand;
    if (!view) continue;
    Shape stored = operand == &Operands::lse ? axes.lse_as_stored(view.shape()) : sources.find(model)->tensor.shape;
    if (operand == &Operands::out) stored.back() = view.shape().back();
    results.push_back({name, Tensor(device, stored, view.dtype())});
    const Buffer& buffer = results.back().tensor.buffer();
    if (!has_queries(operands)) buffer.upload(std::vector<std::byte>(buffer.size()).data(), buffer.size());
    view = View(buffer.data(), view.dtype(), view.shape());
  }
  return results;
}

}  // namespace anyattn::cli
