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

Tensor uploaded(const Device& device, const Role& role, const StoredTensor& stored, DType dtype) {
  if (stored.shape.size() > ANYATTN_MAX_RANK) refuse("shape ", shape_text(stored.shape), " has more than 4 axes");
  Shape shape = stored.shape;
  if (stored.column_major) std::ranges::reverse(shape);
  if (dtype == DType::i32) return Tensor::from_host(device, decode_integers(stored), shape);
  if (dtype == DType::boolean) return Tensor::from_bytes(device, decode_booleans(stored), shape, dtype);
  // float64's lowest value is a common way to write "very negative", and must not turn into "hidden".
  const Overflow overflow = role.type == Role::Type::bias ? Overflow::saturate : Overflow::refuse;
  return Tensor::from_bytes(device, decode_floats(stored, dtype, overflow), shape, dtype);
}

View with_axes_reversed(View view) {
  for (int axis = 0; axis < view.rank() / 2; ++axis) view = view.transposed(axis, view.rank() - 1 - axis);
  return view;
}

}  // namespace

Inputs upload_inputs(const Sources& sources, const Device& device, std::optional<DType> dtype, Console& console) {
  Inputs inputs;
  std::vector<std::string> narrowed;
  for (const Role& role : kRoles) {
    const Sources::Source* source = sources.find(role.name);
    if (source == nullptr) continue;
    const StoredTensor& stored = source->tensor;
    const View tensor = inputs.storage.emplace_back(concerning(source->origin, [&] {
      return uploaded(device, role, stored, target_dtype(role, stored.element, dtype, inputs.operands.k));
    }));
    inputs.operands.*role.operand = stored.column_major ? with_axes_reversed(tensor) : tensor;
    if (stored.element == Element{Element::Kind::floating, sizeof(double)}) {
      narrowed.push_back(concat(role.name, " to ", name_of(tensor.dtype())));
    }
  }
  if (!narrowed.empty()) console.notice("converting float64: " + joined(narrowed));
  return inputs;
}

}  // namespace anyattn::cli
