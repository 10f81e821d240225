#include "cli/run/inputs.hpp"

#include <algorithm>
#include <span>

#include "cli/failure.hpp"
#include "cli/run/decode.hpp"
#include "cli/run/roles.hpp"

namespace anyattn::cli {
namespace {

DType target_dtype(const Role& role, const Element& element, std::optional<DType> asked, const View& k) {
  switch (role.type) {
    case Role::Type::integer: return DType::i32;
    case Role::Type::mask: return DType::boolean;
    default: break;
  }
  const DType own = float_dtype(element);
  if (role.type == Role::Type::matrix) return asked.value_or(own);
  return role.type == Role::Type::bias && own == k.dtype() ? own : DType::f32;
}

// The elements stay in the file's order, so Fortran order becomes strides.
View in_stored_order(const void* data, DType dtype, Shape shape, bool column_major) {
  if (!column_major) return {data, dtype, shape};
  std::ranges::reverse(shape);
  View view(data, dtype, shape);
  for (int axis = 0; axis < view.rank() / 2; ++axis) view = view.transposed(axis, view.rank() - 1 - axis);
  return view;
}

Tensor uploaded(const Device& device, const Role& role, const StoredTensor& stored, const View& on_host) {
  const Shape shape = on_host.shape();
  const DType dtype = on_host.dtype();
  if (dtype == DType::i32) {
    return Tensor::from_host(device, std::span(static_cast<const int32_t*>(on_host.data()), stored.count()), shape);
  }
  if (dtype == DType::boolean) return Tensor::from_bytes(device, decode_booleans(stored), shape, dtype);
  // float64's lowest value is a common way to write "very negative", and must not turn into "hidden".
  const Overflow overflow = role.type == Role::Type::bias ? Overflow::saturate : Overflow::refuse;
  return Tensor::from_bytes(device, decode_floats(stored, dtype, overflow), shape, dtype);
}

}  // namespace

Inputs::Inputs(const Sources& sources, const MissingAxes& axes, std::optional<DType> dtype, Console& console)
    : sources_(sources) {
  std::vector<std::string> narrowed;
  for (const Role& role : kRoles) {
    const Sources::Source* source = sources.find(role.name);
    if (source == nullptr) continue;
    const StoredTensor& stored = source->tensor;
    concerning(source->entry.origin(), [&] {
      const DType target = target_dtype(role, stored.element, dtype, on_host_.k);
      const int32_t* data = target == DType::i32 ? indices_.emplace_back(decode_integers(stored)).data() : nullptr;
      on_host_.*role.operand = in_stored_order(data, target, axes.restored(role, *source), stored.column_major);
      const bool is_float64 = stored.element == Element{Element::Kind::floating, sizeof(double)};
      if (is_float64 && element_of(target).is_float()) narrowed.push_back(concat(role.name, " to ", name_of(target)));
    });
  }
  if (!narrowed.empty()) console.notice("converting float64: " + joined(narrowed));
}

void Inputs::upload(const Device& device, Operands& operands) {
  for (const Role& role : kRoles) {
    View& view = operands.*role.operand;
    if (!view) continue;
    const Sources::Source& source = *sources_.find(role.name);
    on_device_.push_back(
        concerning(source.entry.origin(), [&] { return uploaded(device, role, source.tensor, view); }));
    view = View(on_device_.back().data(), view.dtype(), view.shape(), view.strides());
  }
}

}  // namespace anyattn::cli
